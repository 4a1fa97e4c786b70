"""Text from elsewhere, made safe to show."""


def printable(text: str) -> str:
    """Text from elsewhere, with nothing left in it that a terminal would obey."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
