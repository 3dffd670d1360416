"""Reads the targets of a cross-entropy, and their weights, from its gradient.

The gradient of a row of scores is its weight times the probabilities, less that weight at the target. So the
target is found whatever the labels are called and wherever they are shifted.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from asrun.rehearse.trial.model_calls import ModelCall
from asrun.rehearse.trial.tensors import is_plain

_MOST_READ = 512
"""The rows that are read, spread evenly over the scored ones."""
_LEAST_SHARE_AT_TARGET = 0.4
"""The target has half of a cross-entropy's gradient, or a little less with label smoothing."""
_MOST_CERTAIN = 0.9
"""The gradient of a target that is more likely than this is too small to give its weight."""
_SAME_DIRECTION, _SAME_DIRECTION_EXACTLY = 0.9, 0.999


class Targets(NamedTuple):
    """What the scored rows of a result are trained towards."""

    rows: Any
    """The rows that were read, counted through all axes but that of the classes."""
    classes: Any
    weights: Any
    """The weight in the loss of those whose weight could be read."""
    count_scored: int
    count_classes: int
    class_axis: int
    is_aligned: bool
    """Whether the result has a row for each token of the input, or for all but one."""


def of_scores(gradient: Any, scores: Any, call: ModelCall) -> Targets | None:
    """Read the targets of a result that holds a score for each class, if it does."""
    for axis in dict.fromkeys([gradient.ndim - 1, 1]) if gradient.ndim > 1 else ():
        if gradient.shape[axis] < 2:
            continue
        rows, count, pick = _scored_rows(gradient.movedim(axis, -1))
        picked = pick(gradient.movedim(axis, -1))
        sizes, classes = picked.abs().max(-1)
        total = picked.abs().sum(-1)
        is_log = (sizes > 0.999 * total).all()
        is_balanced = picked.sum(-1).abs() < 0.2 * total
        fits = (sizes > _LEAST_SHARE_AT_TARGET * total) & (is_balanced | is_log)
        if fits.float().mean() < 0.5:
            continue
        weights = sizes if is_log else sizes[:0]
        if scores is not None and not is_log:
            classes, weights = _with_weights(picked, pick(scores.movedim(axis, -1)), classes, fits)
        is_aligned = _is_aligned(gradient.numel() // gradient.shape[axis], call)
        return Targets(rows[fits], classes[fits], weights, count, gradient.shape[axis], axis, is_aligned)
    return None


def _with_weights(gradient: Any, scores: Any, classes: Any, fits: Any) -> tuple[Any, Any]:
    if gradient.shape[-1] == 2:  # Both classes have half of the gradient, and the target's is the negative.
        classes = gradient.argmin(-1)
    likelihood = scores.softmax(-1).gather(1, classes[:, None])[:, 0]
    weights = -gradient.gather(1, classes[:, None])[:, 0] / (1 - likelihood)
    return classes, weights[fits & (likelihood < _MOST_CERTAIN)]


def _is_aligned(rows: int, call: ModelCall) -> bool:
    shapes = [stream.ids.shape for stream in call.streams]
    return any(rows in (a * b, a * (b - 1), (a - 1) * b) for a, b in shapes)


def _scored_rows(gradient: Any) -> tuple[Any, int, Callable[[Any], Any]]:
    """Choose among the rows that have a gradient. Also return how many have, and a way to pick the chosen."""
    scored = gradient.any(-1).flatten().nonzero()[:, 0]
    rows = scored[:: -(-len(scored) // _MOST_READ)]
    index = torch.unravel_index(rows, gradient.shape[:-1])
    return rows, len(scored), lambda tensor: tensor[index].float()


def behind_a_fused_head(gradient: Any, states: Any, call: ModelCall) -> Targets | None:
    """Read the targets from the states that a head turns into a loss without ever giving its scores.

    There the gradient points from the target's row of the head to the mean of its rows under the
    probabilities.
    """
    rows, count, pick = _scored_rows(gradient)
    picked, lengths = pick(gradient), pick(gradient).norm(dim=-1)
    for weight, bias in _heads(call, states.shape[-1]):
        probabilities = torch.nn.functional.linear(pick(states), weight, bias).softmax(-1)
        mean = probabilities @ weight
        apart = torch.cdist(mean, weight).clamp(min=1e-20)
        cosines = ((picked * mean).sum(-1, keepdim=True) - picked @ weight.T) / apart / lengths[:, None]
        best, classes = cosines.abs_().masked_fill_(probabilities > 0.999, 0).max(-1)
        if (fits := best > _SAME_DIRECTION).float().mean() > 0.5:
            is_uncertain = probabilities.gather(1, classes[:, None])[:, 0] < _MOST_CERTAIN
            weights = lengths / apart.gather(1, classes[:, None])[:, 0]
            exact = weights[(best > _SAME_DIRECTION_EXACTLY) & is_uncertain]
            return Targets(rows[fits], classes[fits], exact, count, len(weight), 2, True)
    return None


def _heads(call: ModelCall, width: int) -> Iterator[tuple[Any, Any]]:
    """Yield the weights and biases that could turn states into scores of the input's tokens, the last
    first."""
    embeddings = [getattr(stream.place.module, "weight", None) for stream in call.token_streams]
    sizes = {len(weight) for weight in embeddings if weight is not None}
    seen = set()
    for module in reversed(list(call.module.modules())):
        weight, bias = module._parameters.get("weight"), module._parameters.get("bias")
        if is_plain(weight) and weight.shape in [(size, width) for size in sizes] and id(weight) not in seen:
            seen.add(id(weight))
            yield weight.detach().float(), None if bias is None else bias.detach().float()
