"""Text from a file, a model or another library, made safe to show."""


def printable(text: str) -> str:
    """Control characters must not reach the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)
