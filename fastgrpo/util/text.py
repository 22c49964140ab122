"""Text from a file, a model or another library, made safe to show."""

import re
import traceback

_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{20,}")
# Control characters other than a newline, halves of characters, line separators, the characters that reorder the text
# around them, and the invisible tags, unless they spell a flag such as Scotland's.
_UNSAFE = re.compile(
    "(\U0001f3f4[\U000e0030-\U000e007a]{3,6}\U000e007f)"
    "|[\0-\t\v-\x1f\x7f-\x9f\ud800-\udfff\u2028-\u202e\u2066-\u2069\U000e0000-\U000e007f]"
)
_ESCAPE = re.compile(r"\\(?:\\|x(a0|ad)|u([0-9a-f]{4})|U([0-9a-f]{8}))")


def printable(text: str) -> str:
    """Escapes control characters and hides Hub tokens, for text that goes to a terminal or a report."""
    return _UNSAFE.sub(lambda found: found[1] or repr(found[0])[1:-1], without_tokens(text))


def quoted(value: object) -> str:
    """Like `repr`, but it keeps the spaces and joiners of ordinary text, such as Persian and emoji."""
    return printable(
        _ESCAPE.sub(lambda e: chr(int(e[e.lastindex], 16)) if e.lastindex else e[0], repr(value))
    )


def without_tokens(text: str) -> str:
    return _HUB_TOKEN.sub("hf_...", text)


def as_cause(error: BaseException) -> BaseException:
    """For `raise ... from`: the error itself or, if its traceback would show a Hub token, that text without it."""
    text = "".join(traceback.format_exception(error))
    return Exception(printable(text)) if _HUB_TOKEN.search(text) else error
