import pytest

from app.commands.base import Failure
from app.commands.payloads import read_json

CLEAN = '{\n  "name": "สมชาย “S”",\n  "n": [123456789012345678901234567890, 0.10, 1e400]\n}'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_sent_as_it_was_written(tmp_path, encoding):
    (tmp_path / "p.json").write_text(CLEAN + "\n", encoding, newline="\r\n")
    assert read_json(f"@{tmp_path}/p.json", "--payload") == CLEAN.replace("\n", "\r\n").encode()


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ('{"a": True}', "line 1, column 7.*lower case"),
        ("{'a': 1}", "not single ones"),
        ("{“a”: 1}", "curly"),
        ('{"a": "b”}', "curly"),
        ('{"a":\u00a01}', "ordinary space"),
        ("{a: b}", "double quotes"),
        ('{"a": 1,}', "comma too many"),
        ('{"a": 1 // one\n}', "no comments"),
        ('{"a": 1 "b": 2}', "expecting ','"),
        ('{"a": "C:\\dir"}', "backslash"),
        ('{"a": 1}\n{"a": 2}', "line 2.*more than one value"),
        ('{"a": 1', "ends too soon"),
        ('{"a": 1, "a": 2}', "twice"),
        ('{"a": NaN}', "NaN is not"),
        ('"\\ud83d"', "surrogate"),
        ('"caf\udce9"', "not UTF-8"),
        ("```json\n{}\n```", "remove the ``` lines"),
        ("", "empty"),
        pytest.param("[" * 100_000, "too deep", id="deep"),
        ("@/no/such.json", "No such file"),
        (__file__, "write @"),
    ],
)
def test_a_slip_is_refused_with_its_cause(typed, cause):
    with pytest.raises(Failure, match=cause) as raised:
        read_json(typed, "--payload")
    assert raised.value.code == 2
