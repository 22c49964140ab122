"""Decides which rows the built-in engine runs, and which pages of its cache they have. It never touches the model."""

from array import array
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from fastgrpo.engine.pages import SPARE_PAGE, PagePool
from fastgrpo.engine.rows import Row
from fastgrpo.engine.types import Dialogue, TokenIds

TOKENS_PER_STEP = (
    8  # the most that a running row gets before the host looks for rows that have ended
)
PAGES_AT_ONCE = 16  # that a row takes ahead of its tokens

_Replies = dict[
    tuple[int, TokenIds], list[int]
]  # from a parked page and the tokens that follow it, to their pages


class RunningRow(NamedTuple):
    """The cache holds all of the row's tokens but the last, which is the next input."""

    row: Row
    pages: "array[int]"  # one for each token, and some for those to come
    shared: int  # how many of them hold the prompt, which the group shares
    slot: int = SPARE_PAGE  # for a hybrid's recurrent states

    @property
    def state(self) -> tuple[int, int]:
        """The page before the next input, and that input. Rows with the same state have the same logits."""
        position = self.row.length - 1
        return self.pages[position - 1] if position else SPARE_PAGE, self.row.last_token


class Prefill(NamedTuple):
    """Tokens to run through the model, from `start` on. They give each of `rows` its next token."""

    ids: TokenIds
    pages: Sequence[int]
    start: int
    rows: list[Row]
    slots: list[int]  # of `rows`


class _Parked(NamedTuple):
    pages: list[int]
    slot: int


