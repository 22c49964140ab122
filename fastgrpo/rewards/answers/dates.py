"""Compares dates, in any of the usual ways of writing them."""

import datetime
import re

from fastgrpo.rewards.answers import claims, numbers

_MONTH = (
    r"(?:Jan(?:uary)?|Feb(?:ruary)?|Mar(?:ch)?|Apr(?:il)?|May|June?|July?|Aug(?:ust)?"
    r"|Sep(?:t|tember)?|Oct(?:ober)?|Nov(?:ember)?|Dec(?:ember)?)\b\.?"
)
_DAY = r"\d{1,2}(?:st|nd|rd|th)?\b"
_YEAR_LAST = r"\d{1,2}[-/.]\d{1,2}[-/.]\d{4}"
_DATE = (
    rf"(?i:\b(?:\d{{4}}[-/.]\d{{1,2}}[-/.]\d{{1,2}}|{_YEAR_LAST}|{_MONTH},? \d{{4}}"
    rf"|(?:{_MONTH} (?:the )?{_DAY}|{_DAY}[ -](?:of )?{_MONTH})(?:,?[ -]\d{{4}})?)(?!\d))"
)

# The year, the month and the day, with None for a part that is not given.
Date = tuple[int | None, ...]


def is_date(truth: str) -> bool:
    if not re.fullmatch(rf"(?:[A-Z][a-z]+day, )?{_DATE}\.?", truth):
        return False
    return bool(_meanings(re.findall(_DATE, truth)[0]))


def same(truth: str, claim: str) -> bool:
    """03/05/2024 may be in March or in May, so it matches only a date in the same order."""
    claim = re.sub(rf"(?:\bnot|n't)(?: on)? {_DATE}", "", claim)
    found = list(re.finditer(_DATE, claim))
    if not found or numbers.hedges(claim, _DATE):
        return False
    last = found[-1]
    before = claim[: last.start()]
    after = claim[last.end() :]
    if re.search(r"\d\w* or $", before) or re.match(r",? or\b", after) or claims.is_in_doubt(after):
        return False
    wanted = _meanings(re.findall(_DATE, truth)[0])
    given = _meanings(last[0])
    return len(wanted) == len(given) and all(map(_agrees, wanted, given))


def _agrees(wanted: Date, given: Date) -> bool:
    """A part that the true date leaves out may be anything."""
    return all(part in (None, other) for part, other in zip(wanted, given, strict=True))


def _meanings(text: str) -> list[Date]:
    """The dates that the text may mean, the American reading first."""
    readings = [_parsed(text, is_day_first=False)]
    if re.fullmatch(_YEAR_LAST, text):
        readings.append(_parsed(text, is_day_first=True))
    return [date for date in dict.fromkeys(readings) if date]


def _parsed(text: str, *, is_day_first: bool) -> Date | None:
    from dateutil.parser import parse

    # A part that the text leaves out comes from the default, so two defaults show which those are.
    try:
        one = parse(text, default=datetime.datetime(2000, 1, 1), dayfirst=is_day_first)
        other = parse(text, default=datetime.datetime(2004, 3, 2), dayfirst=is_day_first)
    except (ValueError, OverflowError):
        return None
    pairs = zip(one.timetuple()[:3], other.timetuple()[:3], strict=True)
    return tuple(a if a == b else None for a, b in pairs)
