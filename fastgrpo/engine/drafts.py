"""Guesses a row's next tokens from what followed the same n-gram in its prompt, in itself or in its siblings."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from operator import itemgetter

from fastgrpo.engine.rows import Row
from fastgrpo.engine.types import TokenIds

ORDERS = (6, 4, 3, 2, 1)  # the lengths of the n-grams. The longest that has been seen decides.
DOUBT = 16  # wrong guesses that each order starts with, so that a few lucky ones start no drafting
MOST_SIBLINGS = 64


class Group:
    """The n-grams of one prompt and its completions."""

    def __init__(self, prompt: TokenIds) -> None:
        self.prompt = prompt
        self.read: dict[Row, int] = {}  # how many of each row's tokens are in `following`
        self.following: dict[TokenIds, int] = {}  # the token that last came after each n-gram

    def guess(self, context: TokenIds) -> tuple[int, int] | None:
        """The next token, and the order of the n-gram that it follows."""
        for order in ORDERS:
            if (
                len(context) >= order
                and (token := self.following.get(context[-order:])) is not None
            ):
                return token, order
        return None

    def add(self, context: TokenIds, token: int) -> None:
        for order in ORDERS:
            self.following[context[-order:]] = token

    def context(self, row: Row, tokens: int) -> TokenIds:
        """The longest n-gram that ends after the row's first `tokens` tokens."""
        return (*self.prompt[-ORDERS[0] :], *row.token_ids[max(0, tokens - ORDERS[0]) : tokens])[
            -ORDERS[0] :
        ]


class Drafter:
    """Serves one rollout. It checks its guess at every token that it reads, drafted or not, to learn their odds."""

    def __init__(self) -> None:
        self._groups: dict[Row, Group] = {}  # of the running rows
        self._right, self._guessed = Counter[int](), Counter[int]()  # by order

    def follow(self, rows: Sequence[Row]) -> None:
        """Note which rows run. Nothing is read yet, so a wide batch pays nothing for drafts."""
        if new := [row for row in rows if row not in self._groups]:
            by_prompt = {group.prompt: group for group in set(self._groups.values())}
            for row in new:
                prompt = row.request.prompt_ids
                group = self._groups[row] = by_prompt.setdefault(prompt, Group(prompt))
                if (
                    len(group.read) >= MOST_SIBLINGS
                ):  # Else a prompt that always runs would keep every completion.
                    group = self._groups[row] = by_prompt[prompt] = Group(prompt)
                group.read.setdefault(row, 0)
        self._groups = {row: self._groups[row] for row in rows}

    def read(self) -> None:
        """Take in the tokens that have been written since the last call."""
        for group in dict.fromkeys(self._groups.values()):
            if not group.following:
                for end in range(1, len(group.prompt)):
                    group.add(group.prompt[max(0, end - ORDERS[0]) : end], group.prompt[end])
            # Position by position, as the rows wrote them: a sibling that was read first would seem to be ahead.
            unread = [
                (at, row)
                for row, start in group.read.items()
                for at in range(start, len(row.token_ids))
            ]
            for _, pairs in itertools.groupby(sorted(unread, key=itemgetter(0)), itemgetter(0)):
                written = [(group.context(row, at), row.token_ids[at]) for at, row in pairs]
                for context, token in written:
                    if guess := group.guess(context):
                        self._guessed[guess[1]] += 1
                        self._right[guess[1]] += guess[0] == token
                for context, token in written:
                    group.add(context, token)
            group.read = {row: len(row.token_ids) for row in group.read}

    def draft(self, row: Row) -> Iterator[tuple[int, float]]:
        """The row's likely next tokens, each with the chance that it and all before it are right."""
        group, chance = self._groups[row], 1.0
        context = group.context(row, len(row.token_ids))
        while guess := group.guess(context):
            token, order = guess
            chance *= self._right[order] / (self._guessed[order] + DOUBT)
            yield token, chance
            context = (*context[1 - ORDERS[0] :], token)
