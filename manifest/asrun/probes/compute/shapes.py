"""Reads the shape of what a plain loop gave its model from the autograd graph.

No hook is put on the model: it would be pickled with it, and would break a compiled graph.
"""

import math
from typing import Any

from asrun.instrument.batches import Batch
from asrun.instrument.evidence import emit
from asrun.instrument.probe import Probe, TrainingState
from asrun.probes.compute.nodes import inputs_of, name_of, nodes_under, roots_of, shape_of, under_rescaling
from asrun_schema.probe_evidence.data import ModelInput

_MOST_SHAPES = 16
_LAYERS = ("EmbeddingBackward", "ConvolutionBackward", "AddmmBackward", "MmBackward", "LinearBackward")
_VIEWS = ("ViewBackward", "UnsafeViewBackward")


def _first_layers(nodes: list[Any]) -> list[Any]:
    """List the layers that have no other layer between them and the data."""
    users: dict[Any, list[Any]] = {}
    for node in nodes:
        for inner in inputs_of(node):
            users.setdefault(inner, []).append(node)
    layers = [node for node in nodes if name_of(node).startswith(_LAYERS)]
    later, reached = set(), list(layers)
    for node in reached:
        fresh = {user for user in users.get(node, ()) if user not in later}
        later |= fresh
        reached += fresh
    return [_unflattened(node, users.get(node, [])) for node in layers if node not in later]


def _unflattened(layer: Any, users: list[Any]) -> Any:
    """Return the node that has a layer's output in the shape of the batch.

    A linear layer works on a flat view of a batch of sequences, and the next node restores the shape.
    """
    is_linear = name_of(layer).startswith(("Addmm", "Mm"))
    viewed = is_linear and len(users) == 1 and name_of(users[0]).startswith(_VIEWS)
    return users[0] if viewed and shape_of(users[0])[-1:] == shape_of(layer)[-1:] else layer


def _lengths(nodes: list[Any]) -> set[int]:
    """Collect the sequence lengths that attention and recurrent layers worked with."""
    found = set()
    for node in nodes:
        name = name_of(node)
        if name.startswith("ScaledDotProduct"):
            found.add(shape_of(node)[-2])
        elif name.startswith(("Softmax", "SafeSoftmax")) and len(shape_of(node)) > 2:
            found.add(shape_of(node)[-1])
        elif name.startswith("UnbindBackward"):
            found.add(len(node._input_metadata))
        elif "Rnn" in name and len(node._input_metadata) > 1:  # Its second result is the last hidden state.
            found.add(math.prod(shape_of(node)[:2]) // shape_of(node, 1)[-2])
    return found


def _classified(roots: list[Any]) -> int | None:
    """Count the predictions that the loss scores, if it is one cross-entropy and nothing else."""
    node, _ = under_rescaling(roots[0])
    if len(roots) > 1 or not name_of(node).startswith("NllLoss"):
        return None
    scores = shape_of(inputs_of(node)[0])
    return math.prod(scores) // scores[1] if len(scores) > 1 else None


def model_input(roots: list[Any]) -> ModelInput | None:
    """Infer the batch size and the sequence length from the graph under a loss, if it shows them."""
    nodes = list(nodes_under(roots))
    if compiled := [node for node in nodes if name_of(node).startswith("CompiledFunction")]:
        results = [shape_of(compiled[0], index) for index in range(len(compiled[0]._input_metadata))]
        result = max(results, key=math.prod)
        return ModelInput(result[0], result[1] if len(result) == 3 else None) if len(result) > 1 else None
    layers = [node for node in _first_layers(nodes) if len(shape_of(node)) > 1]
    tokens = [
        shape_of(n)[:-1] for n in layers if name_of(n).startswith("Embedding") and len(shape_of(n)) == 3
    ]
    if not tokens and len({shape_of(node)[0] for node in layers}) != 1:
        return None
    if tokens:
        rows, length = max(tokens, key=math.prod)  # Positions are embedded once for the whole batch.
    elif name_of(layers[0]).startswith("Convolution") or len(shape_of(layers[0])) != 3:
        rows = shape_of(layers[0])[0]
        return ModelInput(rows, scored=_classified(roots) == rows)
    else:
        rows, length = shape_of(layers[0])[:2]
    lengths = _lengths(nodes)
    if rows in lengths and length not in lengths:
        rows, length = length, rows
    scored = length in lengths and _classified(roots) in (rows, rows * length, rows * (length - 1))
    return ModelInput(rows, length, bool(tokens), scored)


class ShapeProbe(Probe):
    """Records the model's input shapes where no batch tells them: with no DataLoader, or no `input_ids`."""

    evidence = (ModelInput,)

    def __init__(self, training: TrainingState) -> None:
        super().__init__(training)
        self._seen: list[ModelInput] = []
        self._needed = not training.runs_loop

    def on_batch(self, batch: Batch) -> None:
        self._needed &= not batch.has_tokens
        if not self._needed:
            self.training.stop_sending(self.on_batch)

    def on_sampled_backward(self, losses: list[Any]) -> None:
        training = self.training
        if self._needed and training.samples_this_step and not training.backward_passes:
            roots = roots_of(losses)
            found = model_input(roots) if roots else None
            if found and found not in self._seen:
                self._seen.append(found)
                self._needed = len(self._seen) < _MOST_SHAPES
                emit(found, "the autograd graph")
