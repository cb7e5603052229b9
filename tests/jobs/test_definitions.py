import importlib
import re
import tempfile
from pathlib import Path

import pytest
from support import JOB_FILES, ROOT

from app.errors import StartupError
from app.jobs.job_type import Options, retry_delay_s
from app.jobs.registry import load_registry

HEAD = "from app.jobs import job\n"
HANDLER = "async def f(ctx, payload): ...\n"


def load(folder, **files):
    paths = [folder / name.replace("_", ".") for name in files]
    for path, text in zip(paths, files.values(), strict=True):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_registry(paths)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('[jobs.a]\nrun = "ls -l"', r'\[jobs."a"\]: run must be .*\["sleep", "5"\]'),
        ("[jobs.a]\nrun = []", "run must be"),
        ('[jobs.a]\nrun = ["sleep", 5]', r"run\[1\] must be"),
        ('[jobs.a]\nrun = ["ls"]\ntimout = 5', 'timout is not known; did you mean "timeout"'),
        ('[jobs.a]\ntimeout = "5m"', "timeout must be a number of seconds"),
        ("[jobs.a]\ntimeout = nan", "timeout must be a number of seconds"),
        ("[jobs.a]\nbackoff = []", "backoff must be"),
        ('[jobs.a]\nreport_output = "true"', "report_output must be true or false"),
        ("[jobs.a]\nmemory = 512", 'memory must be a size: "512M"'),
        ("[jobs.a]\nenv = { N = 1 }", "env.* must be a table of texts"),
        ('[jobs.a]\npass_env = ["WORKER_TOKEN"]', "may not name .*WORKER_TOKEN"),
        ('[jobs.a]\nstdin = "x"', "stdin needs a program"),
        ('[jobs.a]\nrun = ["ls"]\nresult = "xml"', 'result must be "text" or "json"'),
        ('[jobs.a]\nrun = ["ls", "{payload.dir}"]', 'add params = { "dir" ='),
        ('[jobs.a]\nrun = ["ls", "{payload}"]', 'add params = { "payload" ='),
        ('[jobs.a]\nrun = ["{payload.x}"]\nparams = { x = "ls" }', "may not choose the program"),
        ('[jobs.a]\nrun = ["ls"]\nparams = { x = "(" }', "params.x must be a regular expression"),
        ('[jobs.a]\nparams = { x = "\\d" }', "line 2.*single quotes"),
        ('[jobs.a]\nrun = ["ls", "{x}"]\nparams = { x = "a" }', "write exactly {payload.x}"),
        ('[jobs.a]\nrun = ["cat", "{out.text}"]', "needs its file name"),
        ('[jobs.text.upper]\nrun = ["ls"]', r'needs quotes: \[jobs."text.upper"\]'),
        ("[jobs.legacy.export]", r'needs quotes: \[jobs."legacy.export"\]'),
        ('[job.a]\nrun = ["ls"]', 'did you mean "jobs"'),
        ('[[jobs]]\nrun = ["ls"]', "start each job with"),
        ('[jobs.""]', "the job name '' must be"),
        ('[jobs.noop]\nrun = ["ls"]', "already defined"),
        ("[jobs.a]".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_a_mistake_in_toml_names_the_file_the_key_and_the_fix(tmp_path, text, expected):
    with pytest.raises(StartupError, match=rf"jobs\.toml.*{expected}"):
        load(tmp_path, jobs_toml=text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f'@job("a", timout=1)\n{HANDLER}', r'@job\("a"\): timout .* did you mean "timeout"'),
        (f'@job("a", requires="ffmpeg")\n{HANDLER}', "requires must be a list"),
        (f"@job\n{HANDLER}", "line 2.*needs a name"),
        ('@job("a")\ndef f(payload): ...', r"must take \(ctx, payload\)"),
        ('@job("a")\ndef f(ctx, payload): yield', "not yield"),
        (f'@job("a")\n{HANDLER}@job("a")\n{HANDLER}', '"a" is already defined'),
        ("import a_module_nobody_has", "line 2.*No module named"),
        ("def broken(:", "line 2.*SyntaxError"),
        (HANDLER, "defines no job"),
    ],
)
def test_a_mistake_in_python_names_the_file_the_key_and_the_fix(tmp_path, text, expected):
    with pytest.raises(StartupError, match=rf"(?s)jobs\.py.*{expected}"):
        load(tmp_path, jobs_py=HEAD + text)


