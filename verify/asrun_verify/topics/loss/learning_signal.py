"""Whether a preference loss, or a reward, gave anything to learn from."""

import math
import re
from typing import NamedTuple

from asrun_schema.probe_evidence.compute import Losses, Rewards
from asrun_verify.context import probes
from asrun_verify.context.directory import first_step, log_of
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved

FEWEST_STEPS = 5
"""A policy starts as its reference, and a warmup starts at a learning rate of 0."""
_NEARLY = 1e-3


class Distance(NamedTuple):
    """The farthest that the run came from a policy that equals its reference. None where it is not known."""

    steps: int
    live_loss: float | None
    logged_loss: float | None
    logged_margin: float | None
    entries: int
    """Of the log, with a loss."""


def _logged(sources: Sources, name: str) -> dict[int, float]:
    try:
        column = log_of(Sources(sources.subject, sources.field)).column(name)
    except (NotApplicable, Unobserved):
        return {}
    return {step: value for step, value in column.items() if step > first_step(sources)}


def _farthest(column: dict[int, float], centre: float) -> float | None:
    return max((abs(v - centre) if math.isfinite(v) else math.inf for v in column.values()), default=None)


def distance_from_reference(sources: Sources) -> Distance:
    losses, margins = _logged(sources, "loss"), _logged(sources, "rewards/margins")
    live = [one.from_ln2 for one in probes.maybe(sources, Losses) if one.from_ln2 is not None]
    taken = [len(process.steps) for process in sources.subject.record.processes]
    return Distance(
        max([max(losses, default=0) - first_step(sources), *taken]),
        max(live, default=None),
        _farthest(losses, math.log(2)),
        _farthest(margins, 0.0),
        len(losses),
    )


def flat_rewards(sources: Sources) -> tuple[list[str], int]:
    """The reward functions that never told two completions of a prompt apart, and the number of all."""
    if live := probes.maybe(sources, Rewards):
        last = live[-1]
        flat = [name for name, varied in zip(last.functions, last.varied, strict=False) if not varied]
        return flat, len(last.functions)
    try:
        rows = log_of(Sources(sources.subject, sources.field)).rows[:5]
    except (NotApplicable, Unobserved):
        rows = []
    names = dict.fromkeys(m[1] for row in rows for key in row if (m := re.fullmatch("rewards/(.+)/std", key)))
    return [n for n in names if not any(v > 0 for v in _logged(sources, f"rewards/{n}/std").values())], len(
        names
    )


def why_no_signal(sources: Sources) -> str | None:
    """Why a finite loss may have taught nothing."""
    distance = distance_from_reference(sources)
    known = [each for each in (distance.live_loss, distance.logged_loss) if each is not None]
    if known and known[0] < _NEARLY:
        return "the loss never left ln 2, which is that of a coin toss"
    flat, functions = flat_rewards(sources)
    return "no reward differed between the completions of a prompt" if 0 < functions == len(flat) else None
