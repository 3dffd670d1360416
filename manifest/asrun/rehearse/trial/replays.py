"""Runs a recorded call of the model again, with the same random draws and one thing changed."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from asrun.instrument.session import SESSION
from asrun.probes.compute.passes import is_under_fsdp
from asrun.rehearse.results import CannotTest
from asrun.rehearse.trial import generators
from asrun.rehearse.trial.dropout import Dropout
from asrun.rehearse.trial.model_calls import ModelCall
from asrun.rehearse.trial.module_calls import ModuleCall, ModuleCalls, Observer, Place
from asrun.rehearse.trial.tensors import distance, mapped, noise_like, tensors_in

Edit = Callable[[Any], Any]
_LARGEST_RESTORED = 1 << 24
_SHARED_MODEL = "the model's forward pass needs the other ranks, so one rank cannot run it again"


@dataclass(frozen=True)
class Setup:
    """Says how a replay differs from the recorded call."""

    inputs: Mapping[int, Edit] = field(default_factory=dict)
    """The edits of the call's tensors, by their place in `ModelCall.inputs`."""
    ids: Mapping[Place, Edit] = field(default_factory=dict)
    """The edits of what embeddings are given."""
    results: Callable[[ModuleCall], None] | None = None
    """Sees the end of every module's call, and may change its output."""
    in_evaluation_mode: Collection[Any] = ()
    has_dropout: bool = True
    draws_again: bool = False

    def but(self, **changes: Any) -> "Setup":
        return replace(self, **changes)


class _Replaying(Observer):
    def __init__(self, setup: Setup, wanted: Collection[Place]) -> None:
        self._setup, self._wanted = setup, wanted
        self._modules = {place.module for place in wanted}
        self.found: dict[Place, Any] = {}

    def entering(self, call: ModuleCall) -> None:
        if not call.in_backward and (edit := self._setup.ids.get(call.place())):
            call.args = (edit(call.args[0]), *call.args[1:])

    def leaving(self, call: ModuleCall) -> None:
        if call.in_backward:
            return
        if self._setup.results:
            self._setup.results(call)
        for part, tensor in enumerate(tensors_in(call.output) if call.module in self._modules else ()):
            if call.place(part) in self._wanted:
                self.found[call.place(part)] = tensor


