"""Measures whether a preference loss, or a reward, gave anything to learn from."""

import math
import re
from typing import NamedTuple

from asrun_schema.probe_evidence.compute import Losses, Rewards
from asrun_verify.context import probes
from asrun_verify.context.directory import first_step, log_of
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.readers.logs import Log

FEWEST_STEPS = 5
"""A shorter run may not move: a policy starts as its reference, and a warmup at a learning rate of 0."""
_NEARLY = 1e-3


class ReferenceDistance(NamedTuple):
    """The farthest that a run came from what a policy equal to its reference gives: a loss of ln 2, and a
    reward margin of 0. A distance that is not known is None.
    """

    steps: int
    live_loss: float | None
    logged_loss: float | None
    logged_margin: float | None
    entries: int
    """The number of log entries that have a loss."""

    def of_losses(self) -> list[float]:
        """Return the distances of the loss that are known, the live one first."""
        return [each for each in (self.live_loss, self.logged_loss) if each is not None]


def _optional_log(sources: Sources) -> Log | None:
    """Return the launch's log, if it has one, without citing it."""
    try:
        return log_of(sources.aside())
    except (NotApplicable, Unobserved):
        return None


def _logged(sources: Sources, name: str) -> dict[int, float]:
    column = log.column(name) if (log := _optional_log(sources)) else {}
    return {step: value for step, value in column.items() if step > first_step(sources)}


def _farthest(column: dict[int, float], centre: float) -> float | None:
    return max((abs(v - centre) if math.isfinite(v) else math.inf for v in column.values()), default=None)


def distance_from_reference(sources: Sources) -> ReferenceDistance:
    losses, margins = _logged(sources, "loss"), _logged(sources, "rewards/margins")
    live = [one.from_ln2 for one in probes.maybe(sources, Losses) if one.from_ln2 is not None]
    taken = [len(process.steps) for process in sources.context.record.processes]
    return ReferenceDistance(
        max([max(losses, default=0) - first_step(sources), *taken]),
        max(live, default=None),
        _farthest(losses, math.log(2)),
        _farthest(margins, 0.0),
        len(losses),
    )


class RewardVariation(NamedTuple):
    function: str
    varied: bool
    """Whether the function ever told two completions of a prompt apart."""


def _reward_variations(sources: Sources) -> list[RewardVariation]:
    if live := probes.maybe(sources, Rewards):
        functions = zip(live[-1].functions, live[-1].varied, strict=False)
        return [RewardVariation(name, groups > 0) for name, groups in functions]
    rows = log.rows[:5] if (log := _optional_log(sources)) else []
    names = dict.fromkeys(m[1] for row in rows for key in row if (m := re.fullmatch("rewards/(.+)/std", key)))
    return [
        RewardVariation(name, any(std > 0 for std in _logged(sources, f"rewards/{name}/std").values()))
        for name in names
    ]


def flat_rewards(sources: Sources) -> list[str]:
    """List the reward functions that never told two completions of a prompt apart."""
    return [reward.function for reward in _reward_variations(sources) if not reward.varied]


def why_no_signal(sources: Sources) -> str | None:
    """Say why a finite loss may have taught nothing, if there is a reason."""
    distances = distance_from_reference(sources).of_losses()
    if distances and distances[0] < _NEARLY:
        return "the loss never left ln 2, which is that of a coin toss"
    rewards = _reward_variations(sources)
    if rewards and not any(reward.varied for reward in rewards):
        return "no reward differed between the completions of a prompt"
    return None
