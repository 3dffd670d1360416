"""The optimizer's settings, against what it held at the moment that it stepped."""

import math
import re
from collections.abc import Iterable
from typing import Any

from asrun_schema import probe_evidence as seen
from asrun_verify import sightings as probes
from asrun_verify.checks.artifacts.defaults import amount_of, unless_replaced
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.compare import another, same
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.readers.documents import number
from asrun_verify.subject import Sources
from asrun_verify.wording import counted, listed, shown

_BY_HAND = "Look for an optimizer that is built by hand, or restored from a checkpoint, with other values."
Spans = list[tuple[list[float], float, float]]


def _near(left: float, right: float) -> bool:
    return math.isclose(left, right, rel_tol=1e-5)


def _unless_a_plain_default(check: Check[Any], sources: Sources, evidence: Any) -> Any:
    """Trainer's defaults were asked for, unless the script replaced them, and those are recorded as None."""
    return (
        evidence
        if probes.plan(sources).framework == "transformers"
        else unless_replaced(check, sources, evidence)
    )


class StepRate(Check[Spans], frozen=True):
    """A group of parameters really stepped at the requested rate, or at a schedule built on it.

    Other groups may differ, as in LoRA+ or layer-wise decay. With `may_be_scaled`, another rate is
    unobserved: a base rate is often multiplied by the batch size.
    """

    id = "step_rate"
    rules_out = "An optimizer at another rate than the log or the config says."
    cannot_see = "A rate that is kept on an accelerator, or that the optimizer adapts inside its step."
    next_step = _BY_HAND

    may_be_scaled: bool = False

    def gather(self, sources: Sources) -> Spans:
        request, spans = amount_of(sources.request), probes.latest(sources, seen.Rates).groups
        if not self.judge(request, spans).agrees:
            if self.may_be_scaled:
                raise Unobserved(f"{self.judge(request, spans).observed}, which may be this one scaled")
            if any(
                _near(base, request) and (low < high or high < request)
                for bases, low, high in spans
                for base in bases
            ):
                raise Unobserved(
                    f"a scheduler was built on it, and the rate peaked at {shown(max(s[2] for s in spans))}"
                )
            if all(low < high <= request for _, low, high in spans) and sources.subject.files is None:
                raise Unobserved("the rate may still be warming up")
        result: Spans = _unless_a_plain_default(self, sources, spans)
        return result

    def judge(self, request: Any, evidence: Spans) -> Outcome:
        asked = float(request)
        agrees = any(
            _near(high, asked)
            or (
                low < high
                and (0.98 if not any(_near(base, asked) for base in bases) else 0.6) * asked <= high <= asked
            )
            for bases, low, high in evidence
        )
        return Outcome(
            agrees, f"steps at a rate of up to {listed(dict.fromkeys(f'{s[2]:.6g}' for s in evidence))}"
        )


class StepOption(Check[list[tuple[Any, int]]], frozen=True):
    """A group that had gradients stepped with the request under `key`, or at `index` of it.

    Other groups may differ. A request of 0 must hold in all, and weight decay must reach some matrix.
    """

    id = "step_option"
    rules_out = (
        "A weight decay, beta, epsilon or momentum that never reached the optimizer, or hit the wrong group."
    )
    cannot_see = "A value that is changed after the first step."
    next_step = _BY_HAND

    key: str
    index: int | None = None

    def gather(self, sources: Sources) -> list[tuple[Any, int]]:
        if not isinstance(sources.request, (bool, list)):
            amount_of(sources.request)
        groups = [group for optimizer in probes.every(sources, seen.Optimizer) for group in optimizer.groups]
        if (
            self.key in ("momentum", "betas")
            and self.index != 1
            and any("max_momentum" in g.options for g in groups)
        ):
            raise Unobserved("a cyclic scheduler varies the momentum")
        values = [(self._value(g), g.matrices) for g in groups if self.key in g.options]
        values = [pair for pair in values if isinstance(pair[0], list) == isinstance(sources.request, list)]
        if not values:
            raise Unobserved(f"no group that had a gradient has such a {self.key}")
        result: list[tuple[Any, int]] = _unless_a_plain_default(self, sources, values)
        return result

    def _value(self, group: seen.Group) -> Any:
        value = group.options[self.key]
        return value if self.index is None else value[self.index]

    def judge(self, request: Any, evidence: list[tuple[Any, int]]) -> Outcome:
        having = [matrices for value, matrices in evidence if same(request, value, 1e-6)]
        observed = (
            f"{listed(dict.fromkeys(shown(v) for v, _ in evidence))} in {counted(len(evidence), 'group')}"
        )
        if number(request) == 0:
            return Outcome(len(having) == len(evidence), observed)
        if having and self.key == "weight_decay" and not any(having) and any(m for _, m in evidence):
            return Outcome(False, f"{observed}: only biases and norms decay at {shown(request)}")
        return Outcome(bool(having), observed)


