"""Compares answers in which every sign counts, such as code and SQL."""

import re

_SQL = re.compile(
    r"(?:SELECT|INSERT|UPDATE|DELETE|CREATE|WITH)\s.*\b(?:FROM|INTO|SET|TABLE)\s"
    r"|(?:select|insert|update|delete|create)\s.*\b(?:from|into|set|table)\s",
    re.DOTALL,
)
_PROGRAM = re.compile(
    r"^```|^\s*(?:def \w+\(|class \w+[:( ]|import \w|from [\w.]+ import |return\b|#include"
    r"|function \w*\(|(?:public|private) \w+ )|[{;]$\n",
    re.MULTILINE,
)


def is_sql(text: str) -> bool:
    return bool(_SQL.match(_unfenced(text)))


def is_code(text: str) -> bool:
    return is_sql(text) or bool(_PROGRAM.search(text))


def same(truth: str, claim: str) -> bool:
    """A fence and a last semicolon do not count. Nor does spacing, but for a program's indents."""
    truth = _unfenced(truth)
    claim = _unfenced(claim)
    if "\n" in truth and not is_sql(truth):
        return _lines(truth) == _lines(claim)
    return truth.split() == claim.split()


def _unfenced(text: str) -> str:
    blocks = re.findall(r"```\w*\n(.*?)```", text, re.DOTALL)
    inside = blocks[0] if len(blocks) == 1 else text
    return inside.strip().strip("`").removesuffix(";")


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.splitlines() if line.strip()]
