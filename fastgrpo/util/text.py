"""Text from a file, a model or another library, made safe to show."""

import re
import traceback

_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{20,}")
# Control characters other than a newline, halves of characters, line separators, the characters
# that reorder the text around them, and the invisible tags. The first group matches a flag such as
# Scotland's, which is spelled with those tags and is kept.
_UNSAFE = re.compile(
    "(\U0001f3f4[\U000e0030-\U000e007a]{3,6}\U000e007f)"
    "|[\0-\t\v-\x1f\x7f-\x9f\ud800-\udfff\u2028-\u202e\u2066-\u2069\U000e0000-\U000e007f]"
)
_ESCAPE = re.compile(r"\\(?:\\|x(a0|ad)|u([0-9a-f]{4})|U([0-9a-f]{8}))")


def printable(text: str) -> str:
    """Escapes control characters and hides Hub tokens, for a terminal or a report."""
    return _UNSAFE.sub(lambda found: found[1] or repr(found[0])[1:-1], without_tokens(text))


def quoted(value: object) -> str:
    """Like `repr`, but it keeps the spaces and joiners of text such as Persian and emoji."""
    return printable(_ESCAPE.sub(_unescaped, repr(value)))


def _unescaped(escape: re.Match[str]) -> str:
    if not escape.lastindex:  # an escaped backslash
        return escape[0]
    return chr(int(escape[escape.lastindex], 16))


def without_tokens(text: str) -> str:
    return _HUB_TOKEN.sub("hf_...", text)


def as_cause(error: BaseException) -> BaseException:
    """For `raise ... from`: the error, or a stand-in if its traceback would show a Hub token."""
    text = "".join(traceback.format_exception(error))
    if _HUB_TOKEN.search(text):
        return Exception(printable(text))
    return error
