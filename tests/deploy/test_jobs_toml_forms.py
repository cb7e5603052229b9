"""A jobs.toml as people save or type it gives the right options, or says why not."""

import pytest

from app.errors import StartupError
from app.jobs.registry import load_registry

CLEAN = """\
[jobs."text.greet"]
run = ["echo", "สวัสดี", "{payload.size}"]
params = { size = '\\d+' }
timeout = 1200
rerun = false
"""


@pytest.fixture
def options(tmp_path):
    def read(content):
        file = tmp_path / "jobs.toml"
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_registry([file])["text.greet"].options

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r", "  # note\n", " \t\n\n\t")),
        CLEAN.replace('"', "'").strip(),
    ],
)
def test_the_same_options_in_any_form(options, content):
    got = options(content)
    assert (got.run, got.params) == (["echo", "สวัสดี", "{payload.size}"], {"size": r"\d+"})
    assert (got.timeout, got.rerun) == (1200, False)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.encode("utf-16"), "save it as UTF-8"),
        ("[jobs.a]".encode("utf-16-le"), "save it as UTF-8"),
        (CLEAN.replace("false", "False"), "line 5.*in small letters"),
        (CLEAN.replace("1200", "None"), "line 4.*leave its line out"),
        (CLEAN.replace("1200", "20m"), "line 4.*with no unit"),
        (CLEAN.replace("timeout =", "timeout:"), "line 4.*no colon"),
        (CLEAN.replace("timeout =", "timeout\xa0="), "line 4.*no-break space"),
        (CLEAN.replace('"echo"', "\u201cecho\u201d"), "line 2.*curly quotes"),
        (CLEAN.replace('"echo"', "echo"), "line 2.*text in quotes"),
        (CLEAN.replace('"echo"', '"C:\\Users"'), "line 2.*single quotes"),
        (CLEAN.replace("'\\d+'", '"\\b[0-9]+"'), "params.size.*single quotes"),
        (CLEAN + CLEAN, "line 6.*twice"),
        ("// note\n" + CLEAN, "line 1.*comment with #"),
        (f"```toml\n{CLEAN}```", "line 1.*take out"),
    ],
)
def test_a_slip_is_named(options, content, cause):
    with pytest.raises(StartupError, match=cause):
        options(content)
