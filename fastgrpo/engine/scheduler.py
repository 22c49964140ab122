"""Decides which rows the built-in engine runs, and which pages of its cache they have.

It never touches the model.
"""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from fastgrpo.engine.pages import SPARE_PAGE, PagePool
from fastgrpo.engine.rows import Row
from fastgrpo.engine.types import Dialogue, TokenIds

TOKENS_PER_STEP = 8  # the most that a row gets before the host looks for rows that have ended
PAGES_AT_ONCE = 16  # that a row takes ahead of its tokens


class RunningRow(NamedTuple):
    """The cache holds all of the row's tokens but the last, which is the next input."""

    row: Row
    pages: "array[int]"  # one for each token, and some for those to come
    shared: int  # how many of them hold the prompt, which the group shares
    slot: int = SPARE_PAGE  # for a hybrid's recurrent states

    @property
    def state(self) -> tuple[int, int]:
        """The page before the next input, and that input. Equal states give equal logits."""
        position = self.row.length - 1
        previous_page = self.pages[position - 1] if position else SPARE_PAGE
        return previous_page, self.row.last_token


class Prefill(NamedTuple):
    """Tokens to run through the model, from `start` on. They give each of `rows` its next token."""

    ids: TokenIds
    pages: Sequence[int]
    start: int
    rows: list[Row]
    slots: list[int]  # of `rows`

    @property
    def new_tokens(self) -> int:
        return len(self.ids) - self.start


class _Parked(NamedTuple):
    """The cache of an episode that is between two turns."""

    pages: list[int]
    slot: int


_Prefills = dict[int, Prefill]  # by their last page
# From an episode's last parked page and the tokens that follow it, to the pages of those tokens.
_Replies = dict[tuple[int, TokenIds], list[int]]


