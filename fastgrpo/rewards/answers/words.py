"""Compares answers that are words, and the letters of a multiple choice.

The words must stand where a sentence gives its answer, as in "The capital is Paris." or "Paris is
the capital." It is not enough that they occur, or a model would learn to list every city that it
knows.
"""

import re
import unicodedata

from fastgrpo.rewards.answers import claims

_MARK = "\0answer\0"  # takes the place of the true answer's words in a claim
_YES = ("yes", "true")
_NO = ("no", "false")
_NEGATION = r"\b(?:not|never|neither|nor|no longer|cannot|wrong|incorrect|unlike|except)\b|n't\b"
_HEDGE = r"\b(?:or|either|versus|vs|one of|among)\b"
_COPULA = r"\b(?:is|are|was|were|be)\b|'s\b"
_CLAUSE_BREAK = r"[,;]| but "
_FILLER = (
    r"(?:\b(?:the|a|an|indeed|definitely|clearly|probably|certainly|actually|most likely"
    r"|of course) )*"
)
# What may come just before an answer, and just after it.
_BEFORE = re.compile(
    rf"(?:^|{_COPULA}|[:=]"
    r"|\b(?:by|in|at|on|to|as|called|named|say|think|choose|pick|select|city of)\b"
    r"|^(?:so|well|therefore|thus|hence|sure|okay|ok|yes|actually|maybe|perhaps)\b,?)"
    rf"[\s\"'(]*{_FILLER}[\"']?$",
    re.IGNORECASE,
)
_AFTER = re.compile(
    r"[\"')]*(?:[\s.!\u3002]*$|[,;:]? ?[-\u2013\u2014(]? ?"
    r"(?:because|since|as|which|who|where|whose|in|on|at|with|for"
    r"|but(?! (?:it is|it's|the \w+ is) \w+\W*$)|located|known|colou?r"
    r"|not|rather|a|an|the|it|and (?:it|he|she|they|has|is|was)|is|are|was|were|has|had|would)\b)",
    re.IGNORECASE,
)
_DESCRIPTION = r"(?:(?<=\b(?:by|to|is) )|(?<=\bwas ))the (?:[\w-]+ ){0,4}(?!near |from )[a-z]{4,} $"
_UNSPACED = "[\u3040-\u30ff\u4e00-\u9fff]"  # Chinese and Japanese have no spaces between words.
_SMALL_TALK = (
    r"(?:sure|okay|ok|well|of course|certainly|hope \w+ helps|thanks|thank you|good question"
    r"|answer)\W*"
)


def is_choice(truth: str) -> bool:
    return bool(re.fullmatch(r"[A-J]|\(?[A-Ja-j]\)\.?|[A-J]\.|[a-d]", truth))


def same_choice(truth: str, claim: str) -> bool:
    """The text must name this letter and no other, apart from those that it rules out."""
    letter = truth.strip("().").upper()
    bare = re.fullmatch(r"\W*([A-Ja-j])\W*", claim)
    if bare:
        return bare[1].upper() == letter
    named = set()
    for found in re.finditer(r"(?<![\w'-])(?:[A-J](?![\w'-])|[a-j](?=\)))", claim):
        before = claim[: found.start()]
        after = claim[found.end() :]
        is_word = found[0] in "AI" and re.match(r" (?!(?:or|and|is|because|since)\b)[a-z]", after)
        is_denied = re.search(
            r"(?:\b[Nn]ot|n't|\bnor|rather than) (?:option |choice )?\(?$", before[-30:]
        )
        is_wrong = re.match(
            r"\)?(?:(?:,|,? and) \(?[A-J]\)?)* (?:is|are)(?:n't| not| wrong| incorrect| false)",
            after,
        )
        if not (is_word or is_denied or is_wrong):
            named.add(found[0].upper())
    return named == {letter}


def is_label(truth: str) -> bool:
    """Whether it is a time, a version, a row of numbers or a name like B12, and no sum."""
    pattern = (
        r"\d+(?:[-.:]\d+){2,}|\d{1,2}:[0-5]\d(?: ?[AaPp]\.?[Mm]\.?)?|\d{3}-\d{4}"
        r"|[A-Z](?:[+#]+|\d\w*)|-?0x[\da-fA-F]+|(?!\d+[eE]\d+$)\d+[A-Za-z]+\d[A-Za-z\d]*"
        r"|(?!\d{1,3}(?: \d{3})+$)-?[\d.]+(?:\s+-?[\d.]+)+"
    )
    return bool(re.fullmatch(pattern, truth))


def are_words(truth: str) -> bool:
    """Words are compared without their punctuation, so they must have no sign that counts."""
    has_signs = re.search(r"[=<>*^{}\[\]|\\_]|\w\(|(?<![\w+])\+|\+\w", truth)
    return bool(re.search(r"\w", truth)) and not has_signs


