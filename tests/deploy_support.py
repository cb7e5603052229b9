"""For the tests of set-up and deployment: commands, the manual's own lines, and real proxies."""

import asyncio
import contextlib
import os
import re
import signal
import socket
import ssl

import trustme
from commands_support import Ran
from support import ROOT, TOWLINE, until

PATH = f"{TOWLINE.parent}:{os.environ['PATH']}"


async def command(*argv, cwd, env=(), stdin="", expect=0):
    """It gets none of our environment but PATH. `expect=None` allows any exit code."""
    pipe = asyncio.subprocess.PIPE
    env = {"PATH": PATH, "AWS_EC2_METADATA_DISABLED": "true", **dict(env)}
    child = await asyncio.create_subprocess_exec(
        *argv,
        cwd=cwd,
        env={name: str(value) for name, value in env.items()},
        stdin=pipe,
        stdout=pipe,
        stderr=pipe,
        start_new_session=True,
    )
    try:
        out, err = await child.communicate(stdin.encode())
    except asyncio.CancelledError:
        os.killpg(child.pid, signal.SIGKILL)
        raise
    done = Ran(child.returncode, out.decode(), err.decode())
    assert expect in (None, done.code), f"{argv}: {done.code}\n{done.out}\n{done.err}"
    return done


def towline(*argv, **options):
    return command(TOWLINE, *argv, **options)


def write_env(folder, **settings):
    folder.mkdir(exist_ok=True)
    lines = [f"{name.upper()}={value}\n" for name, value in settings.items()]
    (folder / ".env").write_text("".join(lines))
    (folder / ".env").chmod(0o600)
    return folder


def shell_blocks(page, heading=""):
    """The manual's commands under a heading, up to the next heading."""
    text = (ROOT / "docs" / page).read_text()
    if heading:
        text = re.split(r"\n##+ ", text.split(f"# {heading}\n")[1])[0]
    return re.findall(r"```sh\n(.*?)```", text, re.DOTALL)


def replaced(text, changes):
    for old, new in changes.items():
        assert old in text, old
        text = text.replace(old, str(new))
    return text


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


class Proxies:
    """The shipped configs, with only their addresses and certificates changed."""

    def __init__(self, processes, folder):
        self._processes, self._folder = processes, folder
        authority, self.context = trustme.CA(), ssl.create_default_context()
        authority.configure_trust(self.context)
        self.authority, self._pem = folder / "authority.pem", folder / "site.pem"
        authority.cert_pem.write_to_path(self.authority)
        authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(self._pem)

    async def nginx(self, upstream, changes=()):
        port = free_port()
        folder = self._folder / f"nginx-{port}"
        folder.mkdir()
        site = replaced(
            (ROOT / "ops/proxy/nginx.conf").read_text(),
            {
                "127.0.0.1:8000": upstream.removeprefix("http://"),
                "listen 443": f"listen 127.0.0.1:{port}",
                "listen [::]:443 ssl;": "",
                "/etc/letsencrypt/live/jobs.example.com/fullchain.pem": self._pem,
                "/etc/letsencrypt/live/jobs.example.com/privkey.pem": self._pem,
                **dict(changes),
            },
        )
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        (folder / "nginx.conf").write_text(
            "daemon off; master_process off; pid nginx.pid; error_log stderr; events {}\n"
            f"http {{ access_log off; {''.join(f'{k}_temp_path {k};' for k in kinds)}\n{site} }}"
        )
        return await self._start(port, "nginx", "-p", folder, "-c", "nginx.conf")

    async def caddy(self, file, host, port, changes):
        """With a certificate of the test's own, it asks nobody for one."""
        site = f"localhost:{port} {{\nbind 127.0.0.1\ntls {self._pem} {self._pem}"
        config = self._folder / "Caddyfile"
        config.write_text(
            "{\nadmin off\nauto_https off\nocsp_stapling off\n}\n"
            + replaced((ROOT / file).read_text(), {f"{host} {{": f"https://{site}", **changes})
        )
        return await self._start(port, "caddy", "run", "--config", config)

    async def _start(self, port, *argv):
        started = await self._processes.start(*argv, env={"HOME": str(self._folder)})

        def is_ready():
            assert started.process.returncode is None, started.log
            return is_listening(port)

        await until(is_ready, within=30)
        return f"https://localhost:{port}"


@contextlib.asynccontextmanager
async def stopping(process):
    """Gently, so that an embedded Postgres has gone too."""
    try:
        yield process
    finally:
        await process.exit_code(signal.SIGTERM)