class Scheduler:
    """First come, first served.

    When pages run out, parked episodes lose theirs first, and then the youngest rows. Both are later prefilled again.
    """

    def __init__(self, *, has_states: bool = False) -> None:
        self.pool, self.slots, self._has_states = PagePool(), PagePool(), has_states
        self.running: dict[Row, RunningRow] = {}  # the oldest first
        self._parked: dict[
            Dialogue, _Parked
        ] = {}  # the cache of episodes that are between two turns

    def keep_only(self, rows: Sequence[Row]) -> None:
        """Take back the pages of rows that have ended or were cancelled, unless another turn may follow."""
        kept = set(rows)
        for row in [row for row in self.running if row not in kept]:
            (_, pages, _, slot), dialogue = self.running.pop(row), row.request.dialogue
            if (
                row.completion
                and dialogue
                and dialogue.is_open
                and not (self._has_states and _may_have_run_on(row))
            ):
                self._parked[dialogue] = _Parked(pages[: row.length - 1].tolist(), slot)
                self.pool.release(pages[row.length - 1 :])
            else:
                self._release(pages, slot)
        for dialogue in [dialogue for dialogue in self._parked if not dialogue.is_open]:
            self._release(*self._parked.pop(dialogue))

    def schedule(self, rows: Sequence[Row]) -> list[Prefill]:
        """Give the running rows pages for a step, and start as many of `rows` as fit. Returns what to prefill.

        The pool's limit must allow for any one row at its full length.
        """
        for row, pages, *_ in list(self.running.values()):
            if (needed := _pages_for(row, TOKENS_PER_STEP) - len(pages)) > 0:
                while row in self.running and not self._make_room(needed):
                    _, youngest = self.running.popitem()
                    self._release(youngest.pages, youngest.slot)
                if row in self.running:
                    pages.extend(
                        self.pool.take(min(_next_wanted(self.running[row]), self.pool.available))
                    )

        prefills: dict[int, Prefill] = {}  # by their last page
        replies: _Replies = {}
        # Without this reserve, a row that started now would be set aside as soon as the others grew.
        reserve = sum(map(_next_wanted, self.running.values()))
        for row in rows:
            if row not in self.running:
                start = (
                    partial(self._resume, replies=replies)
                    if row.request.dialogue in self._parked
                    else self._start
                )
                if not start(row, reserve, prefills):
                    break
                reserve += _next_wanted(self.running[row])
        return list(prefills.values())

    def merge(self, twins: Sequence[RunningRow]) -> None:
        """Give rows that have the same state one page for their next input, so that it is run once."""
        position = twins[0].row.length - 1
        for twin in twins[1:]:
            self.pool.release([twin.pages[position]])
            twin.pages[position] = twins[0].pages[position]
            self.pool.hold([twin.pages[position]])

    def _start(self, row: Row, reserve: int, prefills: dict[int, Prefill]) -> bool:
        ids = row.all_ids
        same = (
            list(each.pages) for each in prefills.values() if each.ids == ids and not each.start
        )
        pages = next(same, []) if self._has_states else self.pool.match(ids)
        found = cached = len(pages)
        if found == len(ids) and pages[-1] not in prefills:
            pages.pop()  # No logits are cached, so the last token is run again, as the decode step's input.
            cached -= 1
        self.pool.hold(pages)
        if not self._make_room(
            (wanted := _pages_for(row, PAGES_AT_ONCE) - cached) + reserve, self._has_states
        ):
            self.pool.release(pages)
            return False
        pages += self.pool.take(wanted)
        (slot,) = self.slots.take(1) if self._has_states else [SPARE_PAGE]
        if found < len(ids):
            if not self._has_states:
                self.pool.remember(ids, pages, found)
            prefills[pages[len(ids) - 1]] = Prefill(ids, pages[: len(ids)], found, [], [])
            cached = len(ids)
        if cached == len(ids):
            prefills[pages[cached - 1]].rows.append(row)
            prefills[pages[cached - 1]].slots.append(slot)
        self.running[row] = RunningRow(
            row, array("i", pages), min(cached, len(row.request.prompt_ids)), slot
        )
        return True

    def _resume(
        self, row: Row, reserve: int, prefills: dict[int, Prefill], replies: _Replies
    ) -> bool:
        """Starts a later turn on the pages of the earlier ones.

        Those may be from older weights, so the pool does not offer them to other prompts. Only episodes that have been
        alike so far, and now read the same reply, share its prefill.
        """
        assert row.request.dialogue
        (parked, slot), ids = self._parked.pop(row.request.dialogue), row.all_ids
        key = parked[-1], ids[len(parked) :]
        shared = replies.get(key, [])
        if not self._make_room(
            (wanted := _pages_for(row, PAGES_AT_ONCE) - len(parked + shared)) + reserve
        ):
            self._parked[row.request.dialogue] = _Parked(parked, slot)
            return False
        self.pool.hold(shared)
        pages = parked + shared + self.pool.take(wanted)
        replies[key] = pages[len(parked) : len(ids)]
        prefill = prefills.setdefault(
            pages[len(ids) - 1], Prefill(ids, pages[: len(ids)], len(parked), [], [])
        )
        prefill.rows.append(row)
        prefill.slots.append(slot)
        self.running[row] = RunningRow(row, array("i", pages), len(ids), slot)
        return True

    def _make_room(self, pages: int, slots: int = 0) -> bool:
        """The episodes that were parked last are the furthest from their next turn, so they give way first."""
        while self.pool.available < pages or (slots and self.slots.available < slots):
            if not self._parked:
                return False
            self._release(*self._parked.popitem()[1])
        return True

    def _release(self, pages: Sequence[int], slot: int) -> None:
        self.pool.release(pages)
        self.slots.release([slot] * self._has_states)


def _may_have_run_on(row: Row) -> bool:
    """Only the host notices a stop string. By then, the device may have added later tokens to the row's states."""
    return bool(row.remaining) and row.last_token not in row.stop_tokens


def _pages_for(row: Row, tokens: int) -> int:
    """The pages that the row needs to get `tokens` more. Its very last token is never an input, and needs none."""
    return row.length - 1 + min(tokens, row.remaining)


def _next_wanted(running: RunningRow) -> int:
    return min(PAGES_AT_ONCE, _pages_for(running.row, running.row.remaining) - len(running.pages))
