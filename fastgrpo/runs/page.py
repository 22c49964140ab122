"""Builds report.html, a single file that works offline."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from fastgrpo.runs import markup
from fastgrpo.runs.findings import findings, verdict
from fastgrpo.runs.gains import Gains
from fastgrpo.runs.history import History
from fastgrpo.runs.markup import escaped
from fastgrpo.runs.records import Example, Misses

_EXAMPLES = 6
_ERRORS = 6

# For each chart's title, the label and the metric of each of its lines.
Charts = dict[str, dict[str, str]]
_CHARTS: Charts = {
    "Completion length": {"mean": "completions/mean_length", "longest": "completions/max_length"},
    "Shares": {
        "truncated": "completions/clipped_ratio",
        "groups with no spread": "frac_reward_zero_std",
    },
    "Turns in an episode": {"turns": "episodes/turns", "tool calls": "tools/call_frequency"},
    "Errors": {
        "share of episodes": "episodes/errors",
        "share of tool calls": "tools/failure_frequency",
    },
    "Tokens in a hint": {"": "hints/length"},
    "KL to the teacher": {"training": "teacher_kl", "held out": "eval_teacher_kl"},
    "Learning rate": {"": "learning_rate"},
    "Confidence that the run is learning": {"": "step_size/confidence"},
    "Loss on everyday text": {"": "everyday_loss"},
    "Entropy": {"": "entropy"},
    "KL to the start": {"": "kl"},
    "Gap between engine and trainer": {"": "sampling/sampling_logp_difference/mean"},
    "Gradient norm": {"": "grad_norm"},
    "Loss": {"": "loss"},
}
_COSTS: Charts = {
    "Seconds a step": {"": "step_time"},
    "Completion tokens a second": {"": "tokens_per_second"},
    "Memory, in GiB": {"": "memory_gib"},
}
_LOSS = (
    "A loss near zero is normal. Each completion is weighted by how far its reward is from its "
    "group's mean, so the weights cancel in the loss, though not in its gradient. Watch the reward "
    "instead."
)
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; \
style-src 'unsafe-inline'; img-src data:">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{name}: fastgrpo</title>
<style>
:root {{ color-scheme: light dark; }}
body {{ font: 15px/1.45 system-ui, sans-serif; max-width: 72em; margin: 1.5em auto; \
padding: 0 1.2em; }}
h1 {{ font-size: 1.5em; margin: .1em 0 .6em; }}
h2 {{ font-size: 1.15em; margin: 1.3em 0 .6em; border-bottom: 1px solid #8884; }}
.charts {{ display: grid; grid-template-columns: repeat(auto-fill, minmax(19em, 1fr)); \
gap: 1em 1.5em; }}
.finding {{ border-left: 4px solid #e8710a; background: #e8710a18; padding: .5em .9em; \
margin: .6em 0; }}
.finding.good {{ border-color: #1e9e6a; background: #1e9e6a18; }}
th, td {{ text-align: left; vertical-align: top; padding: .15em 1.5em .15em 0; \
overflow-wrap: anywhere; }}
.time {{ display: flex; height: 1.1em; margin: .3em 0 1em; border-radius: 4px; \
overflow: hidden; }}
{style}</style>
<body class="fastgrpo">
<small>{caption}</small>
<h1>{headline}</h1>
{body}
</body>
</html>
"""


def page(
    name: str,
    steps: int,
    history: History,
    examples: Sequence[Example],
    misses: Misses | None = None,
    resumed_at: int = 0,
) -> str:
    """`steps` is the number of steps that the run was to take."""
    gains = Gains.of(history, resumed_at=resumed_at)
    sentences = [*gains.details(), history.ending(steps)]
    body = [f"<p>{escaped(sentence)}</p>" for sentence in sentences if sentence]
    body += _findings(history, examples)
    body += [
        "<h2>Rewards</h2>",
        _drawn(history, _reward_charts(history)),
        "<h2>Training</h2>",
        _drawn(history, _CHARTS),
        f"<p>{escaped(_LOSS)}</p>",
        "<h2>Time and memory</h2>",
        _time_shares(history),
        _drawn(history, _COSTS),
    ]
    if misses:
        body += _misses(misses)
    body += _commonest_errors(examples)
    body += _sample_groups(examples)

    step = history.last_step
    return document(
        name=name,
        caption=f"{name} \N{MIDDLE DOT} step {step} of {steps}",
        headline=gains.headline() or verdict(history),
        body="\n".join(body),
    )


