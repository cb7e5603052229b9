"""What the tests of tokens and of maintenance share."""

import asyncio
import os

from support import TOWLINE, http

ADMIN = {"token": "admin"}


async def create(web, name, kind, **limits):
    answer = await web.post("/v1/tokens", {"name": name, "kind": kind, **limits}, **ADMIN)
    assert answer.status == 201, answer.text
    return answer.json["token"]


async def revoke(web, name):
    assert (await http(web.url, "DELETE", f"/v1/tokens/{name}", **ADMIN)).status == 200


async def towline(*argv, **env):
    """The exit code, the output and the errors."""
    state_dir = os.environ["TEST_STATE_DIR"]
    process = await asyncio.create_subprocess_exec(
        TOWLINE,
        *argv,
        env={"PATH": os.environ["PATH"], "STATE_DIR": state_dir, **env},
        cwd=state_dir,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
    )
    out, err = await asyncio.wait_for(process.communicate(), 60)
    return process.returncode, out.decode(), err.decode()