def same(truth: str, claim: str, question: str = "") -> bool:
    truth = _without_accents(truth).strip(" .!\"'")
    claim = _without_accents(claim)
    if truth.casefold() == claim.strip(" .!\"'").casefold():
        return True
    if truth.casefold() in _YES:
        return _says(_YES, claim) and not _says(_NO, claim)
    if truth.casefold() in _NO:
        return _says(_NO, claim) and not _says(_YES, claim)
    if re.search(_UNSPACED, truth):
        pattern = rf"(?:[^或不]*[是为為は:])?\W*{re.escape(truth)}(?:です)?\W*"
        return bool(re.fullmatch(pattern, claim))

    # The true answer is replaced by a mark, so that what is inside it, as in "St. Louis" or
    # "War or Peace", is not read as a part of the sentence.
    phrase = _phrase(truth)
    said = claims.sentences(phrase.sub(_MARK, claim.replace("\0", "")))
    if phrase.search(question):
        question = ""
    for index, sentence in reversed(list(enumerate(said))):
        if _MARK not in sentence:
            continue
        clauses = re.split(_CLAUSE_BREAK, sentence.partition(_MARK)[0])
        if re.search(_NEGATION, clauses[-1]):
            return False
        if _is_given(sentence, is_name=truth[:1].isupper(), question=question):
            return _is_final(said, index)
    return False


def _phrase(truth: str) -> re.Pattern[str]:
    """Matches the true answer's words, without its article, and however they are joined."""
    truth = re.sub(r"^(?:the|an|a) ", "", truth, flags=re.IGNORECASE)
    words = re.findall(r"(?:(?<!\w)-)?[$€£¥]?\d+(?:[.,:/]\d+)*%?|[^\W\d]+[+#]*", truth)
    # Numbers keep their signs and points, and two of them do not run into one.
    joint = r"(?:(?<!\d)|(?!\d))(?:[^\w-]|_|(?<=\w)-|-(?!\d)){0,3}"
    joined = joint.join(map(re.escape, words))
    return re.compile(rf"(?<![\w-])(?<!\d[.,]){joined}(?![\w+#]|-\w|[.,]\d)", re.IGNORECASE)


def _is_given(sentence: str, *, is_name: bool, question: str) -> bool:
    """Whether the sentence gives the marked words as its answer."""
    before, _, after = sentence.partition(_MARK)
    *earlier, clause = re.split(_CLAUSE_BREAK, before)
    rest_of_clause = re.split(r"[,;(]| because | since | which | but ", after)[0]
    if (
        sentence.endswith("?")
        or re.search(_HEDGE, clause + rest_of_clause, re.IGNORECASE)
        or re.search(_NEGATION, rest_of_clause)
        or re.search(claims.ALTERNATIVE, sentence, re.IGNORECASE)
        or re.search(claims.GUESS, after, re.IGNORECASE)
    ):
        return False

    opens_its_clause = re.fullmatch(rf"\W*{_FILLER}", clause, re.IGNORECASE)
    if is_name:  # "the English playwright Shakespeare" is "Shakespeare".
        before = re.sub(_DESCRIPTION, "", before)
        clause = re.sub(_DESCRIPTION, "", clause)
    has_answered = any(
        re.search(_COPULA, each) and not re.search(_NEGATION, each) for each in earlier
    )
    if has_answered and not re.match(r"\s*(?:so|therefore)\b", clause):
        return False
    lead_in = clause.lstrip()
    if opens_its_clause and not re.search(_NEGATION, before):
        lead_in = before
    if not _BEFORE.search(lead_in):
        return False

    if _AFTER.match(after):
        return True
    place = re.fullmatch(r", ([\w ]+)\W*", after)
    if place:  # "Paris, France" is no list if the question has France.
        return place[1].casefold() in question.casefold()
    is_subject = is_name and opens_its_clause and re.match(r" (?!and\b)[a-z]+ \w", after)
    return bool(is_subject)


def _is_final(said: list[str], index: int) -> bool:
    """Whether the answer in the sentence at `index` stands, in the light of the other sentences."""
    is_remark = re.match(rf"{_MARK} (?:is|was) an? ", said[index])
    if is_remark and index > 0 and re.search(_COPULA, said[index - 1]):
        return False  # The sentence before it has given the answer.
    later = "\n".join(said[index + 1 :])
    return not claims.is_in_doubt(later) and not _has_rival(said, index)


def _has_rival(said: list[str], index: int) -> bool:
    """Whether another sentence differs only in its answer, as in "It is Paris. It is London"."""
    before, _, after = said[index].partition(_MARK)
    before = re.escape(before.strip(" .!"))
    after = re.escape(after.strip(" .!"))
    frame = re.compile(rf"{before}\W*\w+(?: \w+)?\W*{after}\W*", re.IGNORECASE)
    if any(re.search(claims.RETRACTION, each, re.IGNORECASE) for each in said[: index + 1]):
        said = said[index + 1 :]  # The earlier answers have been taken back.
    for other in said:
        if _MARK in other or re.search(_NEGATION, other):
            continue
        if re.fullmatch(_SMALL_TALK, other, re.IGNORECASE) or other.endswith(":"):
            continue
        if frame.fullmatch(other):
            return True
    return False


def _says(words: tuple[str, ...], claim: str) -> bool:
    """For example, "No, it isn't" says no, and "There is no doubt" does not."""
    alone = (
        rf"(?<!not )(?<!n't )\b(?:{'|'.join(words)})"
        r"(?=\s*(?:[^\w\s]|\n|$)| (?:or|and|it|because|yes|no|true|false)\b)"
    )
    return bool(re.search(alone, claim, re.IGNORECASE))


def _without_accents(text: str) -> str:
    """Only Latin letters lose theirs, so that Zurich is Zürich."""
    apart = unicodedata.normalize("NFKD", text)
    return unicodedata.normalize("NFC", re.sub("(?<=[A-Za-z])[\u0300-\u036f]+", "", apart))
