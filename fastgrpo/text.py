"""Text from a file, a model or another library, made safe to show."""

import re

_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{20,}")


def printable(text: str) -> str:
    """Escapes control characters and hides Hub tokens, for text that goes to a terminal or a report."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in without_tokens(text))


def without_tokens(text: str) -> str:
    return _HUB_TOKEN.sub("hf_...", text)
