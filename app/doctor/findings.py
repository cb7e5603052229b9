"""What a check reports."""

from typing import Literal

from msgspec import Struct


class Finding(Struct):
    check: str
    status: Literal["ok", "skipped", "warning", "failed"]
    detail: str
    fix: str | None = None


def ok(check: str, detail: str) -> Finding:
    return Finding(check, "ok", detail)


def skipped(check: str, detail: str) -> Finding:
    return Finding(check, "skipped", detail)


def warning(check: str, detail: str, fix: str) -> Finding:
    return Finding(check, "warning", detail, fix)


def failed(check: str, detail: str, fix: str) -> Finding:
    return Finding(check, "failed", detail, fix)


def refused(check: str, error: Exception | str) -> Finding:
    """Our errors read "the cause; the fix"."""
    detail, _, fix = str(error).partition("; ")
    return failed(check, detail, fix or "mend that, and run this again")