def document(name: str, caption: str, headline: str, body: str) -> str:
    """`body` is HTML, and the others are text."""
    return _PAGE.format(
        name=escaped(name),
        caption=escaped(caption),
        headline=escaped(headline),
        style=markup.STYLE,
        body=body,
    )


def _findings(history: History, examples: Sequence[Example]) -> list[str]:
    first_step = min((entry["step"] for entry in history.since_the_task_changed()), default=0)
    rewards = [each["best"]["reward"] for each in examples if each["step"] >= first_step]
    best_reward = max((reward for reward in rewards if reward is not None), default=None)
    paragraphs = []
    for title, advice, is_good in findings(history, best_reward):
        classes = "finding good" if is_good else "finding"
        paragraphs.append(f'<p class="{classes}"><b>{escaped(title)}.</b> {escaped(advice)}</p>')
    if not paragraphs:
        return ["<p>None of the usual problems was found.</p>"]
    return paragraphs


def _reward_charts(history: History) -> Charts:
    """One chart of the total reward, in training and held out, and one for each reward function."""
    total = {"training": "reward", "with a hint": "hints/reward"}
    by_function = {}
    for metric in dict.fromkeys(itertools.chain.from_iterable(history)):
        # With several held-out data sets, the metric is `eval_NAME_reward`.
        held_out = re.fullmatch("eval_(?:([^/]+)_)?reward", metric)
        if held_out:
            total[held_out[1] or "held out"] = metric
        elif metric.startswith("rewards/") and not metric.endswith("/std"):
            title = metric.removeprefix("rewards/").removesuffix("/mean")
            by_function[title] = {"": metric}
    return {"Total": total} | by_function


def _drawn(history: History, charts: Charts) -> str:
    figures = []
    for title, lines in charts.items():
        series = {label: history.points(metric) for label, metric in lines.items()}
        figures.append(markup.chart(title, series))
    return markup.grid(figures)


def _time_shares(history: History) -> str:
    """A bar with a segment for each part of a step."""
    mean_seconds = {}
    for part in ("sampling", "rewards", "update"):
        logged = history.points(f"time/{part}")
        if logged:
            mean_seconds[part] = fmean(value for _, value in logged)
    total = sum(mean_seconds.values())
    if not total:
        return ""

    legend = ""
    bar = ""
    for colour, (part, seconds) in zip(markup.COLOURS, mean_seconds.items(), strict=False):
        share = seconds / total
        legend += f'<span style="color:{colour}">{part} {seconds:.3g} s, {share:.0%}</span>'
        bar += f'<div style="flex:{share:.4f};background:{colour}"></div>'
    caption = f"<figcaption>Where a step's time went{legend}</figcaption>"
    return f'<figure>{caption}<div class="time">{bar}</div></figure>'


def _misses(misses: Misses) -> list[str]:
    kind = "held-out prompts" if misses["held_out"] else "prompts that were trained on,"
    section = [f"<h2>The {kind} at step {escaped(misses['step'])}</h2>"]
    if misses["figures"]:
        section.append(f'<pre style="max-height:none">{escaped(misses["figures"])}</pre>')
    section.append(f"<p>Every completion is in evaluations/{escaped(misses['file'])}.</p>")
    count = misses["regression_count"]
    if count is not None:
        section.append(f"<h3>Right before training, and now wrong: {escaped(count)}</h3>")
        section += map(markup.miss, misses["regressions"])
    section.append("<h3>The lowest rewards</h3>")
    section += map(markup.miss, misses["worst"])
    return section


def _commonest_errors(examples: Sequence[Example]) -> list[str]:
    errors: Counter[str] = Counter()
    for example in examples:
        errors += Counter(example.get("errors", {}))
    if not errors:
        return []
    section = [
        "<h2>The commonest errors of tools, environments and agents, in the logged steps</h2>"
    ]
    for text, count in errors.most_common(_ERRORS):
        section.append(f'<pre class="error">{count} &times; {escaped(text)}</pre>')
    return section


def _sample_groups(examples: Sequence[Example]) -> list[str]:
    """A few groups, evenly spaced from the last logged step back to the first."""
    if not examples:
        return []
    last = len(examples) - 1
    chosen = {round(number * last / (_EXAMPLES - 1)) for number in range(_EXAMPLES)}
    section = ["<h2>Sample groups, newest first</h2>"]
    for index in sorted(chosen, reverse=True):
        section.append(markup.example(examples[index]))
    return section
