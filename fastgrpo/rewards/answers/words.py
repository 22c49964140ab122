"""Compares answers that are words, and the letters of a multiple choice.

The words must stand where a sentence gives its answer, as in "The capital is Paris." or "Paris is the capital." It is
not enough that they occur, or a model would learn to list every city that it knows.
"""

import re
import unicodedata

from fastgrpo.rewards.answers import claims

_YES, _NO = ("yes", "true"), ("no", "false")
_NEGATION = r"\b(?:not|never|neither|nor|no longer|cannot|wrong|incorrect|unlike|except)\b|n't\b"
_HEDGE = r"\b(?:or|either|versus|vs|one of|among)\b"
_COPULA = r"\b(?:is|are|was|were|be)\b|'s\b"
_FILLER = r"(?:\b(?:the|a|an|indeed|definitely|clearly|probably|certainly|actually|most likely|of course) )*"
# What may come just before an answer, and just after it.
_BEFORE = re.compile(
    rf"(?:^|{_COPULA}|[:=]|\b(?:by|in|at|on|to|as|called|named|say|think|choose|pick|select|city of)\b"
    rf"|^(?:so|well|therefore|thus|hence|sure|okay|ok|yes|actually|maybe|perhaps)\b,?)[\s\"'(]*{_FILLER}[\"']?$",
    re.IGNORECASE,
)
_AFTER = re.compile(
    r"[\"')]*(?:[\s.!\u3002]*$|[,;:]? ?[-\u2013\u2014(]? ?(?:because|since|as|which|who|where|whose|in|on|at|with|for"
    r"|but(?! (?:it is|it's|the \w+ is) \w+\W*$)|located|known|colou?r"
    r"|not|rather|a|an|the|it|and (?:it|he|she|they|has|is|was)|is|are|was|were|has|had|would)\b)",
    re.IGNORECASE,
)
_DESCRIPTION = r"(?:(?<=\b(?:by|to|is) )|(?<=\bwas ))the (?:[\w-]+ ){0,4}(?!near |from )[a-z]{4,} $"
_UNSPACED = (
    "[\u3040-\u30ff\u4e00-\u9fff]"  # Chinese and Japanese, which have no spaces between words
)
_SMALL_TALK = r"(?:sure|okay|ok|well|of course|certainly|hope \w+ helps|thanks|thank you|good question|answer)\W*"


def is_choice(truth: str) -> bool:
    return bool(re.fullmatch(r"[A-J]|\(?[A-Ja-j]\)\.?|[A-J]\.|[a-d]", truth))


def same_choice(truth: str, claim: str) -> bool:
    """The text must name this letter and no other, apart from those that it rules out."""
    if bare := re.fullmatch(r"\W*([A-Ja-j])\W*", claim):
        return bare[1].upper() == truth.strip("().").upper()
    named = set()
    for found in re.finditer(r"(?<![\w'-])(?:[A-J](?![\w'-])|[a-j](?=\)))", claim):
        before, after = claim[: found.start()], claim[found.end() :]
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
    return named == {truth.strip("().").upper()}


def are_words(truth: str) -> bool:
    """Times, versions and telephone numbers count too, since they are not to be worked out."""
    is_code = re.fullmatch(
        r"\d+(?:[-.:]\d+){2,}|\d{1,2}:[0-5]\d(?: ?[AaPp]\.?[Mm]\.?)?|\d{3}-\d{4}", truth
    )
    return bool(is_code or re.search(r"[^\W\d_]{2}|[^\W\x00-\u03ff]|^[A-Z](?:[+#]+|\d\w*)$", truth))