class _WithoutOtherRanks(TorchDispatchMode):  # type: ignore[misc]
    """Refuses a collective operation, for which the other ranks would never come."""

    def __torch_dispatch__(self, operation: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in operation.namespace:
            raise CannotTest(_SHARED_MODEL)
        return operation(*args, **(kwargs or {}))


def is_sharded(model: Any) -> bool:
    return is_under_fsdp(model) or any(
        hasattr(p, "ds_id") or hasattr(p, "placements") for p in model.parameters()
    )


@contextmanager
def state_kept(model: Any) -> Iterator[None]:
    """Undo what the block does to the modules' buffers, modes and attributes, such as a carried state."""
    attributes = [(vars(module), dict(vars(module)), dict(module._buffers)) for module in model.modules()]
    buffers = [(each, each.clone()) for each in model.buffers() if each.numel() <= _LARGEST_RESTORED]
    try:
        yield
    finally:
        for own, before, held in attributes:
            own.update(before)
            own["_buffers"].update(held)
        for buffer, before in buffers:
            buffer.data = before


@contextmanager
def _staged(call: ModelCall, setup: Setup, observer: Observer) -> Iterator[None]:
    if is_sharded(call.module):
        raise CannotTest(_SHARED_MODEL)
    with ExitStack() as stack:
        stack.enter_context(state_kept(call.module))
        stack.enter_context(SESSION.watcher(ModuleCalls).seen_only_by(observer))
        stack.enter_context(call.as_it_ran())
        if not setup.draws_again:
            stack.enter_context(generators.put_back(generators.shared()))
            call.draws.restore()
        if not setup.has_dropout:
            stack.enter_context(SESSION.watcher(Dropout).off())
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            stack.enter_context(_WithoutOtherRanks())
        training = set(call.in_training_mode).difference(setup.in_evaluation_mode)
        for module in call.module.modules():
            module.training = module in training
        yield


def _run(call: ModelCall, setup: Setup) -> Any:
    numbers = iter(range(len(call.inputs)))
    args, kwargs = mapped(call.arguments, lambda each: setup.inputs.get(next(numbers), torch.clone)(each))
    return call.module(*args, **kwargs)


def replay(call: ModelCall, setup: Setup, wanted: Collection[Place]) -> dict[Place, Any]:
    """Run the call again, and return those of the wanted results that it gives."""
    observer = _Replaying(setup, wanted)
    with _staged(call, setup, observer), torch.no_grad():
        _run(call, setup)
    return observer.found


def needs_other_ranks(call: ModelCall) -> bool:
    """Tell whether a model that is whole on each rank exchanges something with the others in its own code."""
    everything = list(call.module.modules())  # Synchronised batch norm exchanges only in training mode.
    try:
        return not is_sharded(call.module) and bool(replay(call, Setup(in_evaluation_mode=everything), ()))
    except CannotTest:
        return True


def gradients_of(
    call: ModelCall, setup: Setup, read: Mapping[Place, Any], feeds: Collection[Place | int]
) -> dict[Place | int, Any]:
    """Return how much the marked parts of some results depend on each element of these inputs and results.

    A discrete choice passes no gradient, and a masked connection passes exactly none in any precision.
    """
    leaves: dict[Place | int, Any] = {}

    def begin_at(feed: Place | int, tensor: Any) -> Any:
        leaves[feed] = tensor.detach().clone().requires_grad_()
        return leaves[feed].clone()

    def results(ended: ModuleCall) -> None:
        if ended.place() in feeds:
            ended.output = begin_at(ended.place(), ended.output)

    inputs = {
        feed: (lambda tensor, feed=feed: begin_at(feed, tensor)) for feed in feeds if isinstance(feed, int)
    }
    setup = setup.but(inputs=inputs, results=results)
    observer = _Replaying(setup, read)
    with _staged(call, setup, observer), torch.enable_grad(), _frozen(call.module):
        _run(call, setup)
        found = {place: each for place, each in observer.found.items() if each.requires_grad}
        if found:
            weights = [(noise_like(each) * read[place]).to(each.dtype) for place, each in found.items()]
            # The script's own `backward` is watched, and this pass is none of the training's.
            torch.autograd.graph._engine_run_backward(
                tuple(found.values()),
                tuple(weights),
                False,
                False,
                (),
                allow_unreachable=True,
                accumulate_grad=True,
            )
    return {
        feed: leaf.grad.float().nan_to_num(0, 0, 0) for feed, leaf in leaves.items() if leaf.grad is not None
    }


@contextmanager
def _frozen(model: Any) -> Iterator[None]:
    trained = [p for p in model.parameters() if p.requires_grad and p.is_leaf]
    for parameter in trained:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in trained:
            parameter.requires_grad_(True)


def first_to_differ(
    call: ModelCall, setups: tuple[Setup, Setup], part_of: Callable[[Any], Any], tolerance: float
) -> Any:
    """Find the first module whose output differs between two replays, in the part that `part_of` picks."""
    usual: dict[Place, Any] = {}
    differing: list[Any] = []

    def part(ended: ModuleCall) -> Any:
        output = next(tensors_in(ended.output), None)
        return part_of(output) if output is not None and output.is_floating_point() else None

    def keep(ended: ModuleCall) -> None:
        if (found := part(ended)) is not None:
            usual[ended.place()] = found.to("cpu", copy=True)

    def compare(ended: ModuleCall) -> None:
        before, found = usual.pop(ended.place(), None), part(ended)
        is_comparable = before is not None and found is not None and before.shape == found.shape
        if is_comparable and not differing and distance(before, found.cpu()) > tolerance:
            differing.append(ended.module)

    replay(call, setups[0].but(results=keep), ())
    replay(call, setups[1].but(results=compare), ())
    return differing[0] if differing else None


def name_in(model: Any, module: Any) -> str | None:
    """Name a module as the user knows it, by its path in the model and its class."""
    if module is None:
        return None
    path = next((name for name, each in model.named_modules() if each is module), "")
    kind = type(module).__name__
    return f"{path} ({kind})" if path else kind