class StepArguments(Check[list[dict[str, Any]]], frozen=True):
    """Each `name=value` of `optim_args` is an option of the optimizer's groups."""

    id = "step_arguments"
    rules_out = "Options that the chosen optimizer is never given."
    cannot_see = "Options that an optimizer keeps outside its groups."
    next_step = "transformers passes optim_args on for some optimizers only: build this one by hand."

    def gather(self, sources: Sources) -> list[dict[str, Any]]:
        if not sources.request:
            raise NotApplicable("no options")
        groups = [g.options for optimizer in probes.every(sources, seen.Optimizer) for g in optimizer.groups]
        if unknown := [
            name for name in _options(sources.request) if not any(name in group for group in groups)
        ]:
            sources.gap = f"the groups do not show {listed(unknown)}"
        return groups

    def judge(self, request: Any, evidence: list[dict[str, Any]]) -> Outcome:
        held = {name: [group[name] for group in evidence if name in group] for name in _options(request)}
        wrong = [
            n
            for n, value in _options(request).items()
            if held[n] and not any(_spells(value, v) for v in held[n])
        ]
        return Outcome(
            not wrong, listed(f"{name} = {shown(held[name][0])}" for name in wrong or held if held[name])
        )

    def failures(self, request: Any, evidence: list[dict[str, Any]]) -> Iterable[Failure]:
        yield Failure(
            "other values", {name: another(value) for name, value in _options(request).items()}, evidence
        )


def _options(request: Any) -> dict[str, Any]:
    return request if isinstance(request, dict) else dict(re.findall(r"(\w+)\s*=\s*([^,\s]+)", str(request)))


def _spells(text: Any, value: Any) -> bool:
    return same(text, value, 1e-6) or str(text).lower() == str(value).lower()


_FAMILY = re.compile(
    r"(radam|nadam|adamax|adamw|adam|sgd|adafactor|adagrad|adadelta|rmsprop|lion|muon|lamb|lbfgs)"
)


class StepOptimizer(Check[list[seen.Optimizer]], frozen=True):
    """An optimizer of the named family took the steps, fused or in 8 bits if it was so named."""

    id = "step_optimizer"
    rules_out = "Another optimizer than the one that was named."
    cannot_see = "An optimizer of a family that is not known here."
    next_step = _BY_HAND

    def gather(self, sources: Sources) -> list[seen.Optimizer]:
        if not isinstance(sources.request, str):
            raise NotApplicable("no optimizer is named")
        optimizers = probes.every(sources, seen.Optimizer)
        if not _FAMILY.search(sources.request.lower()) or not all(map(_families, optimizers)):
            raise Unobserved(
                f"{listed(o.classes[0] for o in optimizers)} ran, and the family of one is not known here"
            )
        return unless_replaced(self, sources, optimizers)

    def judge(self, request: Any, evidence: list[seen.Optimizer]) -> Outcome:
        name = request.lower()
        family = _FAMILY.findall(name)[0]
        agrees = any(
            family in _families(one)
            and ("8bit" not in name or "8bit" in "".join(one.classes).lower())
            and (not name.endswith("torch_fused") or all(group.options.get("fused") for group in one.groups))
            for one in evidence
        )
        return Outcome(agrees, listed(dict.fromkeys(one.classes[0] for one in evidence)))

    def failures(self, request: Any, evidence: list[seen.Optimizer]) -> Iterable[Failure]:
        other = "adadelta" if "adadelta" not in request.lower() else "sgd"
        yield Failure(other, other, evidence)


def _families(optimizer: seen.Optimizer) -> set[str]:
    """Adam with no decay, or with decoupled decay, is AdamW; and AdamW is commonly called Adam."""
    found = next(
        (set(names[:1]) for name in optimizer.classes if (names := _FAMILY.findall(name.lower()))), set()
    )
    coupled = any(
        g.options.get("weight_decay") and not g.options.get("decoupled_weight_decay")
        for g in optimizer.groups
    )
    return {"adam", "adamw"} if found == {"adamw"} or (found == {"adam"} and not coupled) else found


