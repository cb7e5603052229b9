import pytest
from rig.receiver import SECRET, receiving
from support import JOB_FILES, ROOT

OFFICE_FILES = [*JOB_FILES, *(ROOT / f"tests/job_files/office.{end}" for end in ("toml", "py"))]


@pytest.fixture
async def crm(monkeypatch):
    """The destination that office.toml names."""
    async with receiving() as receiver:
        monkeypatch.setenv("TEST_CRM_URL", receiver.url)
        monkeypatch.setenv("TEST_CRM_SECRET", SECRET)
        yield receiver


@pytest.fixture
def office(crm, tmp_path):
    """`office(toml)`: the settings for a role with the office's job files, and this one more."""

    def settings(toml="", **given):
        file = tmp_path / f"more-{len(list(tmp_path.glob('more-*')))}.toml"
        file.write_text(toml.replace("CRM_URL", crm.url))
        files = ",".join(map(str, [*OFFICE_FILES, file]))
        return {"app_jobs": files, "test_crm_url": crm.url, "test_crm_secret": SECRET, **given}

    return settings


@pytest.fixture
def both_in_office(both, office):
    return lambda toml="", **given: both(*office(toml)["app_jobs"].split(","), **given)
