"""Builds report.html, a single file that works offline."""

import re
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from fastgrpo.runs import markup
from fastgrpo.runs.findings import findings, headline
from fastgrpo.runs.markup import escaped
from fastgrpo.runs.records import Example, History, points

_EXAMPLES = 6
_CHARTS = {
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
    "Entropy": {"": "entropy"},
    "KL to the start": {"": "kl"},
    "Gap between engine and trainer": {"": "sampling/sampling_logp_difference/mean"},
    "Gradient norm": {"": "grad_norm"},
    "Loss": {"": "loss"},
}
_COSTS = {
    "Seconds a step": {"": "step_time"},
    "Completion tokens a second": {"": "tokens_per_second"},
    "Memory, in GiB": {"": "memory_gib"},
}
_LOSS = (
    "A loss near zero is normal. Each completion is weighted by how far its reward is from its group's mean, so the "
    "weights cancel in the loss, though not in its gradient. Watch the reward instead."
)
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{name}: fastgrpo</title>
<style>
:root {{ color-scheme: light dark; }}
body {{ font: 15px/1.45 system-ui, sans-serif; max-width: 72em; margin: 1.5em auto; padding: 0 1.2em; }}
h1 {{ font-size: 1.5em; margin: .1em 0 .6em; }}
h2 {{ font-size: 1.15em; margin: 1.3em 0 .6em; border-bottom: 1px solid #8884; }}
.charts {{ display: grid; grid-template-columns: repeat(auto-fill, minmax(19em, 1fr)); gap: 1em 1.5em; }}
.finding {{ border-left: 4px solid #e8710a; background: #e8710a18; padding: .5em .9em; margin: .6em 0; }}
.finding.good {{ border-color: #1e9e6a; background: #1e9e6a18; }}
th, td {{ text-align: left; vertical-align: top; padding: .15em 1.5em .15em 0; overflow-wrap: anywhere; }}
.time {{ display: flex; height: 1.1em; margin: .3em 0 1em; border-radius: 4px; overflow: hidden; }}
{style}</style>
<body class="fastgrpo">
<small>{caption}</small>
<h1>{headline}</h1>
{body}
</body>
</html>
"""


def page(
    name: str, steps: int, history: History, examples: Sequence[Example], ending: str = ""
) -> str:
    """`ending` says why the run stopped early, or which checkpoint was kept."""

    def charts(wanted: dict[str, dict[str, str]]) -> str:
        drawn = (
            markup.chart(title, {label: points(history, metric) for label, metric in lines.items()})
            for title, lines in wanted.items()
        )
        return f'<div class="charts">{"".join(drawn)}</div>'

    names = dict.fromkeys(key for entry in history for key in entry)
    rewards = {
        "Total": {"training": "reward"} | {_held_out(key): key for key in names if _held_out(key)}
    }
    rewards |= {
        key.removeprefix("rewards/").removesuffix("/mean"): {"": key}
        for key in names
        if key.startswith("rewards/") and not key.endswith("/std")
    }
    best = [reward for example in examples if (reward := example["best"]["reward"]) is not None]
    found = [
        f'<p class="finding{" good" * is_good}"><b>{escaped(title)}.</b> {escaped(advice)}</p>'
        for title, advice, is_good in findings(history, max(best, default=None))
    ]
    body = [f"<p>{escaped(ending)}</p>"] * bool(ending) + (
        found or ["<p>None of the usual problems was found.</p>"]
    )
    body += [
        "<h2>Rewards</h2>",
        charts(rewards),
        "<h2>Training</h2>",
        charts(_CHARTS),
        f"<p>{escaped(_LOSS)}</p>",
    ]
    body += ["<h2>Time and memory</h2>", _time_shares(history), charts(_COSTS)]
    if errors := sum((Counter(example.get("errors", {})) for example in examples), Counter[str]()):
        body += ["<h2>The commonest errors of tools and environments, in the logged steps</h2>"]
        body += [
            f'<pre class="error">{n} &times; {escaped(text)}</pre>'
            for text, n in errors.most_common(_EXAMPLES)
        ]
    if examples:
        chosen = sorted(
            {round(i * (len(examples) - 1) / (_EXAMPLES - 1)) for i in range(_EXAMPLES)},
            reverse=True,
        )
        body += [
            "<h2>Sample groups, newest first</h2>",
            *(markup.example(examples[index]) for index in chosen),
        ]
    caption = f"{name} \N{MIDDLE DOT} step {history[-1]['step'] if history else 0} of {steps}"
    return document(name, caption, headline(history), "\n".join(body))


def document(name: str, caption: str, headline: str, body: str) -> str:
    """`body` is HTML, and the others are text."""
    texts = {"name": name, "caption": caption, "headline": headline}
    return _PAGE.format(
        **{key: escaped(text) for key, text in texts.items()}, style=markup.STYLE, body=body
    )


def _held_out(key: str) -> str:
    """The chart label for `eval_reward` or, with several data sets, `eval_NAME_reward`. Empty for other keys."""
    found = re.fullmatch("eval_(?:([^/]+)_)?reward", key)
    return (found[1] or "held out") if found else ""


def _time_shares(history: History) -> str:
    parts = {name: points(history, f"time/{name}") for name in ("sampling", "rewards", "update")}
    means = {name: fmean(value for _, value in found) for name, found in parts.items() if found}
    if not (total := sum(means.values())):
        return ""
    coloured = list(zip(markup.COLOURS, means.items(), strict=False))
    legend = "".join(
        f'<span style="color:{c}">{name} {s:.3g} s, {s / total:.0%}</span>'
        for c, (name, s) in coloured
    )
    bar = "".join(
        f'<div style="flex:{s / total:.4f};background:{c}"></div>' for c, (_, s) in coloured
    )
    return f'<figure><figcaption>Where a step\'s time went{legend}</figcaption><div class="time">{bar}</div></figure>'
