"""Puts the locked version of uv in .tools/bin, using nothing but the standard library."""

import hashlib
import importlib.util
import subprocess
import sys
import tempfile
import tomllib
import urllib.request
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def locked(name: str) -> dict:
    packages = tomllib.loads((ROOT / "uv.lock").read_text(encoding="utf-8"))["package"]
    return next(package for package in packages if package["name"] == name)


def pip_command(scratch: Path) -> list[str]:
    if importlib.util.find_spec("pip"):
        return [sys.executable, "-m", "pip"]
    # Debian's Python comes with neither pip nor ensurepip, but pip can run from its own wheel.
    (wheel,) = locked("pip")["wheels"]
    with urllib.request.urlopen(wheel["url"], timeout=60) as response:
        content = response.read()
    if f"sha256:{hashlib.sha256(content).hexdigest()}" != wheel["hash"]:
        sys.exit(f"{wheel['url']} does not match its hash in uv.lock.")
    (scratch / "pip.whl").write_bytes(content)
    return [sys.executable, str(scratch / "pip.whl/pip")]


def install_uv(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as name:
        scratch = Path(name)
        quiet = ["--quiet", "--disable-pip-version-check", "--root-user-action=ignore"]
        where = ["--no-user", "--target", str(scratch / "uv")]
        what = ["--only-binary=:all:", f"uv=={locked('uv')['version']}"]
        subprocess.run([*pip_command(scratch), "install", *quiet, *where, *what], check=True)
        (scratch / "uv/bin/uv").replace(folder / "uv")


if __name__ == "__main__":
    print("Installing uv in .tools/", file=sys.stderr)
    try:
        install_uv(ROOT / ".tools/bin")
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"Could not install uv: {error}\nCheck the network, or put a uv on PATH.")
