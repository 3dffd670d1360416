"""Finds what the loss reads of the model's results, from the gradient that the backward pass gives them."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from asrun.probes.compute.nodes import inputs_of, nodes_under, roots_of
from asrun.rehearse.trial.model_calls import MARK, ModelCall, Result
from asrun.rehearse.trial.module_calls import Place
from asrun.rehearse.trial.targets import Targets, behind_a_fused_head, of_scores
from asrun.rehearse.trial.tensors import is_plain

_LARGEST_MARKED_IN_FULL = 1 << 20


@dataclass(eq=False)
class Prediction:
    """A result of the model that the loss reads."""

    place: Place
    is_returned: bool
    shape: tuple[int, ...]
    scored: Any
    """Marks what got a gradient. Its last axis may have one entry for a whole vector."""
    targets: Targets | None = None


@dataclass(eq=False)
class Scene:
    """One call of the model, and what one backward pass read of it."""

    call: ModelCall
    predictions: list[Prediction] = field(default_factory=list)
    scored_states: Any = None
    """Marks the tokens whose last states got a gradient, which shows what the scores were cut from."""

    @property
    def of_last_layers(self) -> list[Prediction]:
        return [each for each in self.predictions if not each.is_returned] or self.predictions


class BackwardPass:
    """Watches one backward pass for the gradients of the model's results."""

    def __init__(self, losses: list[Any], step: int) -> None:
        self.step = step
        self.failure: Exception | None = None
        self._scenes: dict[ModelCall, Scene] = {}
        self._fused: list[tuple[Result, Any]] = []
        roots = roots_of(losses)
        marked = [(node, each) for node in nodes_under(roots) for each in node.metadata.get(MARK, ())]
        self._calls = list(dict.fromkeys(result.call for _, result in marked))
        last = {id(result) for call in self._calls for result in _last_layers(roots, call)}
        self._hooks = [
            node.register_prehook(partial(self._read, result, id(result) in last))
            for node, result in marked
            if result.is_returned or id(result) in last or result.place == result.call.last_states
        ]

    @property
    def scenes(self) -> list[Scene]:
        """List the calls that the loss came from, the largest model first."""
        size = {call: sum(p.numel() for p in call.module.parameters()) for call in self._scenes}
        return sorted(self._scenes.values(), key=lambda scene: -size[scene.call])

    @property
    def earliest(self) -> Scene | None:
        """Return the call that the backward pass came to last."""
        return next(reversed(self._scenes.values()), None)

    def _read(self, result: Result, is_last: bool, gradients: tuple[Any, ...]) -> None:
        gradient = gradients[result.output_number]
        try:
            if is_plain(gradient) and gradient.any():
                with torch.no_grad(), torch.autocast(gradient.device.type, enabled=False):
                    self._note(result, is_last, gradient)
        except Exception as error:
            self.failure = error

    def _note(self, result: Result, is_last: bool, gradient: Any) -> None:
        scene = self._scenes.setdefault(result.call, Scene(result.call))
        is_large = gradient.ndim > 2 or gradient.numel() > _LARGEST_MARKED_IN_FULL
        scored = gradient.any(-1, keepdim=True).bool() if is_large else gradient != 0
        found = Prediction(result.place, result.is_returned, tuple(gradient.shape), scored)
        value = result.call.values.get(result.place)
        if result.is_returned or is_last:
            found.targets = of_scores(gradient, value, result.call)
        if result.place == result.call.last_states:
            scene.scored_states = scored[..., 0]
        has_targets = any(each.targets and each.targets.is_aligned for each in [found, *scene.predictions])
        if result.place == result.call.last_states and not has_targets and value is not None:
            outside = self._of_a_head_outside(gradient)
            found.targets = outside or behind_a_fused_head(gradient, value, result.call) or found.targets
        if result.is_returned or is_last or found.targets:
            scene.predictions.append(found)

    def _of_a_head_outside(self, gradient: Any) -> Targets | None:
        """Find the targets of a head that the script calls itself, on each position of these states."""
        for scene in self._scenes.values():
            layers = [each for each in scene.call.module.modules() if each._parameters]
            if all(isinstance(each, (torch.nn.Linear, torch.nn.LayerNorm)) for each in layers):
                for each in scene.predictions:
                    is_by_position = math.prod(each.shape[:-1]) == math.prod(gradient.shape[:-1])
                    if (
                        each.targets
                        and is_by_position
                        and each.shape[:-1] in (gradient.shape[:-1], each.shape[:1])
                    ):
                        return each.targets._replace(class_axis=2, is_aligned=True)
        return None

    def end(self) -> None:
        """Let go of the graph and of the results' values."""
        for hook in self._hooks:
            hook.remove()
        for call in self._calls:
            call.values.clear()
        self._hooks, self._calls = [], []


def _last_layers(roots: list[Any], call: ModelCall) -> list[Result]:
    """Find the results of a call's layers that reach the loss through no other layer of it."""
    nodes, seen, found = list(roots), set(roots), []
    for node in nodes:
        own = [each for each in node.metadata.get(MARK, ()) if each.call is call and not each.is_returned]
        found += own
        for inner in () if own else inputs_of(node):
            if inner not in seen:
                seen.add(inner)
                nodes.append(inner)
    return found