class Clipping(Check[tuple[list[float], float]], frozen=True):
    """The gradients that sampled steps applied were within the limit, and some were right at it.

    A limit that no sampled step reached is unobserved.
    """

    id = "clipping"
    rules_out = "Clipping that never ran, ran after the step or on scaled gradients, or used another limit."
    cannot_see = "Steps that were not sampled, and sharded gradients."
    next_step = "Clip after the backward pass and any unscaling, and before the optimizer's step."

    def gather(self, sources: Sources) -> tuple[list[float], float]:
        limit = amount_of(sources.request)
        if limit <= 0:
            raise NotApplicable("no clipping is asked")
        by_value = sources.setting("gradient_clip_algorithm") == "value"
        gradients = [
            one for one in probes.every(sources, seen.Gradient) if math.isfinite(one.norm) and one.norm
        ]
        if not gradients:
            raise Unobserved("no sampled step had a finite gradient that was not zero")
        slack = 0.02 if any(one.low_precision for one in gradients) else 0.002
        norms, peaks = [one.norm for one in gradients], [one.largest for one in gradients]
        sizes = peaks if by_value or math.isclose(max(peaks), limit, rel_tol=1e-6) else norms
        if max(sizes) < limit * (1 - slack) and not _pinned(sizes, slack):
            raise Unobserved(f"no sampled gradient reached the limit; the largest was {max(sizes):.4g}")
        return sizes, slack

    def judge(self, request: Any, evidence: tuple[list[float], float]) -> Outcome:
        sizes, slack = evidence
        agrees = math.isclose(max(sizes), float(request), rel_tol=slack)
        return Outcome(
            agrees,
            f"applied gradients of size up to {max(sizes):.4g}, in {counted(len(sizes), 'sampled step')}",
        )


def _pinned(sizes: list[float], slack: float) -> bool:
    """Steps at one and the same round norm were clipped to it."""
    top = max(sizes)
    is_round = math.isclose(top, float(f"{top:.2g}"), rel_tol=slack / 20)
    return is_round and sum(math.isclose(size, top, rel_tol=slack / 20) for size in sizes) >= 3


class ClippingKind(Check[str], frozen=True):
    """Sampled gradients were cut off at the limit in their largest element, or in their norm, as was
    asked."""

    id = "clipping_kind"
    rules_out = "Clipping by norm where clipping by value was asked, or the reverse."
    cannot_see = "A limit that no sampled step reached."
    next_step = "Check which clipping function the loop calls."

    def gather(self, sources: Sources) -> str:
        limit, gradients = amount_of(sources.setting("max_grad_norm")), probes.every(sources, seen.Gradient)
        for kind, sizes in (("value", [g.largest for g in gradients]), ("norm", [g.norm for g in gradients])):
            if math.isclose(max(sizes), limit, rel_tol=0.002):
                return kind
        raise Unobserved("no sampled gradient was at the limit")

    def judge(self, request: Any, evidence: str) -> Outcome:
        return Outcome(request == evidence, f"clipping by {evidence}")


class StateKept(Check[tuple[int, bool]], frozen=True):
    """A launch that was asked to resume began after step 0, with the optimizer's state restored."""

    id = "state_kept"
    rules_out = "A resume that started over, or that lost the optimizer's moments."
    cannot_see = "Whether the state is that of the same checkpoint as the weights."
    next_step = "Pass the checkpoint to `train(resume_from_checkpoint=...)`, and save it with the optimizer."

    def gather(self, sources: Sources) -> tuple[int, bool]:
        launch = sources.subject.launch
        if not sources.request or launch is None:
            raise NotApplicable("no resume is asked")
        optimizer = probes.every(sources, seen.Optimizer)[0]
        if not launch.first_step and probes.plan(sources).framework != "transformers":
            raise Unobserved("the loop does not number its steps, and its optimizer has none in its state")
        return launch.first_step, optimizer.has_state or not optimizer.keeps_state

    def judge(self, request: Any, evidence: tuple[int, bool]) -> Outcome:
        step, kept = evidence
        state = "" if not step else " with the optimizer's state" if kept else " with a fresh optimizer"
        return Outcome(bool(step) and kept, f"a start after step {step:,}{state}")

    def failures(self, request: Any, evidence: tuple[int, bool]) -> Iterable[Failure]:
        yield Failure("a start from step 0", request, (0, True))
        yield Failure("a fresh optimizer", request, (evidence[0], False))
