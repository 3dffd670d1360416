"""How long the run was, and how much went into each step."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from asrun_schema import probe_evidence as seen
from asrun_verify import sightings as probes
from asrun_verify.checks.artifacts.defaults import amount_of
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.readers.documents import number
from asrun_verify.readers.logs import finite
from asrun_verify.subject import Sources
from asrun_verify.wording import counted, shown


def _passes_a_step(sources: Sources) -> int:
    """The most backward passes in a step that is not rare. The last step of an epoch may have fewer."""
    counts = Counter(count for count in sources.steps()[0].figures.get("passes", ()) if count > 0)
    if not counts:
        raise Unobserved("no backward pass was seen in the steps")
    return int(max(count for count, steps in counts.items() if steps >= 0.2 * max(counts.values())))


def _may_stop_short(sources: Sources, other_limit: str) -> bool:
    ending = probes.ending(sources)
    framework, limited = probes.plan(sources).framework, (finite(sources.setting(other_limit)) or 0) > 0
    if framework != "plain":
        return ending.stopped_early or (limited and framework == "lightning")
    resumed = bool(sources.subject.launch and sources.subject.launch.first_step)
    patient = any("patience" in name or "early_stop" in name for name in sources.subject.by_name)
    return resumed or patient or ending.evaluated or ending.optimizers > 1 or limited


class StepCount(Check[int], frozen=True):
    """The run took the requested number of optimizer steps. One that a callback or a limit ended is
    unobserved."""

    id = "step_count"
    rules_out = "A run that ran out of data, or counted something else as steps."
    cannot_see = "In a plain loop that evaluates, an early end that was not meant."
    next_step = "Check what ends the loop, and whether the data lasts that long."

    def gather(self, sources: Sources) -> int:
        request = amount_of(sources.request)
        if request <= 0:
            raise NotApplicable("the epochs give the length")
        ending, last = probes.ending(sources), sources.steps()[0].numbers[-1]
        if last < request and _may_stop_short(sources, "num_train_epochs"):
            raise Unobserved(f"the run was ended after {counted(last, 'step')}, as by early stopping")
        if last != request and probes.plan(sources).framework != "transformers":
            counted_otherwise = (last * _passes_a_step(sources), last * ending.optimizers, last - 1)
            if request in counted_otherwise or ending.optimizers > 1:
                raise Unobserved(
                    f"the first optimizer took {counted(last, 'step')}; the loop counts them otherwise"
                )
        return last

    def judge(self, request: Any, evidence: int) -> Outcome:
        return Outcome(float(request) == evidence, counted(evidence, "optimizer step"))


class EpochCount(Check[tuple[float, float]], frozen=True):
    """The run made the requested number of passes over its data, to within one step."""

    id = "epoch_count"
    rules_out = "A loop that makes more or fewer passes, or a loader that is empty after the first."
    cannot_see = "In a plain loop that evaluates, an early end that was not meant."
    next_step = "Check the loop's range, and whether another limit ends it."

    def gather(self, sources: Sources) -> tuple[float, float]:
        request, trainer = amount_of(sources.request), probes.plan(sources).framework == "transformers"
        if request <= 0 or (trainer and (finite(sources.setting("max_steps")) or 0) > 0):
            raise NotApplicable("max_steps gives the length")
        ending, steps = probes.ending(sources), sources.steps()[0]
        if not ending.epochs:
            raise Unobserved("the loop draws from no DataLoader, so its passes cannot be counted")
        slack = min(0.99, 1.01 * ending.epochs / steps.numbers[-1] * math.ceil(request)) if trainer else 0.0
        if ending.epochs < request - slack and _may_stop_short(sources, "max_steps"):
            raise Unobserved(f"the run was ended after {shown(ending.epochs)} epochs, as by early stopping")
        if ending.epochs > request and ending.optimizers > 1:
            raise Unobserved("the run has several optimizers, and perhaps several phases")
        return ending.epochs, slack

    def judge(self, request: Any, evidence: tuple[float, float]) -> Outcome:
        return Outcome(
            abs(float(request) - evidence[0]) <= evidence[1], f"{evidence[0]:.4g} passes over the data"
        )


class Rows(NamedTuple):
    drawn: int
    readings: list[float]
    """The requests that would rightly give that many."""


class BatchSize(Check[Rows], frozen=True):
    """The loader drew batches of the requested size. With `total`, that is over all ranks and micro-batches.

    Outside Trainer, a key that does not say "per device" may also mean the total.
    """

    id = "batch_size"
    rules_out = "A loader that was built with another size."
    cannot_see = "Batches of varying size, and data too small to fill one."
    next_step = "Check the batch size that reaches the DataLoader."

    total: bool = False

    def gather(self, sources: Sources) -> Rows:
        request, loader, plan = (
            amount_of(sources.request),
            probes.latest(sources, seen.Loader),
            probes.plan(sources),
        )
        sizes = loader.sizes or loader.fed_sizes
        if not sizes:
            raise Unobserved("the batches hold no tensors to count")
        drawn, ranks = max(sizes), sources.subject.record.world_size
        whole: list[float] = (
            [drawn * ranks * _passes_a_step(sources)]
            if self.total or "device" not in sources.field.name
            else []
        )
        readings = (
            whole if self.total else [drawn / plan.batch_scale, *whole, *(drawn * ranks for _ in whole)]
        )
        if request not in readings:
            if (
                drawn == loader.rows
                or len(sizes) > 2
                or not loader.sizes
                or not loader.alone
                or not loader.fed_sizes
            ):
                raise Unobserved(
                    f"the batches held up to {drawn:,} rows, in a way that need not follow from it"
                )
            if sources.field.origin == "default" or (
                drawn < request and sources.setting("auto_find_batch_size")
            ):
                raise Unobserved(f"the script or the framework chose batches of {drawn:,}")
        return Rows(drawn, readings)

    def judge(self, request: Any, evidence: Rows) -> Outcome:
        whole = f", {evidence.readings[0]:g} a step" if self.total else ""
        return Outcome(
            float(request) in evidence.readings, f"batches of {counted(evidence.drawn, 'row')}{whole}"
        )

    def failures(self, request: Any, evidence: Rows) -> Iterable[Failure]:
        yield Failure("one row more", float(request) + 1, evidence)


class LastBatch(Check[bool], frozen=True):
    """A pass over data that does not divide into batches ends in a short one, unless that is to be
    dropped."""

    id = "last_batch"
    rules_out = "Rows that are dropped in each epoch unasked, or kept when they should not be."
    cannot_see = "Several ranks, whose last batches are filled up, and runs that finish no pass."
    next_step = "Check `drop_last` on the DataLoader."

    def gather(self, sources: Sources) -> bool:
        loader = probes.latest(sources, seen.Loader)
        if not isinstance(sources.request, bool) or sources.field.origin == "default":
            raise NotApplicable("nothing is asked")
        uneven = (
            loader.rows
            and loader.sizes
            and loader.rows % max(loader.sizes)
            and loader.rows > max(loader.sizes)
        )
        if not uneven or loader.passes < 2 or sources.subject.record.world_size > 1:
            raise Unobserved("no pass had a short batch to keep or drop")
        return len(loader.sizes) == 1

    def judge(self, request: Any, evidence: bool) -> Outcome:
        return Outcome(request == evidence, "the short batch dropped" if evidence else "the short batch kept")


class Accumulation(Check[int], frozen=True):
    """Each optimizer step followed the requested number of backward passes, but for the end of an epoch."""

    id = "accumulation"
    rules_out = "An optimizer that steps after every micro-batch, or after another number of them."
    cannot_see = "Epochs shorter than one step, and loops that run backward more than once a batch."
    next_step = "Check the condition under which the loop calls the optimizer."

    def gather(self, sources: Sources) -> int:
        request, passes = amount_of(sources.request), _passes_a_step(sources)
        if passes != request:
            loaders, ending = probes.maybe(sources, seen.Loader), probes.ending(sources)
            fed = sum(loaders[-1].fed_sizes.values()) if loaders else 0
            steps = sources.steps()[0]
            short = passes < request and loaders and len(steps) <= loaders[-1].passes
            if short or ending.optimizers > 1 or (fed and fed < 0.75 * sum(steps.figures["passes"])):
                raise Unobserved(
                    f"steps had {counted(passes, 'backward pass')}, which need not be one a micro-batch"
                )
        return passes

    def judge(self, request: Any, evidence: int) -> Outcome:
        return Outcome(float(request) == evidence, f"{counted(evidence, 'backward pass')} a step")


class Weight(NamedTuple):
    totals: list[float]
    passes: int
    clearing: str | None
    """What is wrong with when the gradients are cleared."""


class LossWeight(Check[Weight], frozen=True):
    """Over a step's micro-batches the weights of the loss's items add up to 1, and old gradients are cleared.

    The weights are read from the gradient that enters the criterion, in the first steps.
    """

    id = "loss_weight"
    guard = True
    rules_out = (
        "An accumulated loss that is not divided, or is divided twice, and a `zero_grad` out of place."
    )
    cannot_see = "A loss that is not one cross-entropy, MSE or BCE, rescaled, or is compiled or loss-scaled."
    next_step = "Divide the loss once: by the accumulation, or by the step's tokens, and clear once a step."

    def gather(self, sources: Sources) -> Weight:
        steps = next(iter(probes.by_rank(sources, seen.LossScale).values()))
        accumulates = (
            number(sources.request) or 1
        ) > 1  # Else several passes are several losses, each whole.
        passes = max(len(step.totals) for step in steps) if accumulates else 0
        totals = [sum(step.totals) for step in steps if len(step.totals) == passes]
        held = [step.had_gradients for step in steps if step.had_gradients]
        if not held or len(probes.maybe(sources, seen.Optimizer)) > sources.subject.record.world_size:
            return Weight(totals, passes, None)
        if all(step[0] for step in held):
            return Weight(totals, passes, "each step began with the gradients of the last one still in place")
        moved = any(gradient.norm for gradient in probes.maybe(sources, seen.Gradient))
        dropped = accumulates and moved and any(len(step) > 1 for step in held) and not any(map(any, held))
        return Weight(totals, passes, "each micro-batch began with no gradients" if dropped else None)

    def judge(self, request: Any, evidence: Weight) -> Outcome:
        totals, passes, clearing = evidence
        if clearing:
            return Outcome(False, clearing)
        for factor, fault in ((passes, "is not divided"), (1 / max(1, passes), "is divided twice")):
            if passes > 1 and all(math.isclose(total, factor, rel_tol=0.2) for total in totals):
                return Outcome(
                    False, f"a loss of weight {totals[0]:.3g} over {passes} micro-batches: it {fault}"
                )
        return Outcome(True, f"a loss of weight {totals[0]:.3g} a step" if passes else "gradients cleared")


class TokenWeight(Check[list[list[float]]], frozen=True):
    """In each sampled step, a token weighs the same on every rank if tokens are averaged across devices."""

    id = "token_weight"
    rules_out = "Ranks with few tokens weighing as much as ranks with many."
    cannot_see = "One rank, ranks with equally many tokens, and a loss that is not a plain cross-entropy."
    next_step = "Use `num_items_in_batch` in a loss of your own."

    def gather(self, sources: Sources) -> list[list[float]]:
        if sources.subject.record.world_size == 1 or sources.field.origin == "default":
            raise NotApplicable("there is one rank, or nothing is asked")
        ranks = [
            [s.per_item[0] for s in steps if s.per_item]
            for steps in probes.by_rank(sources, seen.LossScale).values()
        ]
        by_step = [list(step) for step in zip(*ranks, strict=False)]
        if not by_step or (not sources.request and not self.judge(False, by_step).agrees):
            raise Unobserved("the ranks' weights could not be told apart")
        return by_step

    def judge(self, request: Any, evidence: list[list[float]]) -> Outcome:
        even = all(math.isclose(min(step), max(step), rel_tol=1e-3) for step in evidence)
        return Outcome(
            even == bool(request),
            "the same weight a token on every rank" if even else "weights that differ by rank",
        )
