"""Watches TRL's online trainers, such as GRPO's, generate completions and score them."""

import itertools
import math
import weakref
from contextlib import nullcontext
from typing import Any

from asrun.frameworks.transformers.methods import MethodProbe
from asrun.instrument.evidence import emit, log, record_effective
from asrun.instrument.patch import Watch
from asrun.instrument.session import SESSION
from asrun.probes.tokens.templates import TemplateRenderer
from asrun_schema.probe_evidence.base import EvidenceKind, effective
from asrun_schema.probe_evidence.compute import Advantages, Rewards
from asrun_schema.probe_evidence.tokens import CompletionMask, Template

GENERATION_EVIDENCE: tuple[EvidenceKind, ...] = (
    CompletionMask,
    Template,
    *effective("num_generations", "max_completion_length", "num_iterations"),
)
_GROUPS_A_FUNCTION = 16


def template_probes(trainer: Any) -> dict[str, MethodProbe]:
    """Name the methods in which online DPO renders its prompts and its reward models' texts, in a step."""
    watches = {
        "_generate": _encoding,
        "_generate_vllm": _encoding,
        "_calculate_rewards_from_functions": _scoring,
    }
    return {name: MethodProbe(watch, [Template]) for name, watch in watches.items() if hasattr(trainer, name)}


def _encoding(*_: Any, **__: Any) -> Watch:
    with SESSION.watcher(TemplateRenderer).encoding():
        yield


def _scoring(*_: Any, **__: Any) -> Watch:
    with SESSION.watcher(TemplateRenderer).scoring():
        yield


class Generations:
    """Records what an online trainer generates, and how often it trains on the same completions.

    The trainer is fed each prompt once for every completion that it is to sample.
    """

    def __init__(self, trainer: Any) -> None:
        SESSION.watcher(TemplateRenderer).report_swapped(trainer)
        self._first: weakref.ref[Any] | None = None
        self._uses = self._positions = 0
        self._supervised: Any = 0
        """This count is a tensor on the training's device, which is read when the training ends."""

    def feed(self, prompts: Any) -> Watch:
        """Watch the trainer turn a batch of prompts into completions."""
        training = SESSION.active()
        # It generates and scores in some steps only, and renders the prompts as it does so.
        with training.untimed() if training else nullcontext(), SESSION.watcher(TemplateRenderer).encoding():
            prepared = yield
        where = "the generated batches"
        if isinstance(prompts, list) and log().stamp.world_size == 1 and log().step:
            record_effective(
                "num_generations", min(len(list(run)) for _, run in itertools.groupby(prompts)), where
            )
        if "completion_ids" in prepared:
            completions = prepared["completion_ids"]
            record_effective("max_completion_length", completions.shape[1], where)
            if log().step:
                self._count(completions)
                mask = prepared["completion_mask"] * prepared.get("tool_mask", 1)
                self._positions += mask.numel()
                self._supervised += mask.count_nonzero()

    def report(self) -> None:
        if self._positions:
            emit(CompletionMask(self._positions, int(self._supervised)), "the generated batches")

    def _count(self, completions: Any) -> None:
        """Count the uses of the first completions, which are trained on until the trainer lets go of them."""
        self._first = self._first or weakref.ref(completions)
        self._uses += self._first() is completions
        if self._first() is None:
            record_effective("num_iterations", self._uses, "the generated batches")


class RewardSpread:
    """Counts the prompts for which each reward differs between completions: only those give a gradient."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        names = [str(name) for name in trainer.reward_func_names]
        self._seen = Rewards(names, 0, [0] * len(names))
        self._latest: Any = None
        self._reported = [0] * len(names)
        """By function, the recorded groups in which its weight shows."""

    def feed(self, *_: Any, **__: Any) -> Watch:
        """Count the groups of one call of the reward functions.

        Its result has a column for each function, a row for each completion of every rank, and NaN where a
        function does not apply.
        """
        with SESSION.watcher(TemplateRenderer).scoring():
            rewards = yield
        if not log().step or not self._trainer.model.training:
            return
        groups = rewards.detach().reshape(-1, self._trainer.num_generations, len(self._seen.functions))
        self._latest = groups
        absent = groups.isnan()
        differ = groups.masked_fill(absent, -math.inf).amax(1) > groups.masked_fill(absent, math.inf).amin(1)
        self._seen.groups += len(groups)
        self._seen.varied = [a + b for a, b in zip(self._seen.varied, differ.sum(0).tolist(), strict=True)]

    def weigh(self, *_: Any, **__: Any) -> Watch:
        """Record the advantages of some groups beside their rewards, until every function's weight shows.

        The weights are the same for all groups, but a function may give equal rewards for a long time. Only
        rank 0 records them: a process keeps the advantages of its own completions, and rank 0's come first.
        """
        scored = yield
        groups, self._latest = self._latest, None
        is_done = min(self._reported, default=0) >= _GROUPS_A_FUNCTION
        if groups is None or log().stamp.rank or is_done or not isinstance(scored, dict):
            return
        own = scored["advantages"].detach().float().cpu().split(groups.shape[1])
        for rewards, advantages in zip(groups.float().nan_to_num().cpu(), own, strict=False):
            varying = (rewards.amax(0) > rewards.amin(0)).nonzero()[:, 0].tolist()
            is_mixed = len(varying) >= min(2, rewards.shape[1]) and advantages.shape == rewards.shape[:1]
            if is_mixed and any(self._reported[index] < _GROUPS_A_FUNCTION for index in varying):
                for index in varying:
                    self._reported[index] += 1
                emit(Advantages(rewards.tolist(), advantages.tolist()), "the scored completions")

    def report(self) -> None:
        if self._seen.groups:
            emit(self._seen, "the scored completions")
