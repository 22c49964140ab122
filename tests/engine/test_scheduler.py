"""The scheduler and its pages, with no model: a list that holds each page's context stands for the cache."""

import random

import pytest

from fastgrpo import SamplingParams
from fastgrpo.engine.rows import Row
from fastgrpo.engine.scheduler import Scheduler
from fastgrpo.engine.types import Dialogue, Request


def new_row(prompt, limit, dialogue=None):
    return Row(Request(0, tuple(prompt), SamplingParams(), "", dialogue), limit, None, set())


def with_limit(pages):
    scheduler = Scheduler()
    scheduler.pool.limit = pages
    return scheduler


def twins_of(scheduler):
    by_state = {}
    for each in scheduler.running.values():
        if each.row.remaining:
            by_state.setdefault(each.state, []).append(each)
    return by_state.values()


def test_a_common_prefix_of_any_length_is_prefilled_once():
    scheduler, prompts = with_limit(200), [(1, 2, 3), (1, 2, 3), (1, 2, 4, 5), (1, 6), (7,)]
    rows = [new_row(prompt, 5) for prompt in prompts]
    prefills = scheduler.schedule(rows)
    assert [(each.ids[each.start :], len(each.rows)) for each in prefills] == [
        ((1, 2, 3), 2),
        ((4, 5), 1),
        ((6,), 1),
        ((7,), 1),
    ]

    scheduler.keep_only([])
    assert scheduler.schedule([new_row((1, 2, 4, 5), 5)]) == []  # It is still cached.
    scheduler.pool.forget()
    assert [each.start for each in scheduler.schedule([new_row((1, 2, 4, 5), 5)])] == [0]


def test_the_youngest_row_is_set_aside_and_keeps_its_turn():
    scheduler, rows = with_limit(100), [new_row([token], 90) for token in range(3)]
    scheduler.schedule(rows)
    assert list(scheduler.running) == rows
    while rows[2] in scheduler.running:
        for row in rows:
            row.token_ids.append(9)
        scheduler.schedule(rows)
    assert list(scheduler.running) == rows[:2]

    late = new_row([5], 1)
    assert scheduler.schedule([*rows, late]) == []
    scheduler.keep_only(rows[2:])
    assert [each.ids for each in scheduler.schedule([rows[2], late])] == [rows[2].all_ids, (5,)]


@pytest.mark.parametrize("limit", [60, 150, 10_000])
def test_a_row_only_ever_reads_its_own_context_and_no_page_is_lost(limit):
    scheduler, draw, rows, cache, weights, born, ended = (
        with_limit(limit),
        random.Random(0),
        [],
        {},
        0,
        {},
        0,
    )
    for _ in range(1500):
        if len(rows) < 12:
            prompt = draw.choices(range(2), k=draw.randint(1, 9))
            rows += [new_row(prompt, draw.randint(1, 50)) for _ in range(draw.randint(1, 3))]
        if draw.random() < 0.03:
            scheduler.pool.forget()
            weights += 1
        scheduler.keep_only(rows)
        before, prefills = set(scheduler.running), scheduler.schedule(rows)
        born |= {row: weights for row in scheduler.running if row not in before}
        assert list(scheduler.running) == rows[: len(scheduler.running)] != []
        for ids, pages, start, started, _ in prefills:
            cache |= {pages[index]: (ids[: index + 1], weights) for index in range(start, len(ids))}
            for row in started:
                row.token_ids.append(draw.randrange(2))
        for twins in twins_of(scheduler):
            scheduler.merge(twins)
            cache[twins[0].pages[twins[0].row.length - 1]] = (twins[0].row.all_ids, weights)
            for row, pages, *_ in twins:
                assert [cache[page][0] for page in pages[: row.length]] == [
                    row.all_ids[: index + 1] for index in range(row.length)
                ]
                assert min(cache[page][1] for page in pages[: row.length]) >= born[row]
                row.token_ids.append(draw.randrange(2))
        ended += sum(not row.remaining for row in rows)
        rows = [row for row in rows if row.remaining and draw.random() > 0.002]
    scheduler.keep_only([])
    assert ended > 50
    assert scheduler.pool.used == 1
    assert scheduler.pool.size <= min(limit, 1000)


@pytest.mark.parametrize("limit", [70, 200, 10_000])
def test_a_later_turn_reads_its_own_context_and_is_prefilled_again_only_when_pages_are_short(limit):
    scheduler, draw, rows, waiting, cache, again, turns = (
        with_limit(limit),
        random.Random(0),
        [],
        [],
        {},
        0,
        0,
    )
    for _ in range(1500):
        if len(rows + waiting) < 12:
            prompt = draw.choices(range(2), k=draw.randint(1, 5))
            rows += [new_row(prompt, draw.randint(1, 3), Dialogue()) for _ in range(3)]
        for ended in [row for row in waiting if draw.random() < 0.5]:
            waiting.remove(ended)
            if ended.length > 40:
                ended.request.dialogue.is_open = False
            else:
                rows.append(
                    new_row(
                        [*ended.all_ids, *[1] * draw.randint(0, 2)],
                        draw.randint(1, 3),
                        ended.request.dialogue,
                    )
                )
                rows[-1].cached, turns = ended.length - 1, turns + 1
        if draw.random() < 0.03:
            scheduler.pool.forget()
        scheduler.keep_only(rows)
        for ids, pages, start, started, _ in scheduler.schedule(rows):
            cache |= {pages[index]: ids[: index + 1] for index in range(start, len(ids))}
            again += start < getattr(started[0], "cached", 0)
            for row in started:
                row.token_ids.append(int(draw.random() < 0.9))
        assert list(scheduler.running) == rows[: len(scheduler.running)]
        assert scheduler.running or not rows
        for twins in twins_of(scheduler):
            scheduler.merge(twins)
            cache[twins[0].pages[twins[0].row.length - 1]] = twins[0].row.all_ids
            for row, pages, *_ in twins:
                assert [cache[page] for page in pages[: row.length]] == [
                    row.all_ids[: n + 1] for n in range(row.length)
                ]
                row.token_ids.append(int(draw.random() < 0.9))
        for row in [row for row in rows if not row.remaining]:
            row.end("length", "")
            rows.remove(row)
            waiting.append(row)
    for row in rows + waiting:
        row.request.dialogue.is_open = False
    scheduler.keep_only([])
    assert (turns > 500, again > 0, scheduler.pool.used) == (True, limit < 10_000, 1)
