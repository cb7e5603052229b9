import configparser
import subprocess

import pytest
from support import ROOT, TOWLINE, needs

from app.jobs.process import TERM_GRACE_S
from app.settings import WorkerSettings
from app.web.server import FINISH_REQUESTS_S
from app.worker.worker import LAST_WORDS_S


def unit_text(role):
    return (ROOT / f"ops/systemd/towline-{role}.service").read_text()


@needs("systemd-analyze")
@pytest.mark.parametrize("role", ["web", "worker"])
def test_systemd_has_no_complaint(role, tmp_path):
    def complaints(text):
        unit = tmp_path / f"towline-{role}.service"
        unit.write_text(text.replace("/opt/towline/.venv/bin/towline", str(TOWLINE)))
        done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
        # It exits with 0 after a line that it ignores, and also tells of the machine's own units.
        return done.returncode, [line for line in done.stderr.splitlines() if "towline" in line]

    assert complaints(unit_text(role)) == (0, [])
    assert complaints(unit_text(role).replace("KillMode", "KilMode"))[1]


def test_a_stop_leaves_each_role_the_time_that_it_needs():
    worker = WorkerSettings.read({"WEB_API_BASE": "https://example.com", "WORKER_TOKEN": "t"})
    winding_down_s = worker.worker_grace_seconds + 2 * (TERM_GRACE_S + 1) + LAST_WORDS_S
    for role, needed_s in ("web", FINISH_REQUESTS_S), ("worker", winding_down_s):
        unit = configparser.ConfigParser()
        unit.read_string(unit_text(role))
        service = unit["Service"]
        assert service.getint("TimeoutStopSec") >= needed_s + 20
        assert (service["KillMode"], service["Environment"]) == ("mixed", f"APP_ROLE={role}")
        assert "EnvironmentFile" not in service
