"""Records each call of the model, with its arguments, so that it can be run again."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from asrun.rehearse.trial import generators
from asrun.rehearse.trial.module_calls import ModuleCall, Observer, Place
from asrun.rehearse.trial.tensors import all_in, is_plain, is_whole_number, mapped, tensors_in

MARK = "asrun"
"""The key under which a node of the autograd graph lists the results of modules that it made."""


class Stream(NamedTuple):
    """The ids that one call of an embedding was given."""

    place: Place
    ids: Any

    @property
    def is_positions(self) -> bool:
        """Tell whether the ids only count, give distances or are the same in all rows, and so are no
        content."""
        ids = self.ids
        is_counting = ((ids.diff() == 1) | (ids[:, 1:] <= ids[:, :1])).all() and int(ids[:, 0].max()) <= 2
        is_alike = min(ids.shape) > 1 and ((ids == ids[:1]).all() or (ids == ids[:, :1]).all())
        is_relative = min(ids.shape) > 2 and (ids[1:, 1:] == ids[:-1, :-1]).all()
        return bool(is_counting or is_alike or is_relative or len(ids.unique()) < 2)


class Result(NamedTuple):
    """A tensor that a module gave, and that may be what the loss reads."""

    call: "ModelCall"
    place: Place
    output_number: int
    """Its number among the outputs of its node."""
    is_returned: bool
    """Whether the model returned it. If not, a layer gave it."""


@dataclass(eq=False)
class ModelCall:
    """One call of a module by code that is no module's, as when the script calls its model."""

    module: Any
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    draws: generators.Saved
    autocast: dict[str, Any]
    in_training_mode: list[Any]
    streams: list[Stream] = field(default_factory=list)
    values: dict[Place, Any] = field(default_factory=dict)
    """What it returned, and the latest results of its layers, until the backward pass has read them."""
    last_states: Place | None = None
    """The last result of a layer that has a vector for each token."""

    @property
    def inputs(self) -> list[Any]:
        return all_in(self.arguments)

    @property
    def token_streams(self) -> list[Stream]:
        return [stream for stream in self.streams if not stream.is_positions]

    def as_it_ran(self) -> AbstractContextManager[Any]:
        stack = ExitStack()
        for device, dtype in self.autocast.items():
            stack.enter_context(torch.autocast(device, dtype, enabled=dtype is not None, cache_enabled=False))
        return stack


def begun(call: ModuleCall) -> ModelCall:
    """Note all that is needed to make this call again."""
    devices = ["cpu", *["cuda"] * torch.cuda.is_initialized()]
    autocast = {
        each: torch.get_autocast_dtype(each) if torch.is_autocast_enabled(each) else None for each in devices
    }
    arguments = mapped((call.args, call.kwargs), lambda tensor: tensor.detach().clone())
    training = [module for module in call.module.modules() if module.training]
    return ModelCall(call.module, arguments, generators.Saved(generators.shared()), autocast, training)


def has_weights(module: Any) -> bool:
    return next(module.parameters(), None) is not None


class ModelCalls(Observer):
    """Marks the autograd graph with the results of the model's calls.

    A call is kept alive only by its marks, so one that no loss comes from costs nothing for long.
    """

    def __init__(self, wants_results: Callable[[], bool]) -> None:
        self._wants_results = wants_results
        self._current: ModelCall | None = None
        self._latest: Place | None = None

    def entering(self, call: ModuleCall) -> None:
        if call.is_outermost:
            is_wanted = torch.is_grad_enabled() and self._wants_results() and has_weights(call.module)
            self._current, self._latest = begun(call) if is_wanted else None, None

    def leaving(self, call: ModuleCall) -> None:
        if (current := self._current) is None or call.in_backward:
            return
        is_layer = call.is_layer
        if is_layer and _looks_ids_up(call):
            current.streams.append(Stream(call.place(), call.args[0].detach().clone()))
        for part, tensor in enumerate(tensors_in(call.output) if is_layer or call.is_outermost else ()):
            if tensor.grad_fn is not None and tensor.ndim and tensor.is_floating_point():
                result = Result(current, call.place(part), tensor.output_nr, call.is_outermost)
                marks = tensor.grad_fn.metadata.setdefault(MARK, [])
                marks += [result, *[result._replace(is_returned=False)] * (is_layer and call.is_outermost)]
                self._hold(current, result, tensor)
        if call.is_outermost:
            self._current = None

    def _hold(self, current: ModelCall, result: Result, tensor: Any) -> None:
        """Keep the value of a result if it may be the last. Keeping all would undo checkpointing's saving."""
        before = {self._latest, current.last_states}
        if not result.is_returned:
            self._latest = result.place
            if tensor.ndim == 3 and any(tensor.shape[:2] == stream.ids.shape for stream in current.streams):
                current.last_states = result.place
        for place in before - {self._latest, current.last_states}:
            current.values.pop(place, None)  # type: ignore[arg-type]
        current.values[result.place] = tensor.detach()


def _looks_ids_up(call: ModuleCall) -> bool:
    """Tell whether a layer turned rows of whole numbers into a vector for each."""
    ids: Any = call.args[0] if call.args else None
    output = call.output
    if not (is_plain(ids) and is_plain(output) and ids.ndim == 2 and is_whole_number(ids)):
        return False
    return bool(ids.numel() and output.is_floating_point() and output.shape[:-1] == ids.shape)
