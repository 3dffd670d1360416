"""Draws a report's figures as shapes in a 520 by 200 frame. The template only turns them into SVG."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from statistics import fmean, median
from typing import Any, NamedTuple

from asrun_schema.values import unpack
from asrun_verify.values.schedules import points
from asrun_verify.values.wording import duration
from asrun_verify.verdicts import Results

LEFT, RIGHT, TOP, BOTTOM = 62.0, 508.0, 14.0, 172.0
_MOST_POINTS = 600
_MOST_LABELS = 11
_LAYER = re.compile(r"(?:(encoder|decoder|vision\w*)\..*?)?\b(?:layers?|h|blocks?)\.(\d+)\.")


class Box(NamedTuple):
    style: str
    x: float
    y: float
    width: float
    height: float
    title: str


class Label(NamedTuple):
    x: float
    y: float
    anchor: str
    text: str


@dataclass
class Chart:
    title: str
    caption: str
    boxes: list[Box] = field(default_factory=list)
    lines: dict[str, list[tuple[float, float]]] = field(default_factory=dict)
    """By the series' name, which is also its style."""
    dots: list[tuple[float, float]] = field(default_factory=list)
    labels: list[Label] = field(default_factory=list)
    rules: list[float] = field(default_factory=list)

    def scale(self, top: float, spelt: Callable[[float], str]) -> Callable[[float], float]:
        """Draw the vertical axis, and return where a value lies on it."""
        top = top or 1

        def height(value: float) -> float:
            return round(BOTTOM - (BOTTOM - TOP) * max(value, 0) / top, 1)

        for value in (0, top / 2, top):
            self.rules.append(height(value))
            self.labels.append(Label(LEFT - 6, height(value) + 4, "end", spelt(value)))
        return height

    def below(self, share: float, text: str) -> None:
        self.labels.append(Label(_across(share), BOTTOM + 17, "end" if share == 1 else "middle", text))

    def bar(self, index: int, count: int, y: float, title: str) -> None:
        width = (RIGHT - LEFT) / count
        x = _across(index / count) + width * 0.08
        self.boxes.append(
            Box("observed", round(x, 1), y, round(width * 0.84, 1), round(BOTTOM - y, 1), title)
        )


def _across(share: float) -> float:
    return round(LEFT + (RIGHT - LEFT) * share, 1)


def _step_times(times: dict[str, Any]) -> Chart:
    spread = ", ".join(f"{name} {duration(times[name])}" for name in ("min", "p50", "p99", "max"))
    chart = Chart("Step times", f"{times['n']:,} steps: {spread}")
    edges, counts = times["histogram"]["edges"], times["histogram"]["counts"]
    height = chart.scale(max(counts) + max(counts) % 2, "{:,.0f}".format)
    for index, count in enumerate(counts):
        title = f"{count:,} from {duration(edges[index])} to {duration(edges[index + 1])}"
        chart.bar(index, len(counts), height(count), title)
    for index in range(0, len(edges), 3):
        chart.below(index / len(counts), duration(edges[index]))
    return chart