def same(truth: str, claim: str, question: str = "") -> bool:
    truth, claim = _without_accents(truth).strip(" .!\"'"), _without_accents(claim)
    for own, other in ((_YES, _NO), (_NO, _YES)):
        if truth.casefold() in own:
            return _says(own, claim) and not _says(other, claim)
    parts = re.findall(r"\w+[+#]*", re.sub(r"^(?:the|an|a) ", "", truth, flags=re.IGNORECASE))
    phrase = re.compile(
        r"(?<![\w-])" + r"[\W_]{0,3}".join(map(re.escape, parts)) + r"(?![\w+#]|-\w)", re.IGNORECASE
    )
    # The marks inside the true answer, as in "St. Louis" or "War or Peace", must not be read as the sentence's own.
    said = claims.sentences(phrase.sub("\0answer\0", claim.replace("\0", "")))
    question = "" if phrase.search(question) else question
    if re.search(_UNSPACED, truth):
        return bool(
            re.fullmatch(rf"(?:[^或不]*[是为為は:])?\W*{re.escape(truth)}(?:です)?\W*", claim)
        )
    for index, sentence in reversed(list(enumerate(said))):
        if "\0" in sentence and re.search(
            _NEGATION, re.split(r"[,;]| but ", sentence.partition("\0")[0])[-1]
        ):
            return False
        if "\0" in sentence and _is_given(sentence, truth[:1].isupper(), question):
            if (
                index
                and re.match(r"\0answer\0 (?:is|was) an? ", sentence)
                and re.search(_COPULA, said[index - 1])
            ):
                return False  # The sentence before has given the answer, and this one is a remark.
            return not claims.is_in_doubt("\n".join(said[index + 1 :])) and not _has_rival(
                sentence, said, index
            )
    return False


def _is_given(sentence: str, is_name: bool, question: str) -> bool:
    """Whether the sentence gives the marked words as its answer."""
    before, _, after = sentence.partition("\0answer\0")
    *earlier, clause = re.split(r"[,;]| but ", before)
    own = re.split(r"[,;(]| because | since | which | but ", after)[0]
    if (
        sentence.endswith("?")
        or re.search(_HEDGE, clause + own, re.IGNORECASE)
        or re.search(_NEGATION, own)
    ):
        return False
    if re.search(claims.ALTERNATIVE, sentence, re.IGNORECASE) or re.search(
        claims.GUESS, after, re.IGNORECASE
    ):
        return False
    has_answered = any(
        re.search(_COPULA, each) and not re.search(_NEGATION, each) for each in earlier
    )
    is_lead_in = re.fullmatch(rf"\W*{_FILLER}", clause, re.IGNORECASE)
    if is_name:  # "the English playwright Shakespeare" is "Shakespeare".
        before, clause = (re.sub(_DESCRIPTION, "", x) for x in (before, clause))
    if (has_answered and not re.match(r"\s*(?:so|therefore)\b", clause)) or not _BEFORE.search(
        before if is_lead_in and not re.search(_NEGATION, before) else clause.lstrip()
    ):
        return False
    if place := re.fullmatch(
        r", ([\w ]+)\W*", after
    ):  # "Paris, France" is no list if the question has France.
        return bool(_AFTER.match(after)) or place[1].casefold() in question.casefold()
    begins_as_subject = is_name and is_lead_in and re.match(r" (?!and\b)[a-z]+ \w", after)
    return bool(_AFTER.match(after) or begins_as_subject)


def _has_rival(sentence: str, said: list[str], index: int) -> bool:
    """Whether another sentence is the same but for its answer, as in "It is Paris. It is London."."""
    before, _, after = (re.escape(part.strip(" .!")) for part in sentence.partition("\0answer\0"))
    frame = re.compile(rf"{before}\W*\w+(?: \w+)?\W*{after}\W*", re.IGNORECASE)
    is_corrected = any(
        re.search(claims.RETRACTION, each, re.IGNORECASE) for each in said[: index + 1]
    )
    others = [
        each
        for each in said[index + 1 if is_corrected else 0 :]
        if not re.search(f"\0|{_NEGATION}", each)
    ]
    return any(
        frame.fullmatch(x) and not (re.fullmatch(_SMALL_TALK, x, re.IGNORECASE) or x[-1] == ":")
        for x in others
    )


def _says(words: tuple[str, ...], claim: str) -> bool:
    """ "No, it isn't" says no, and "There is no doubt" does not."""
    alone = (
        rf"(?<!not )(?<!n't )\b(?:{'|'.join(words)})"
        r"(?=\s*(?:[^\w\s]|\n|$)| (?:or|and|it|because|yes|no|true|false)\b)"
    )
    return bool(re.search(alone, claim, re.IGNORECASE))


def _without_accents(text: str) -> str:
    """Only Latin letters lose theirs, so that Zurich is Zürich."""
    apart = unicodedata.normalize("NFKD", text)
    return unicodedata.normalize("NFC", re.sub("(?<=[A-Za-z])[\u0300-\u036f]+", "", apart))
