"""Lengths of time, as people read them."""


def duration(seconds: float) -> str:
    """To two units at most: how long something took."""
    if seconds < 0.9995:
        return f"{max(seconds, 0) * 1000:.0f} ms"
    if seconds < 9.95:
        return f"{seconds:.1f}".removesuffix(".0") + " s"
    if (whole := round(seconds)) < 60:
        return f"{whole} s"
    units = [("d", whole // 86400), ("h", whole // 3600 % 24), ("min", whole // 60 % 60)]
    units.append(("s", whole % 60 if whole < 600 else 0))
    while not units[0][1]:
        del units[0]
    return " ".join(f"{amount} {unit}" for unit, amount in units[:2] if amount)


def roughly(seconds: float) -> str:
    """In one unit, rounded down: how long ago something was."""
    for unit, size_s in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size_s:
            return f"{seconds // size_s:.0f} {unit}"
    return f"{max(int(seconds), 0)} s"
