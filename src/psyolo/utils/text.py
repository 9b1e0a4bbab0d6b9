"""Formatting of counts in messages."""


def format_count(count: int, noun: str, plural: str | None = None) -> str:
    """Return "1 image" or "1,200 images". `plural` defaults to `noun` with -s, or -es after a sibilant."""
    plural = plural or noun + ("es" if noun.endswith(("s", "x", "ch", "sh")) else "s")
    return f"{count:,} {noun if count == 1 else plural}"
