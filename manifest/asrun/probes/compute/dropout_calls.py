"""Watches the calls of torch's dropout during one step, and follows each result to the loss.

Every dropout layer and function of torch looks its kernel up in `torch._VF` at each call. Watching there
leaves the functions and the modules as they are for Dynamo, FX and pickle, and costs nothing in other steps.
"""

import random
import sys
from collections.abc import Callable
from functools import cache
from traceback import walk_stack
from typing import Any, ClassVar

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.data.dataloader import _BaseDataLoaderIter

from asrun.instrument.patch import Watch, watched
from asrun_schema.probe_evidence.compute import DropoutApplied

_KERNELS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
Call = tuple[float, int]
"""A dropout's probability, and the id of the layer that applied it. A function has the id of None."""


class DropoutCalls:
    """Holds what became of the dropout that was called between its construction and `close`."""

    current: ClassVar["DropoutCalls | None"] = None

    def __init__(self) -> None:
        self.differentiable: set[Call] = set()
        """The calls on a tensor that needs a gradient."""
        self.reached_loss: set[Call] = set()
        self.untraced: set[Call] = set()
        """The calls on other tensors, as after a frozen backbone."""
        self._results: list[tuple[Call, StorageWeakRef]] = []
        self.drew_elsewhere = False
        """Whether other code than torch's dropout and the data loader drew random numbers."""
        self.loader_drew = False
        """Whether the data loader drew random numbers, or has workers that may have."""
        self._generators: list[Any] | None = _generator_states()
        DropoutCalls.current = self
        vars(torch._VF).update(_watched_kernels())
        self._fetch = _BaseDataLoaderIter.__next__
        self._watched_fetch = watched(self._fetch, self._fetching, DropoutApplied)
        _BaseDataLoaderIter.__next__ = self._watched_fetch

    def close(self) -> None:
        DropoutCalls.current, self._generators = None, None
        for name in _watched_kernels():
            vars(torch._VF).pop(name, None)
        if _BaseDataLoaderIter.__next__ is self._watched_fetch:
            _BaseDataLoaderIter.__next__ = self._fetch

    def before_backward(self) -> None:
        """Count the results with no gradient that are still held: a layer has saved them as its input."""
        self.reached_loss.update(call for call, storage in self._results if not storage.expired())
        self._results.clear()
        self._look_for_draws()

    def dropping(self, rate: float) -> Watch:
        """Watch one call, and have the backward pass say whether it comes by the result."""
        call = rate, id(_calling_layer())
        result = yield from self._explaining_draws()
        # A view that was changed in place is given a new node each time that its base changes.
        node = (result if result._base is None else result._base).grad_fn
        if node is not None:
            self.differentiable.add(call)
            node.register_prehook(lambda _: self.reached_loss.add(call))
            return
        self.untraced.add(call)
        if type(result) is torch.Tensor and torch.is_grad_enabled() and result.layout is torch.strided:
            self._results = [each for each in self._results if not each[1].expired()]
            self._results.append((call, StorageWeakRef(result.untyped_storage())))

    def _fetching(self, iterator: Any) -> Watch:
        self._look_for_draws()
        before = self._generators
        yield from self._explaining_draws()
        self.loader_drew |= before != self._generators or bool(getattr(iterator, "_num_workers", 0))

    def _explaining_draws(self) -> Any:
        """Watch a call whose random numbers are known to be no dropout that is written by hand."""
        self._look_for_draws()
        result = yield
        self._generators = self._generators and _generator_states()
        return result

    def _look_for_draws(self) -> None:
        if self._generators and self._generators != _generator_states():
            self.drew_elsewhere, self._generators = True, None


def _generator_states() -> list[Any]:
    """Read the state of each default generator. They are kept on the host, so this waits for no device."""
    of_numpy: Any = np.random.get_state()
    states = [random.getstate(), of_numpy[1].tobytes(), of_numpy[2]]
    states.append(torch.get_rng_state().numpy().tobytes())
    if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
        states += [generator.get_offset() for generator in torch.cuda.default_generators]
    return states


def _calling_layer() -> Any:
    """Return the dropout layer of torch that is being called, or None if a function was called directly."""
    for frame, _ in walk_stack(sys._getframe(1)):
        module = frame.f_globals.get("__name__", "")
        if module == "torch.nn.modules.dropout":
            return frame.f_locals.get("self")
        if not module.startswith(("asrun.", "torch.")):
            break
    return None


def _dropping(*args: Any, **options: Any) -> Watch | None:
    given = dict(zip(("input", "p", "train"), args, strict=False)) | options
    calls = DropoutCalls.current
    if calls is None or torch.compiler.is_compiling() or not given["train"] or not given["p"]:
        return None
    is_functorch = torch._C._functorch.peek_interpreter_stack() is not None
    if is_functorch:  # The tensors inside `vmap` and `grad` show neither their graph nor their storage.
        calls.untraced.add((float(given["p"]), id(_calling_layer())))
        return None
    return calls.dropping(float(given["p"]))


@cache
def _watched_kernels() -> dict[str, Callable[..., Any]]:
    """Wrap the kernels once, and tell TorchScript that each wrapper stands for its operator."""
    from torch.jit._builtins import _register_builtin

    wrappers = {}
    for name in (*_KERNELS, *(f"{name}_" for name in _KERNELS)):
        wrappers[name] = watched(getattr(torch._VF, name), _dropping, DropoutApplied)
        _register_builtin(wrappers[name], f"aten::{name}")
    return wrappers
