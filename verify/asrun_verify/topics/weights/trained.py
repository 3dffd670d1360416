"""Checks that the trainable parameters moved, that the frozen ones stayed, and that the ranks agree."""

import statistics
from collections.abc import Iterable
from typing import Any

import msgspec

from asrun_schema.probe_evidence.weights import Parameter, Weights
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.checks.fraction import CountsFlaws, Fraction
from asrun_verify.context import probes
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.settings.naming.related import BATCH_NORM_PART
from asrun_verify.settings.naming.tuning import FreezeRequest
from asrun_verify.topics.weights.configured_freezes import configured_freezes, tensors_meant
from asrun_verify.values.wording import counted, listed

HALF_PRECISION = ("bfloat16", "float16")
_ROUNDED_AWAY = 0.08
_MOSTLY_ROUNDED_AWAY = 0.5


def named_tensors(tensors: list[Parameter], what: str) -> str:
    """Count and name tensors for a message, as in "2 tensors moved: a, b"."""
    return f"{counted(len(tensors), 'tensor')} {what}: {listed((t.name for t in tensors), 2)}"


def never_updated(tensor: Parameter) -> Parameter:
    """Return what the probes would have seen of a parameter that no step changed."""
    return msgspec.structs.replace(tensor, moved=0.0, after=tensor.before)


def _with_configured_freezes(sources: Sources, tensors: list[Parameter]) -> list[Parameter]:
    """Count as frozen what a key asked to freeze, and what stayed out of the optimizer or of the gradient."""
    idle = {t.name for t in tensors if "t" in t.role and not t.moved and not {"o", "g"} <= set(t.role)}
    frozen: set[str] = set()
    for key, request in configured_freezes(sources).items() if idle else ():
        if meant := tensors_meant(request, tensors):
            frozen |= idle & {tensor.name for tensor in meant}
        elif _may_mean_any_part(sources, key, request) and (left := _left_out(tensors)):
            frozen |= left
            sources.gap = f"{counted(len(left), 'tensor')} are in no optimizer, which {key} may ask for"
    return [msgspec.structs.replace(t, role="") if t.name in frozen else t for t in tensors]


def _left_out(tensors: list[Parameter]) -> set[str]:
    return {t.name for t in tensors if "t" in t.role and "o" not in t.role and not t.moved}


def _may_mean_any_part(sources: Sources, key: str, request: FreezeRequest) -> bool:
    """Tell whether the user switched on a freeze that may be of weights, unlike one of batch norm."""
    field = sources.context.by_name[key]
    of_statistics = isinstance(request, list) and all(map(BATCH_NORM_PART.fullmatch, request))
    return field.origin != "default" and bool(field.value) and not of_statistics


class TrainedSet(Check[list[Parameter]], frozen=True):
    """Tensor by tensor, what was set to train moved, and what was frozen stayed.

    A few trainable tensors that the loss does not reach, such as an unused pooler, are a warning. In half
    precision, the median matrix must have moved in 8% of its elements, or the updates are rounding away.
    A part that a key asks to freeze may be left out of the optimizer, or run without gradients.
    """

    id = "trained_set"
    rules_out = (
        "Parameters that the optimizer lacks or the loss never reaches, a freeze that did "
        "nothing, NaN weights."
    )
    cannot_see = "Quantised parameters, and whether the movement is any good."
    next_step = "Build the optimizer last, from the parameters that train, and keep those in float32."

    def gather(self, sources: Sources) -> list[Parameter]:
        if len(sources.steps()[0]) < 2:
            raise Unobserved("one step may move nothing: a warmup begins at a learning rate of 0")
        return _with_configured_freezes(sources, probes.latest(sources, Weights).tensors)

    def judge(self, request: Any, evidence: list[Parameter]) -> Outcome:
        trainable = [t for t in evidence if "t" in t.role]
        figures = {"movement": {t.name: {"share": t.moved} for t in trainable}}
        unreached = [t for t in trainable if "g" not in t.role and not t.moved]
        problem = _problem(evidence, trainable, unreached)
        drifted = [t for t in evidence if t.moved and not {"t", "o"} & set(t.role)]
        share = _half_precision_share(trainable)
        warning = (
            (unreached and named_tensors(unreached, "never had a gradient"))
            or (drifted and named_tensors(drifted, "changed outside the optimizer"))
            or (
                share < _MOSTLY_ROUNDED_AWAY
                and f"in half precision, only {share:.0%} of a typical matrix moved"
            )
        )
        moved = (
            f"{sum(t.moved > 0 for t in trainable):,} of {counted(len(trainable), 'trainable tensor')} moved"
        )
        return Outcome(not problem, problem or moved, None if problem else warning or None, figures)

    def failures(self, request: Any, evidence: list[Parameter]) -> Iterable[Failure]:
        yield Failure("weights that never moved", request, list(map(never_updated, evidence)))

    def advice(self, evidence: list[Parameter]) -> str | None:
        """Say how to freeze a part, if some that get gradients are in no optimizer."""
        if not _in_no_optimizer(evidence):
            return None
        return (
            "Build the optimizer last, from all the parameters that are to train. If these are meant to stay "
            "as they are, call `requires_grad_(False)` on them, which also saves computing their gradients."
        )


