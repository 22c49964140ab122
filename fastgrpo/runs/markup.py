"""Charts and completions as HTML, with no script and nothing to fetch. All text goes through `escaped`."""

import html
import math
import re
from collections.abc import Mapping
from statistics import fmean

from fastgrpo.runs.records import Answer, Example, Points
from fastgrpo.util.text import printable

COLOURS = ("#2b7de9", "#e8710a", "#1e9e6a", "#a05bd6")
STYLE = """
.fastgrpo figure { margin: 0; }
.fastgrpo figcaption { font-weight: 600; overflow-wrap: anywhere; }
.fastgrpo figcaption span { font-weight: 400; font-size: .85em; margin-left: .7em; white-space: nowrap; }
.fastgrpo svg { width: 100%; display: block; font: 11px system-ui, sans-serif; }
.fastgrpo svg text { fill: currentColor; opacity: .7; }
.fastgrpo pre { white-space: pre-wrap; overflow-wrap: anywhere; max-height: 16em; overflow-y: auto; margin: .2em 0 .7em;
  padding: .5em .7em; border-radius: 6px; background: #8882; font-size: .9em; }
.fastgrpo pre.error { border-left: 4px solid #e8710a; }
.fastgrpo .pair { display: grid; grid-template-columns: repeat(auto-fit, minmax(16em, 1fr)); gap: 0 1em; }
.fastgrpo img { margin: 0 .5em .5em 0; border: 1px solid #8884; border-radius: 6px; }
.fastgrpo small { opacity: .75; overflow-wrap: anywhere; }
"""

_HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 170, 52, 14, 10, 22
_MAX_POINTS = 400
_INLINE_PICTURE = re.compile("data:image/jpeg;base64,[A-Za-z0-9+/=]*")


def escaped(text: object) -> str:
    return html.escape(printable(str(text).replace("\t", "    ")))


def chart(title: str, series: Mapping[str, Points], width: int = 360, unit: str = "step") -> str:
    """An SVG line chart by `unit`, or '' if there are no points. A long series is drawn with its moving average."""
    colours = dict(
        zip(series, COLOURS, strict=False)
    )  # A name has its colour even where another has no points.
    series = {name: _downsampled(series[name]) for name in colours if series[name]}
    if not series:
        return ""
    steps, values = zip(*(point for points in series.values() for point in points), strict=True)
    levels = _ticks(min(values), max(values))
    first, last = min(steps), max(max(steps), min(steps) + 1)

    def x(step: float) -> str:
        return f"{_LEFT + (step - first) / (last - first) * (width - _LEFT - _RIGHT):.1f}"

    def y(value: float) -> str:
        return f"{_TOP + (levels[-1] - value) / (levels[-1] - levels[0]) * (_HEIGHT - _TOP - _BOTTOM):.1f}"

    def line(points: Points, style: str) -> str:
        return f'<polyline points="{" ".join(f"{x(a)},{y(b)}" for a, b in points)}" fill="none" {style}/>'

    parts = [
        f'<path d="M{_LEFT} {y(level)}H{width - _RIGHT}" stroke="#8883"/>'
        f'<text x="{_LEFT - 5}" y="{y(level)}" dy="4" text-anchor="end">{level:.4g}</text>'
        for level in levels
    ]
    parts += [
        f'<text x="{x(step)}" y="{_HEIGHT - 5}" text-anchor="middle">{step:.0f}</text>'
        for step in _ticks(first, last)
        if first <= step <= last and step == int(step)
    ]
    legend = ""
    for name, points in series.items():
        colour = colours[name]
        if len(points) < 8:
            parts += [f'<circle cx="{x(a)}" cy="{y(b)}" r="3" fill="{colour}"/>' for a, b in points]
        parts.append(line(points, f'stroke="{colour}" opacity=".3"'))
        if len(points) >= 8:
            parts.append(line(_smoothed(points), f'stroke="{colour}" stroke-width="2"'))
        legend += f'<span style="color:{colour}">{escaped(name)}</span>' * (len(colours) > 1)
    return (
        f'<figure><figcaption>{escaped(title)}{legend}</figcaption><svg viewBox="0 0 {width} {_HEIGHT}" role="img" '
        f'aria-label="{escaped(title)}, by {unit}">{"".join(parts)}</svg></figure>'
    )


def example(group: Example) -> str:
    def answer(label: str, one: Answer) -> str:
        parts = ", ".join(f"{name} {_number(value)}" for name, value in one["rewards"].items())
        detail = f" <small>{escaped(parts)}</small>" * (len(one["rewards"]) > 1)
        return f"<div><b>{label}: {_number(one['reward'])}</b>{detail}{_body(one)}</div>"

    inline = [uri for uri in group.get("images", ()) if _INLINE_PICTURE.fullmatch(uri)]
    pictures = "".join(f'<img src="{uri}" alt="An image in the prompt">' for uri in inline)
    return (
        f"<div><b>Prompt at step {escaped(group['step'])}</b><pre>{escaped(group['prompt'])}</pre>{pictures}"
        f'<div class="pair">{answer("Best", group["best"])}{answer("Worst", group["worst"])}</div></div>'
    )


def _body(answer: Answer) -> str:
    """Each message has a box of its own, so that no text can pass for another role's."""
    boxes = [
        f"<div><small>{escaped(x['role'])}</small><pre>{escaped(x['text'])}</pre></div>"
        for x in answer.get("messages", ())
    ]
    boxes = boxes or [f"<pre>{escaped(answer['text'])}</pre>"]
    boxes += [f'<pre class="error">{escaped(text)}</pre>' for text in answer.get("errors", ())]
    boxes += [
        f"<div><small>{escaped(name)}: {escaped(x)}</small></div>"
        for name, x in answer.get("notes", {}).items()
    ]
    return "".join(boxes)


def _number(value: float | None) -> str:
    return "none" if value is None else f"{value:.3g}"


def _ticks(low: float, high: float) -> list[float]:
    """A few round numbers, from at most `low` to at least `high`."""
    if (size := max(abs(low), abs(high))) * 1e-3 >= high - low:
        low, high = low - (size or 1) / 2 * bool(size), high + (size or 1) / 2
    power = 10 ** math.floor(math.log10((high - low) / 4))
    gap = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor * 5 >= high - low)
    return [gap * count for count in range(math.floor(low / gap), math.ceil(high / gap) + 1)]


def _downsampled(points: Points) -> Points:
    size = math.ceil(len(points) / _MAX_POINTS)
    parts = (points[start : start + size] for start in range(0, len(points), size))
    return [(part[-1][0], fmean(value for _, value in part)) for part in parts]


def _smoothed(points: Points) -> Points:
    radius = max(len(points) // 20, 1)
    values = [value for _, value in points]
    return [
        (step, fmean(values[max(i - radius, 0) : i + radius + 1]))
        for i, (step, _) in enumerate(points)
    ]