def _curve(curve: dict[str, Any]) -> Chart:
    chart = Chart("Learning rate", "By optimizer step")
    series = {name: points(curve, name) for name in ("asked", "observed")}
    every = [point for found in series.values() for point in found]
    height = chart.scale(max(rate for _, rate in every), "{:.3g}".format)
    last = max(step for step, _ in every) or 1
    for name, found in series.items():
        kept = [*found[: -1 : len(found) // _MOST_POINTS + 1], *found[-1:] * 2]  # Two points draw a dot.
        chart.lines[name] = [(_across(step / last), height(rate)) for step, rate in kept]
    for step in sorted({round(last * quarter / 4) for quarter in range(5)}):
        chart.below(step / last, f"{step:,}")
    return chart


def _loss_tokens(tokens: dict[str, int]) -> Chart:
    most = max(tokens["without"], tokens["with"], 1)
    chart = Chart("Loss tokens", f"The mask kept {tokens['with'] / max(tokens['without'], 1):.1%}")
    for y, key, style in ((46.0, "without", "asked"), (118.0, "with", "observed")):
        text = f"{tokens[key]:,} {key} the mask"
        chart.boxes.append(Box(style, 12, y, round((RIGHT - 12) * tokens[key] / most, 1), 34, text))
        chart.labels.append(Label(12, y - 8, "start", text))
    return chart


def _shift(shift: dict[str, Any]) -> Chart:
    """Plot the replayed model's shift from the base against the trained model's, one dot an output."""
    caption = f"Replayed (up) against trained (across); {round(shift['share'], 2) + 0:.0%} survives"
    chart = Chart("Shift from the base model", caption)
    wide = max(abs(x) for x, _ in shift["points"])
    high = max(wide, *(abs(y) for _, y in shift["points"]))
    height = chart.scale(2 * high, lambda value: f"{value - high:.2g}")

    def place(x: float, y: float) -> tuple[float, float]:
        return _across((x + wide) / (2 * wide)), height(y + high)

    chart.dots = [place(x, y) for x, y in shift["points"]]
    chart.lines = {
        "trained": [place(-wide, -wide), place(wide, wide)],
        "base": [place(-wide, 0), place(wide, 0)],
    }
    for share in (0, 0.5, 1):
        chart.below(share, f"{wide * (2 * share - 1):.2g}")
    return chart


def _movement(tensors: dict[str, dict[str, Any]]) -> Chart:
    layers: dict[tuple[int, str, int], list[dict[str, Any]]] = {}
    for name, moved in sorted(tensors.items(), key=lambda item: _layer_of(item[0])):
        layers.setdefault(_layer_of(name), []).append(moved)
    labels = [name if number < 0 else f"{name[:3]} {number}".strip() for _, name, number in layers]
    shares = [fmean(moved["share"] for moved in moves) for moves in layers.values()]
    sizes = [_typical_size(moves) for moves in layers.values()]
    # Where nearly every element moved, how far says more. Where few did, that matters more.
    by_size = any(sizes) and max(shares) > 0.5
    what = "Median change, relative to the norm" if by_size else "Share of elements that moved"
    chart = Chart("Weight movement", f"{what}, by layer")
    height = chart.scale(max(sizes), "{:.2g}".format) if by_size else chart.scale(1, "{:.0%}".format)
    for index, (label, share, size) in enumerate(zip(labels, shares, sizes, strict=True)):
        title = f"{label}: {share:.1%} of elements moved" + (f", by {size:.3g} of the norm" if size else "")
        chart.bar(index, len(layers), height(size if by_size else share), title)
        if index % -(-len(layers) // _MOST_LABELS) == 0:
            chart.below((index + 0.5) / len(layers), label[:6])
    return chart


def _typical_size(moves: list[dict[str, Any]]) -> float:
    """Return the median of the tensors' relative changes.

    A tensor that began at zero has no finite relative change.
    """
    sizes = [moved.get("relative") or 0 for moved in moves]
    return float(median([size for size in sizes if 0 < size < math.inf] or [0]))


def _layer_of(tensor: str) -> tuple[int, str, int]:
    """Return a key that sorts a tensor by its layer.

    Embeddings sort first, then the numbered layers, and then the rest.
    """
    if match := _LAYER.search(tensor):
        return 1, match[1] or "", int(match[2])
    if re.search("embed|wte|wpe", tensor):
        return 0, "embed", -1
    return 2, tensor.split(".")[-2:][0].removeprefix("lm_"), -1


_CHARTS: dict[str, Callable[[Any], Chart]] = {
    "curve": _curve,
    "step_times": _step_times,
    "loss_tokens": _loss_tokens,
    "movement": _movement,
    "shift": _shift,
}


def _steps_in(curve: Any) -> int:
    steps = curve.get("steps") if isinstance(curve, dict) else None
    return len(steps) if isinstance(steps, list) else 0


def charts(report: Results) -> Iterator[Chart]:
    """Draw one chart of each kind for each launch. Of several, one that contradicts is drawn, or else the
    one with the most steps.
    """
    fields = [*report.fields, *(field for replay in report.replays for field in replay.fields)]
    pairs = [pair for field in fields for pair in field.pairs]
    pairs.sort(key=lambda pair: (pair.verdict == "contradicted", _steps_in(pair.figures.get("curve"))))
    for key, draw in _CHARTS.items():
        last = report.launches[-1].id if report.launches else None
        figures = {pair.launch or last: pair.figures[key] for pair in pairs if pair.figures.get(key)}
        for launch, figure in figures.items():
            try:
                chart = draw(unpack(figure))
            except (ArithmeticError, LookupError, TypeError, ValueError):
                continue  # Another package's check may give another shape. Its verdict is still shown.
            chart.title += f", launch {launch}" if len(figures) > 1 else ""
            yield chart
