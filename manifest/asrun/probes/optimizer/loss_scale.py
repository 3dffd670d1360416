"""Measures the weight that a step gave its loss, with hooks that see the gradients go by."""

from typing import Any

from asrun.instrument.evidence import emit, guarded, record_effective
from asrun.instrument.probe import FIRST_STEPS, Probe, TrainingState
from asrun.instrument.tensors import in_parts
from asrun.probes.compute.nodes import (
    follows,
    hands_on_a_gradient,
    head_of,
    inputs_of,
    name_of,
    roots_of,
    under_rescaling,
)
from asrun.probes.weights.parameters import tracker_of
from asrun_schema.probe_evidence.base import effective
from asrun_schema.probe_evidence.compute import LossScale

_MEAN_LOSSES = ("MseLossBackward", "BinaryCrossEntropy", "SmoothL1Loss", "HuberLoss")
_MOST_BACKWARD_PASSES = 256
_MOST_COMPARED = 1 << 16


def _size(gradient: Any, like: Any) -> Any:
    """Sum a gradient's magnitudes. To compare two large ones of one shape, a few columns are enough."""
    if gradient.shape == like.shape and gradient.numel() > _MOST_COMPARED:
        gradient = gradient[..., :: gradient.numel() // _MOST_COMPARED | 1]
    return sum(part.float().abs().sum() for part in in_parts(gradient.detach()))


def _is_divergence(scaling: Any) -> bool:
    """Tell whether a node scales exp(d) − d − 1, the KL estimate, which may be weighted or clamped."""
    nodes = inputs_of(scaling)
    if len(nodes) == 1 and len(inputs_of(nodes[0])) == 2 and name_of(nodes[0]).startswith("MulBackward"):
        nodes = inputs_of(nodes[0])[:1]
    if len(nodes) == 1 and name_of(nodes[0]).startswith("ClampBackward"):
        nodes = inputs_of(nodes[0])
    if (
        len(nodes) != 1
        or not name_of(nodes[0]).startswith("SubBackward")
        or not follows(nodes[0], "SubBackward")
    ):
        return False
    return any(name_of(each).startswith("ExpBackward") for each in inputs_of(inputs_of(nodes[0])[0]))


class _LossHooks:
    """Hooks the nodes near the loss of one backward pass. Their tensors are read after the step."""

    def __init__(self, roots: list[Any]) -> None:
        head = head_of(roots)
        self.total: Any = None
        self.per_item: Any = None
        self.factors: dict[str, Any] = {}
        if len(roots) == 1:
            self._hook_criterion(roots[0])
        for node in head:
            self._hook_factor(node, head)

    def _hook_criterion(self, node: Any) -> None:
        """Hook the criterion, if the loss is just one, rescaled. No other loss's weight can be told."""
        node, _ = under_rescaling(node)
        if name_of(node).startswith("NllLoss"):
            node.register_hook(self._after_nll)
        elif name_of(node).startswith(_MEAN_LOSSES) and node._saved_reduction == 1:
            node.register_hook(self._after_mean)

    def _after_nll(self, inputs: Any, _outputs: Any) -> None:
        with guarded(LossScale):
            self.total, self.per_item = -inputs[0].detach().sum(), -inputs[0].detach().min()

    def _after_mean(self, _inputs: Any, outputs: Any) -> None:
        with guarded(LossScale):
            self.total = outputs[0].detach().clone()

    def _hook_factor(self, node: Any, head: list[Any]) -> None:
        """Hook this node if it applies a setting as a factor.

        Cross-entropy's smoothing multiplies the NLL by 1 − ε, and DPO's β multiplies the margin. A
        temperature divides the logits, and the centring of rewards multiplies a mean of squares.
        """
        inner = inputs_of(node)
        if name_of(node).startswith("LogSoftmax") and follows(node, "DivBackward"):
            if len(inputs_of(inner[0])) == 1:
                inner[0].register_hook(self._ratio("sharpness"))
        elif name_of(node).startswith("MulBackward") and follows(node, "MeanBackward", "PowBackward"):
            node.register_hook(self._ratio("center_rewards_coefficient"))
        elif name_of(node).startswith("MulBackward") and _is_divergence(node):
            node.register_hook(self._ratio("beta"))
        elif name_of(node).startswith("ClampBackward") and follows(node, "ExpBackward"):
            low, high = getattr(node, "_saved_min", None), getattr(node, "_saved_max", None)
            if isinstance(low, float) and isinstance(high, float):
                self.factors |= {"clip_range": 1 - low, "clip_range_high": high - 1}
        elif name_of(node).startswith("NllLoss"):
            shared = sum(inner[0] in inputs_of(other) for other in head) > 1
            scaling = [
                other
                for other in head
                if name_of(other).startswith("MulBackward") and inputs_of(other) == [node]
            ]
            if not shared:
                self.factors["smoothing"] = 1.0
            elif scaling:
                scaling[0].register_hook(self._ratio("smoothing"))
        elif name_of(node).startswith("Rsub") and follows(node, "SigmoidBackward", "MulBackward"):
            inputs_of(inner[0])[0].register_hook(self._ratio("beta"))
        elif name_of(node).startswith(("LogSigmoid", "Rsub")) and name_of(inner[0]).startswith("MulBackward"):
            inner[0].register_hook(self._ratio("beta"))

    def _ratio(self, name: str) -> Any:
        def hook(inputs: Any, outputs: Any) -> None:
            with guarded(LossScale):
                (gradient,) = (each for each in inputs if each is not None)
                self.factors[name] = _size(gradient, outputs[0]) / _size(outputs[0], gradient)

        return hook

    def report_factors(self, smoothed_elsewhere: bool) -> None:
        factors = {name: float(f"{float(value):.4g}") for name, value in self.factors.items()}
        for name in ("beta", "center_rewards_coefficient", "clip_range", "clip_range_high"):
            if factors.get(name, 0) > 0:
                record_effective(name, factors[name], "the autograd graph")
        if factors.get("sharpness", 0) > 0:
            record_effective("temperature", float(f"{1 / factors['sharpness']:.3g}"), "the autograd graph")
        if factors.get("smoothing", 0) > 0 and not smoothed_elsewhere:
            record_effective(
                "label_smoothing_factor", round(1 - factors["smoothing"], 4), "the autograd graph"
            )


class LossScaleProbe(Probe):
    """Records the weight of each loss in the first steps, and the factors inside it."""

    evidence = (
        LossScale,
        *effective("beta", "center_rewards_coefficient", "temperature", "label_smoothing_factor"),
        *effective("clip_range", "clip_range_high"),
    )

    def __init__(self, training: TrainingState) -> None:
        super().__init__(training)
        self._hooks: list[_LossHooks] = []
        self._had_gradients: list[Any] = []
        self._of_side_pass: _LossHooks | None = None

    def on_side_backward(self, losses: list[Any]) -> None:
        if not self._hooks and (roots := roots_of(losses)):
            self._of_side_pass = _LossHooks(roots)

    def on_backward(self, losses: list[Any]) -> None:
        training = self.training
        if training.backward_passes < _MOST_BACKWARD_PASSES:
            self._hooks.append(hooks := _LossHooks(roots := roots_of(losses)))
            if self._of_side_pass and hands_on_a_gradient(roots):
                hooks.factors = self._of_side_pass.factors
            self._of_side_pass = None
            if training.steps and (tracker := tracker_of(training)) and tracker.sees_gradients:
                self._had_gradients.append(tracker.has_gradients())

    def on_step(self) -> None:
        if self.training.steps >= FIRST_STEPS:
            self.training.stop_sending(self.on_backward, self.on_side_backward, self.on_step)
        if not self._hooks:
            return
        hooks, had_gradients = self._hooks, list(map(bool, self._had_gradients))
        self._hooks, self._had_gradients = [], []
        hooks[0].report_factors(self.training.smooths_labels)
        known = hooks if all(each.total is not None for each in hooks) else []
        per_item = [float(each.per_item) for each in known if each.per_item is not None]
        emit(LossScale([float(each.total) for each in known], per_item, had_gradients), "the autograd graph")
