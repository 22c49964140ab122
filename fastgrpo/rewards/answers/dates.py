"""Compares dates, in any of the usual ways of writing them."""

import datetime
import re

from fastgrpo.rewards.answers import claims, numbers

_MONTH = (
    r"(?:Jan(?:uary)?|Feb(?:ruary)?|Mar(?:ch)?|Apr(?:il)?|May|June?|July?|Aug(?:ust)?|Sep(?:t|tember)?|Oct(?:ober)?"
    r"|Nov(?:ember)?|Dec(?:ember)?)\b\.?"
)
_DAY = r"\d{1,2}(?:st|nd|rd|th)?\b"
_YEAR_LAST = r"\d{1,2}[-/.]\d{1,2}[-/.]\d{4}"
_DATE = (
    rf"(?i:\b(?:\d{{4}}[-/.]\d{{1,2}}[-/.]\d{{1,2}}|{_YEAR_LAST}|{_MONTH},? \d{{4}}"
    rf"|(?:{_MONTH} (?:the )?{_DAY}|{_DAY}[ -](?:of )?{_MONTH})(?:,?[ -]\d{{4}})?)(?!\d))"
)

Date = tuple[
    int | None, int | None, int | None
]  # year, month and day, with None for what is not given


def is_date(truth: str) -> bool:
    return bool(
        re.fullmatch(rf"(?:[A-Z][a-z]+day, )?{_DATE}\.?", truth)
        and _meanings(re.findall(_DATE, truth)[0])
    )


def same(truth: str, claim: str) -> bool:
    """03/05/2024 may be in March or in May, so it matches only a date that is written in the same order."""
    claim = re.sub(rf"(?:\bnot|n't)(?: on)? {_DATE}", "", claim)
    if not (found := list(re.finditer(_DATE, claim))) or numbers.hedges(claim, _DATE):
        return False
    before, after = claim[: found[-1].start()], claim[found[-1].end() :]
    if re.search(r"\d\w* or $", before) or re.match(r",? or\b", after) or claims.is_in_doubt(after):
        return False
    wanted, given = _meanings(re.findall(_DATE, truth)[0]), _meanings(found[-1][0])
    return len(wanted) == len(given) and all(
        part in (None, other)
        for own, theirs in zip(wanted, given, strict=True)
        for part, other in zip(own, theirs, strict=True)
    )


def _meanings(text: str) -> list[Date]:
    """The dates that the text may mean, the American reading first."""
    from dateutil.parser import parse

    meanings = []
    for is_day_first in (False, True) if re.fullmatch(_YEAR_LAST, text) else (False,):
        try:  # A part that the text leaves out comes from the default, so two defaults show which those are.
            a, b = (
                parse(
                    text,
                    default=datetime.datetime(2000 + 4 * n, 1 + 2 * n, 1 + n),
                    dayfirst=is_day_first,
                )
                for n in (0, 1)
            )
        except (ValueError, OverflowError):
            continue
        year, month, day = (
            x if x == y else None for x, y in zip(a.timetuple()[:3], b.timetuple()[:3], strict=True)
        )
        meanings.append((year, month, day))
    return list(dict.fromkeys(meanings))
