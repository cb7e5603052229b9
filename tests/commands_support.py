"""Runs `towline` as a user would."""

import asyncio
import json
import os
from dataclasses import dataclass

from support import API_TOKEN, TOWLINE


@dataclass
class Ran:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def lines(self):
        return [json.loads(line) for line in self.out.splitlines()]


class Shell:
    def __init__(self, folder, url=None):
        self.folder = folder
        self.env = {"PATH": os.environ["PATH"], "STATE_DIR": os.environ["TEST_STATE_DIR"]}
        if url:
            self.env |= {"TOWLINE_URL": url, "TOWLINE_TOKEN": API_TOKEN}

    async def __call__(self, *arguments, stdin=b"", stderr=asyncio.subprocess.PIPE, **env):
        process = await asyncio.create_subprocess_exec(
            TOWLINE,
            *map(str, arguments),
            env=self.env | env,
            cwd=self.folder,
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=stderr,
        )
        try:
            out, err = await asyncio.wait_for(process.communicate(stdin), 60)
        finally:
            if process.returncode is None:
                process.kill()
        ran = Ran(process.returncode, out.decode(), (err or b"").decode())
        assert "Traceback" not in ran.err, ran.err
        return ran