class Scheduler:
    """First come, first served.

    When pages run out, parked episodes lose theirs first, and then the youngest rows are
    preempted. Both are later prefilled again.
    """

    def __init__(self, *, has_states: bool = False) -> None:
        self.pool = PagePool()
        self.slots = PagePool()
        self.running: dict[Row, RunningRow] = {}  # the oldest first
        self._has_states = has_states
        self._parked: dict[Dialogue, _Parked] = {}

    def keep_only(self, rows: Sequence[Row]) -> None:
        """Take back the pages of all other rows, unless another turn may follow."""
        kept = set(rows)
        gone = [row for row in self.running if row not in kept]
        for row in gone:
            self._park_or_release(self.running.pop(row))
        closed = [dialogue for dialogue in self._parked if not dialogue.is_open]
        for dialogue in closed:
            self._release(self._parked.pop(dialogue))

    def schedule(self, rows: Sequence[Row]) -> list[Prefill]:
        """Give the running rows pages for a step, and start as many of `rows` as fit.

        Returns what to prefill. The pool's limit must allow for any one row at its full length.
        """
        for running in list(self.running.values()):
            self._grow(running)

        prefills: _Prefills = {}
        replies: _Replies = {}
        # Without this reserve, a row that started now would be preempted once the others grew.
        reserve = sum(_next_wanted(running) for running in self.running.values())
        for row in rows:
            if row in self.running:
                continue
            if row.request.dialogue in self._parked:
                has_started = self._resume(row, reserve, prefills, replies)
            else:
                has_started = self._start(row, reserve, prefills)
            if not has_started:
                break
            reserve += _next_wanted(self.running[row])
        return list(prefills.values())

    def merge(self, equal_rows: Sequence[RunningRow]) -> None:
        """Give rows with the same state one page for their next input, so that it is run once."""
        first = equal_rows[0]
        position = first.row.length - 1
        for other in equal_rows[1:]:
            self.pool.release([other.pages[position]])
            other.pages[position] = first.pages[position]
            self.pool.hold([other.pages[position]])

    def _park_or_release(self, running: RunningRow) -> None:
        row = running.row
        dialogue = row.request.dialogue
        has_valid_states = not (self._has_states and _may_have_run_on(row))
        if row.has_ended and dialogue and dialogue.is_open and has_valid_states:
            cached = row.length - 1
            self._parked[dialogue] = _Parked(running.pages[:cached].tolist(), running.slot)
            self.pool.release(running.pages[cached:])
        else:
            self._release(running)

    def _grow(self, running: RunningRow) -> None:
        """Give a row its pages for a step. That may preempt younger rows, or the row itself."""
        needed = _pages_for(running.row, TOKENS_PER_STEP) - len(running.pages)
        if needed <= 0:
            return
        while running.row in self.running and not self._make_room(needed):
            _, youngest = self.running.popitem()
            self._release(youngest)
        if running.row in self.running:
            count = min(_next_wanted(running), self.pool.available)
            running.pages.extend(self.pool.take(count))

    def _start(self, row: Row, reserve: int, prefills: _Prefills) -> bool:
        """Start a row on the longest prefix that is cached. Returns False if it does not fit."""
        ids = row.all_ids
        pages = self._known_prefix(ids, prefills)
        known = len(pages)
        # No logits are cached. So if all of the row is from an earlier step, it gets no prefill,
        # and its last token is run again as the decode step's input.
        skips_prefill = known == len(ids) and pages[-1] not in prefills
        if skips_prefill:
            pages.pop()

        self.pool.hold(pages)
        wanted = _pages_for(row, PAGES_AT_ONCE) - len(pages)
        if not self._make_room(wanted + reserve, needs_slot=self._has_states):
            self.pool.release(pages)
            return False
        pages += self.pool.take(wanted)
        slot = self.slots.take(1)[0] if self._has_states else SPARE_PAGE

        if known < len(ids) and not self._has_states:
            self.pool.remember(ids, pages, known)
        if skips_prefill:
            cached = len(ids) - 1
        else:
            cached = len(ids)
            _join_prefill(prefills, row, slot, pages, start=known)
        shared = min(cached, len(row.request.prompt_ids))
        self.running[row] = RunningRow(row, array("i", pages), shared, slot)
        return True

    def _known_prefix(self, ids: TokenIds, prefills: _Prefills) -> list[int]:
        """The pages that hold the first of `ids`, or will hold them after this step's prefill."""
        if not self._has_states:
            return self.pool.match(ids)
        # A recurrent state exists only for a prefill's last token.
        for prefill in prefills.values():
            if prefill.ids == ids and not prefill.start:
                return list(prefill.pages)
        return []

    def _resume(self, row: Row, reserve: int, prefills: _Prefills, replies: _Replies) -> bool:
        """Start a later turn on the pages of the earlier ones. Returns False if it does not fit.

        Those pages may be from older weights, so the pool does not offer them to other prompts.
        Only episodes that have been alike so far, and now read the same reply, share its prefill.
        """
        dialogue = row.request.dialogue
        assert dialogue
        parked = self._parked.pop(dialogue)
        start = len(parked.pages)
        reply = (parked.pages[-1], row.all_ids[start:])
        reply_pages = replies.get(reply, [])
        wanted = _pages_for(row, PAGES_AT_ONCE) - start - len(reply_pages)
        if not self._make_room(wanted + reserve):
            self._parked[dialogue] = parked
            return False
        self.pool.hold(reply_pages)
        pages = parked.pages + reply_pages + self.pool.take(wanted)
        replies[reply] = pages[start : row.length]
        _join_prefill(prefills, row, parked.slot, pages, start=start)
        self.running[row] = RunningRow(row, array("i", pages), row.length, parked.slot)
        return True

    def _make_room(self, pages: int, *, needs_slot: bool = False) -> bool:
        """Evict parked episodes until there is room. Returns False if that is not enough.

        Those that were parked last are the furthest from their next turn, so they go first.
        """
        while self.pool.available < pages or (needs_slot and self.slots.available < 1):
            if not self._parked:
                return False
            _, latest = self._parked.popitem()
            self._release(latest)
        return True

    def _release(self, holder: RunningRow | _Parked) -> None:
        self.pool.release(holder.pages)
        if self._has_states:
            self.slots.release([holder.slot])


def _join_prefill(prefills: _Prefills, row: Row, slot: int, pages: list[int], start: int) -> None:
    """Add the row to the prefill that ends on its last token's page, which may be a new one."""
    last_page = pages[row.length - 1]
    if last_page not in prefills:
        prefills[last_page] = Prefill(row.all_ids, pages[: row.length], start, rows=[], slots=[])
    prefills[last_page].rows.append(row)
    prefills[last_page].slots.append(slot)


def _may_have_run_on(row: Row) -> bool:
    """Whether the device may have added tokens to the row's recurrent states after its end.

    That happens at a stop string, which only the host notices.
    """
    return row.remaining > 0 and row.last_token not in row.stop_tokens


def _pages_for(row: Row, tokens: int) -> int:
    """The pages that the row needs to get `tokens` more.

    Its very last token is never an input, and needs none.
    """
    return row.length - 1 + min(tokens, row.remaining)


def _next_wanted(running: RunningRow) -> int:
    """The pages that the row will take when it next grows."""
    at_full_length = _pages_for(running.row, running.row.remaining)
    return min(PAGES_AT_ONCE, at_full_length - len(running.pages))
