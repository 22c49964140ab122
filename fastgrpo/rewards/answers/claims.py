"""Finds what a text gives as its final answer, and notices when it gives several."""

import re
from collections.abc import Iterator
from typing import NamedTuple

# Words that offer another answer beside one that was given, and words that take one back.
ALTERNATIVE = (
    r"^\W*or\b|\b(?:alternatively|(?:could|might|may|can) also be"
    r"|also (?:be )?(?:possible|correct|right))\b"
)
GUESS = r"\b(?:maybe|perhaps|possibly|(?:could|might|may) be)\b"
RETRACTION = (
    r"\b(?:wait|actually|correction|oops|sorry|I mean|mistake|on second thought)\b"
    r"|(?:^|[.?!] )no[,.!]"
)

_CONCLUSION = r"\b(?:so|therefore|thus|hence|then|final(?:ly)?|total)\b"
_STATEMENT = re.compile(
    r"\b(?:answer|choice|option)(?:\W{0,3} (?:is|would be|must be)\b:?|\**:)[\s*]*", re.IGNORECASE
)
# A full stop, unless it follows an initial, a title or a month, as in "Dr. J. Smith" and "Mar. 5".
_STOP = r"(?<!\b[A-Z])(?<!\b[DMSJ][rst])(?<!\b(?:Jan|Feb|Mar|Apr|Jun|Jul|Aug|Sep|Oct|Nov|Dec))\."
_CLAUSE_END = re.compile(rf"(?:{_STOP}|!)\s|[.!]$|\n|,? (?:because|since|which|as)\b")
_HASHES = re.compile(r"(?<!#)####(?!#)\s*(.*)")
_WRAPPED = re.compile(
    r"\\boxed\{(.*)\}|<answer>(.*)</answer>|\$(.*)\$|\\\((.*)\\\)|\\\[(.*)\\\]|(.*[^.])\.",
    re.DOTALL,
)
_MOST_WRAPPERS = 8
_MOST_WORDS = 5  # in a statement that is only the answer
_MOST_MARKS = 20  # that are compared


class _Mark(NamedTuple):
    """A place where the text marks an answer: tags, a box, or "The answer is"."""

    start: int
    stop: int
    text: str


def final_answer(text: str) -> str:
    """The text in the last `<answer>` tags, in the last box or after GSM8K's `####`.

    Without any of those, it is the whole text.
    """
    tags = _tags(text)
    text = tags[-1].text if tags else _from_hashes(text)
    marks = _rivals(text, _boxes(text) or _hashed(text))
    return ", ".join(mark.text for mark in marks).strip() or text.strip()


def unwrapped(text: str) -> str:
    """Without a box, tags or math delimiters around all of it, and without a full stop."""
    text = text.strip()
    for _ in range(_MOST_WRAPPERS):
        found = _WRAPPED.fullmatch(text)
        if not found:
            break
        text = "".join(found.groups("")).strip()
    return text


def readings(text: str) -> Iterator[list[str]]:
    """The ways in which `text` may be right.

    Each is a list of claims, which must all match the true answer.
    """
    tags = _tags(text)
    if tags:
        *earlier, last = _rivals(text, tags)
        others = [final_answer(tag.text) for tag in earlier if re.search(r"\w", tag.text)]
        for reading in readings(last.text):
            yield others + reading
        return
    text = _from_hashes(text).strip()
    marks = _rivals(text, _boxes(text) or _hashed(text) or _statements(text))
    if not marks:
        yield [text]
        return

    marked = [mark.text for mark in marks]
    before = text[: marks[0].start]
    after = text[marks[-1].stop :]
    retraction = re.search(RETRACTION, after, re.IGNORECASE)
    if _offers_another(after):
        yield [*marked, after]
    elif re.search(r"[\d}]\W* or\W*$", before[-40:]):
        yield [*marked, before]
    elif retraction:
        correction = after[retraction.end() :]
        yield [correction]
        if re.search(r"(?<!not )\b(?:yes|right|correct)\b", correction, re.IGNORECASE):
            yield marked
    else:
        yield marked
        if len(marked) > 1:  # An answer with several parts may have a box for each.
            yield [", ".join(marked)]


def sentences(text: str) -> list[str]:
    parts = re.split(rf"(?<={_STOP})\s+|(?<=[!?])\s+|\n|(?<=[。！？])", text)  # noqa: RUF001
    return [part.strip() for part in parts if re.search(r"\w", part)]


