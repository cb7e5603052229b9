"""The error that stops a command before it does anything."""

from collections.abc import Iterable


class StartupError(Exception):
    """A mistake in the settings, the job files or the machine. Its text names the fix."""


def did_you_mean(wrong: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest one, or else the choices."""
    import difflib  # Only here, to keep an idle worker small.

    names = sorted(known)
    if nearest := difflib.get_close_matches(wrong[:200].lower(), names, n=1):
        return f'did you mean "{nearest[0]}"?'
    return f"use one of: {', '.join(names[:30])}" if names else "there are none"
