import pytest

from app.web.http import ApiError, Shape
from app.wire import NewJob


@pytest.mark.parametrize(
    ("body", "fix"),
    [
        ('{"type": "noop", "payload": {"ชื่อ": True}}', "in lower case"),
        ('{"type": "noop", "payload": None}', "in lower case"),
        ("{'type': 'noop'}", "not single ones"),
        ("{\u201ctype\u201d: \u201cnoop\u201d}", "curly quotes"),
        ("{type: noop}", "in a shell"),
        ('// a job\n{"type": "noop"}', "no comments"),
        ('{"type": "noop",}', "trailing comma"),
    ],
)
def test_a_typed_body_is_refused_with_the_cause(body, fix):
    with pytest.raises(ApiError, match=fix):
        Shape(NewJob).of_json(body)