def is_in_doubt(later: str) -> bool:
    """Whether the text that follows an answer offers another one, or takes it back."""
    doubt = f"{ALTERNATIVE}|{GUESS}|{RETRACTION}"
    return any(re.search(doubt, sentence, re.IGNORECASE) for sentence in sentences(later))


def without_markup(text: str) -> str:
    text = re.sub(r"\\(?:text\w*|math(?:rm|bf|it)|mbox)\s*\{([^{}]*)\}", r"\1", text)
    text = re.sub(r"\\[ ,;]|~", " ", text)  # LaTeX's spaces
    text = re.sub(r"\^\s*\{?\\circ\}?\s*", "°", text)
    text = re.sub(r"\*\*|__|`|\\[()\[\]]|\$(?!\d)", "", text)  # bold, code and math delimiters
    return text.replace("\u2019", "'").strip().strip("*_")


def _offers_another(after: str) -> bool:
    first, *_ = sentences(after) or [""]
    is_joined = re.match(
        rf"[^\w\n]{{0,8}}(?:(?:but |it )*{GUESS}|\w+,? or\b)", after, re.IGNORECASE
    )
    return bool(is_joined or re.search(ALTERNATIVE, first, re.IGNORECASE))


def _rivals(text: str, marks: list[_Mark]) -> list[_Mark]:
    """The last mark, and those before it that are neither taken back nor steps on the way to it."""
    rivals = marks[-1:]
    for mark in reversed(marks[-_MOST_MARKS:-1]):
        between = text[mark.stop : rivals[0].start]
        is_offered = re.search(
            rf"\bor\b\W*(\w+\W+){{0,3}}$|{ALTERNATIVE}|{GUESS}", between, re.IGNORECASE
        )
        is_far = len(between.split()) > 2 * _MOST_WORDS
        is_step = is_far or re.search(_CONCLUSION, between, re.IGNORECASE)
        if re.search(RETRACTION, between, re.IGNORECASE) or (is_step and not is_offered):
            break
        rivals.insert(0, mark)
    return rivals


def _from_hashes(text: str) -> str:
    """The text from the last `####` that marks an answer, or all of it."""
    marks = _hashed(text)
    return text[marks[0].start :] if marks else text


def _hashed(text: str) -> list[_Mark]:
    """The last `####` that marks an answer, if any does. In Markdown it starts a heading.

    It marks a bare amount anywhere, and other text only at the end and with no box before it.
    """
    for found in reversed(list(_HASHES.finditer(text))[-_MOST_MARKS:]):
        line = found[1].strip()
        is_amount = re.fullmatch(r"[-$€£*]*\d(?:[\d,./]*\d)?[%*]*(?: [a-z]+){0,2}\.?", line)
        is_last = not text[found.end() :].strip()
        if line and (is_amount or (is_last and not _boxes(text[: found.start()]))):
            return [_Mark(*found.span(), line)]
    return []


def _tags(text: str) -> list[_Mark]:
    found = re.finditer(r"<answer>((?:(?!<answer>).)*?)</answer>", text, re.DOTALL)
    return [_Mark(*each.span(), each[1].strip()) for each in found]


def _boxes(text: str) -> list[_Mark]:
    """The innermost boxes that are not empty."""
    marks = []
    opened: list[re.Match[str]] = []
    for brace in re.finditer(r"\\(?:boxed|fbox)\s*\{|\\[{}]|[{}]", text):
        if brace[0] in (r"\{", r"\}"):
            continue
        if brace[0] != "}":
            opened.append(brace)
        elif opened:
            opening = opened.pop()
            if opening[0] != "{":
                inside = text[opening.end() : brace.start()].strip()
                marks.append(_Mark(opening.start(), brace.end(), inside))
    innermost = [mark for mark in marks if not re.search(r"\\(?:boxed|fbox)", mark.text)]
    return [mark for mark in innermost if mark.text]


def _statements(text: str) -> list[_Mark]:
    """The short statements, such as "The answer is B", that come after the last long one.

    A long one is left to be read with the rest of the text.
    """
    marks: list[_Mark] = []
    for found in list(_STATEMENT.finditer(text))[-_MOST_MARKS:]:
        if re.search(r"(?:wrong|incorrect|another) $", text[: found.start()][-12:]):
            continue
        end = _CLAUSE_END.search(text, found.end())
        stop = end.start() if end else len(text)
        claim = text[found.end() : stop]
        if 0 < len(claim.split()) <= _MOST_WORDS:
            marks.append(_Mark(found.start(), stop, claim))
        else:
            marks = []
    return marks