def test_a_handlers_annotations_are_not_evaluated(tmp_path):
    handler = '@job("a")\nasync def f(ctx: OnlyForTheTypeChecker, payload): ...'
    assert load(tmp_path, jobs_py=HEAD + handler)["a"].handler


def test_a_missing_or_foreign_file_is_named(tmp_path):
    for name, expected in (("gone.toml", "check the path"), ("jobs.yaml", "must end in")):
        with pytest.raises(StartupError, match=f"APP_JOBS: .*{name}.*{expected}"):
            load_registry([tmp_path / name])


def test_toml_overrides_only_the_options_that_it_names(tmp_path):
    python = f'{HEAD}@job("a", timeout=1, max_attempts=7)\n{HANDLER}'
    types = load(tmp_path, jobs_toml="[jobs.a]\ntimeout = 9\n[jobs.noop]\nnice = 1", jobs_py=python)
    assert (types["a"].options.timeout, types["a"].options.max_attempts) == (9, 7)
    assert types["a"].handler
    assert types["noop"].options.nice == 1


def test_jobs_imported_from_a_neighbour_are_found_on_every_load(tmp_path):
    (tmp_path / "towline_test_neighbour.py").write_text(f'{HEAD}@job("a")\n{HANDLER}')
    for name in ("one_py", "other_py", "one_py"):
        assert "a" in load(tmp_path, **{name: "import towline_test_neighbour"})


def test_a_fingerprint_follows_the_definition_not_how_it_was_saved(tmp_path):
    def fingerprints(*, newline="\n", prefix="", program="ls", body="..."):
        toml = f'[jobs.t]\nrun = ["{program}"]\n'
        python = f'{HEAD}@job("p")\nasync def f(ctx, payload): {body}\n'
        toml, python = (prefix + text.replace("\n", newline) for text in (toml, python))
        types = load(Path(tempfile.mkdtemp(dir=tmp_path)), jobs_toml=toml, jobs_py=python)
        return types["t"].fingerprint, types["p"].fingerprint

    plain = fingerprints()
    assert fingerprints(newline="\r\n", prefix="\ufeff") == plain
    assert not set(fingerprints(program="cat", body="return 1")) & set(plain)


def test_a_type_says_why_it_cannot_run_here():
    types = load_registry(JOB_FILES)
    assert types["not.installed"].why_not_here() == "a-program-that-nobody-has is not on PATH"
    assert "other languages" in types["external"].why_not_here()
    assert types["cat"].why_not_here() is None


@pytest.mark.parametrize(
    ("backoff", "waits"),
    [(5, {1: 5, 2: 10, 3: 20, 9999: 3600}), ([1, 60], {1: 1, 2: 60, 9: 60}), (7200, {3: 7200})],
)
def test_backoff_doubles_or_follows_its_list_and_jitter_only_adds(backoff, waits):
    for attempt, wait in waits.items():
        delays = {retry_delay_s(Options(backoff=backoff), attempt) for _ in range(20)}
        assert wait <= min(delays) < max(delays) <= wait * 1.25


@pytest.mark.parametrize("page", ["README.md", "docs/jobs.md"])
def test_the_manuals_examples_load(tmp_path, page):
    blocks = re.findall(r"```(toml|python)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    examples = [(kind, text) for kind, text in blocks if "[jobs." in text or "@job" in text]
    assert examples
    for kind, text in examples:
        loaded = load(tmp_path, **{"jobs_toml" if kind == "toml" else "jobs_py": text})
        assert any(not job_type.built_in for job_type in loaded.values())


def test_a_file_that_was_already_imported_keeps_the_jobs_that_a_helper_made(tmp_path, monkeypatch):
    (tmp_path / "job_factory.py").write_text(
        f"{HEAD}{HANDLER}class Factory:\n    def make(self, name): job(name)(f)"
    )
    (tmp_path / "made_jobs.py").write_text("from job_factory import Factory\nFactory().make('a')")
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("made_jobs")
    assert "a" in load_registry([tmp_path / "made_jobs.py"])
