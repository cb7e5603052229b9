"""Towline outside its checkout. These fetch its dependencies from the package index."""

import os
import re
import shutil
import sys

import pytest
from deploy_support import command, replaced, shell_blocks, stopping
from support import ROOT, needs


@pytest.fixture
def source(tmp_path):
    """Only what the Dockerfile copies, which must then be enough."""
    folder = tmp_path / "source"
    folder.mkdir()
    dockerfile = (ROOT / "ops/container/Dockerfile").read_text()
    let_in = (ROOT / "ops/container/Dockerfile.dockerignore").read_text().split()
    for name in " ".join(re.findall(r"^COPY ([^-].*) \S+$", dockerfile, re.M)).split():
        assert f"!{name}" in let_in
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, folder / name)
    return folder


@pytest.fixture
def elsewhere(tmp_path):
    (folder := tmp_path / "elsewhere").mkdir()
    return folder


@needs("uv", "git")
@pytest.mark.parametrize("way", ["wheel", "git"])
async def test_installed_it_runs_a_job(processes, source, elsewhere, way):
    def tool(*argv, cwd=source):
        return command(*argv, cwd=cwd, env=os.environ)

    if way == "wheel":
        await tool("uv", "build", "--wheel", "--python", sys.executable)
        wanted = next(source.glob("dist/*.whl")).as_uri()
    else:
        author = "-c", "user.name=test", "-c", "user.email=test@example.com"
        for step in ("init",), ("add", "."), (*author, "commit", "-m", "All"):
            await tool("git", *step)
        wanted = f"git+{source.as_uri()}"
    venv = elsewhere / "venv"
    await tool("uv", "venv", "--python", sys.executable, venv, cwd=elsewhere)
    install = "uv", "pip", "install", "--python", venv, f"towline[postgres] @ {wanted}"
    await tool(*install, cwd=elsewhere)
    shutil.rmtree(source)
    where = await command(venv / "bin/python", "-c", "import app; print(app)", cwd=elsewhere)
    assert str(venv) in where.out

    env = {"STATE_DIR": str(elsewhere / "state"), "PORT": "0"}
    dev = await processes.start(venv / "bin/towline", "dev", "--sample", env=env, cwd=elsewhere)
    async with stopping(dev):
        assert (await dev.says(r"Sample job \d+ \S+ is (\w+)"))[1] == "done"


@pytest.mark.timeout(300)
async def test_the_quick_start_works_as_written(processes, source, elsewhere):
    install, define, start, use = shell_blocks("quickstart.md")
    env = {"STATE_DIR": str(elsewhere / "state"), "PORT": "0"}
    script = replaced(install, {"/path/to/towline": source}) + define
    path = f"{os.path.dirname(os.path.realpath(sys.executable))}:{os.environ['PATH']}"
    quicker = {"PATH": path, "PIP_NO_COMPILE": "0"}  # pip reads this one inverted.
    await command("sh", "-ec", script, cwd=elsewhere, env={**os.environ, **quicker})
    script = f". .venv/bin/activate; exec {start}"
    async with stopping(await processes.start("sh", "-ec", script, env=env, cwd=elsewhere)) as dev:
        await dev.says("Ctrl-C stops")
        done = await command("sh", "-ec", use, cwd=elsewhere, env=env)
    assert "HELLO" in done.out and "apple\npear\n" in done.out
    assert re.search(r"lines\.sort.*done|done.*lines\.sort", done.out.partition("pear\n")[2])
