"""Decides when two runs' figures differ, and which settings could account for that."""

import math
from collections.abc import Callable, Iterator
from statistics import fmean, median
from typing import Any, Literal, NamedTuple

from asrun_verify.values.schedules import points
from asrun_verify.values.wording import duration

Size = Literal["none", "small", "large"]
TIME_NOISE = 1.1
LARGE_SLOWDOWN = 3.0
LEAST_SECONDS = 0.005
LARGE_SHARE = 0.5
_SAME_RATE = 1e-6


class FigureChange(NamedTuple):
    kind: str
    size: Size
    """A large one asks for an explanation, and a small one is only listed."""
    a: str
    b: str


Compared = tuple[Size, str, str] | None


def _step_times(a: dict[str, Any], b: dict[str, Any]) -> Compared:
    first, second = a["p50_by_width"], b["p50_by_width"]
    widths = [width for width in first if first[width] > 0 and second.get(width, 0) > 0]
    if not widths:
        return "small", f"p50 {duration(a['p50'])}", f"p50 {duration(b['p50'])} for batches of other sizes"
    ratio = median(second[width] / first[width] for width in widths)
    then, now = (median(times[width] for width in widths) for times in (first, second))
    factor = max(ratio, 1 / ratio)
    size: Size = "none" if factor < TIME_NOISE else "small"
    if factor >= LARGE_SLOWDOWN and abs(now - then) > LEAST_SECONDS:
        size = "large"
    where = "for batches of unknown size" if widths == ["0"] else "for batches of the same size"
    return size, f"p50 {duration(then)}", f"{duration(now)}, {ratio:.3g}× {where}"


def _loss_tokens(a: dict[str, int], b: dict[str, int]) -> Compared:
    first, second = (f"{one['with']:,} of {one['without']:,} loss tokens kept" for one in (a, b))
    shares = [one["with"] / max(one["without"], 1) for one in (a, b)]
    # Shuffling under a step limit moves the counts a little, on the same settings.
    large = a["without"] == b["without"] or not math.isclose(*shares, rel_tol=0.05)
    return "none" if a == b else "large" if large else "small", first, second


def _curve(a: dict[str, Any], b: dict[str, Any]) -> Compared:
    first, second = (dict(points(one, "observed")) for one in (a, b))
    if not (steps := [step for step in first if step in second]):
        return None
    step = max(steps, key=lambda step: (abs(first[step] - second[step]), first[step]))
    if math.isclose(first[step], second[step], rel_tol=_SAME_RATE):
        if first.keys() != second.keys():
            return None
        return "none", f"the same learning rate at {len(steps):,} steps (peak {max(first.values()):.4g})", ""
    return "large", f"learning rate {first[step]:.4g} at step {step:,.0f}", f"{second[step]:.4g}"


def _movement(a: dict[str, Any], b: dict[str, Any]) -> Compared:
    if not (names := [name for name in a if name in b]):
        return None
    name = max(names, key=lambda name: abs(a[name]["share"] - b[name]["share"]))
    if abs(a[name]["share"] - b[name]["share"]) > LARGE_SHARE:
        return "large", f"{a[name]['share']:.1%} of {name} moved", f"{b[name]['share']:.1%}"
    if a == b:  # Shares alone are near 100% in any healthy run.
        return ("none", "the same weight movement", "") if "relative" in a[name] else None
    first, second = (f"{fmean(one[name]['share'] for name in names):.1%}" for one in (a, b))
    return ("small", f"{first} of elements moved", second) if first != second else None


_FIGURES: dict[str, tuple[str, Callable[[Any, Any], Compared]]] = {
    "step_times": ("step times", _step_times),
    "loss_tokens": ("loss tokens", _loss_tokens),
    "curve": ("learning rates", _curve),
    "movement": ("weight movement", _movement),
}


def compare_figures(a: dict[str, Any], b: dict[str, Any]) -> Iterator[FigureChange]:
    for key, (kind, compare) in _FIGURES.items():
        if key in a and key in b and (compared := compare(a[key], b[key])):
            yield FigureChange(kind, *compared)