def _in_no_optimizer(tensors: list[Parameter]) -> list[Parameter]:
    return [t for t in tensors if {"t", "n"} <= set(t.role) and "o" not in t.role and not t.moved]


def _half_precision_share(trainable: list[Parameter]) -> float:
    """Return the share of elements that moved in the median half-precision matrix, or 1 if there is none."""
    matrices = [
        t.moved
        for t in trainable
        if t.dtype in HALF_PRECISION and len(t.shape) > 1 and "n" in t.role and "emb" not in t.name
    ]
    return statistics.median(matrices) if matrices else 1.0


def _problem(every: list[Parameter], trainable: list[Parameter], unreached: list[Parameter]) -> str | None:
    """Describe the first fault that the parameters show, if they show any."""
    still = [t for t in trainable if not t.moved]
    # In half precision a norm's weights, near 1, correctly stay: their updates are below one unit in the last
    # place.
    stuck = [
        t for t in still if {"o", "n"} <= set(t.role) and t.dtype not in HALF_PRECISION and len(t.shape) > 1
    ]
    flaws = {
        "hold NaN or infinity": [t for t in every if not t.finite and t.moved],
        "had gradients, and no optimizer holds them": _in_no_optimizer(trainable),
        "were marked frozen, and moved": [t for t in every if t.moved and {"f", "s"} & set(t.role)],
        "had gradients, and never moved": stuck if 4 * len(stuck) > len(trainable) else [],
        "never had a gradient": unreached if 2 * len(unreached) >= len(trainable) else [],
        "were trainable, and none moved": still if len(still) == len(trainable) else [],
    }
    if flaw := next((named_tensors(found, what) for what, found in flaws.items() if found), None):
        return flaw
    if (share := _half_precision_share(trainable)) < _ROUNDED_AWAY:
        return f"only {share:.1%} of a typical matrix moved: in half precision the updates round away"
    return None if trainable else "no tensor is trainable"


class RanksAgree(CountsFlaws[list[str]], frozen=True):
    """At the end of training, every rank held the same trainable weights."""

    id = "ranks_agree"
    guard = True
    tolerated = 0.0
    rules_out = (
        "Ranks that never exchanged gradients, as when the model is called outside its DDP wrapper, and "
        "ranks that began with different weights."
    )
    cannot_see = "Sharded parameters, and ranks that hold different parts of a model."
    next_step = (
        "Run the forward pass through the DistributedDataParallel wrapper, and leave `no_sync` "
        "before the step. Start every rank from the same weights: DDP copies rank 0's when it wraps the "
        "model, so initialise and load before that, or broadcast them yourself."
    )

    def gather(self, sources: Sources) -> list[str]:
        """Return the digests of the ranks that hold the same tensors as the first, at the same step."""
        last = [found[-1] for found in probes.by_rank(sources, Weights).values()]
        shapes = [[(t.name, t.shape) for t in one.tensors] for one in last]
        alike = [
            one
            for one, own in zip(last, shapes, strict=True)
            if one.step == last[0].step and own == shapes[0]
        ]
        if len(alike) < 2:
            raise NotApplicable("no two ranks hold the same tensors")
        return [one.digest for one in alike]

    def count(self, request: Any, evidence: list[str]) -> Fraction:
        first, *others = evidence
        differing = sum(digest != first for digest in others)
        return Fraction(differing, len(others), "other ranks hold other weights than the first")
