"""Records a few values of a few trained matrices during training, by which a saved model is recognised."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from asrun.instrument.evidence import emit
from asrun.instrument.probe import FIRST_STEPS, SAMPLE_EVERY, Moment, Probe, TrainingState
from asrun.instrument.tensors import is_whole, parameters_of
from asrun.probes.weights.parameters import tracker_of
from asrun_schema.probe_evidence.weights import Overwritten, WeightTrail
from asrun_verify.artifacts.fingerprint import few_positions

_WHERE = "the model's parameters"


def _plain(values: Any) -> list[float]:
    """Turn float32 values into Python floats of nine digits, which is enough to hold them exactly."""
    values = memoryview(values).cast("f") if type(values) is bytes else values
    return [float(f"{value:.9g}") for value in values.tolist()]


class _Window:
    """Reads a few evenly spaced values of a parameter.

    On the host it keeps a view, since reading through that needs no call of torch. On a device it does not,
    because a view would hold the memory of a model that is moved away. It avoids `Tensor.numpy`, which would
    forbid resizing the parameter's storage from then on.
    """

    __slots__ = ("_parameter", "_size", "_step", "address", "data_ptr", "read")

    def __init__(self, parameter: Any) -> None:
        self._parameter, self._size = parameter, parameter.numel()
        self._step = few_positions(self._size).step
        self.address, self.data_ptr = -1, parameter.data_ptr
        self.read: Callable[[], bytes] = bytes
        """This reads the view, while the data is at `address`. Bytes cost far less to keep than floats."""

    def is_readable(self) -> bool:
        """Tell whether the parameter still has its size and its memory, which offloading frees."""
        p = self._parameter
        return is_whole(p) and p.numel() == self._size and bool(p.untyped_storage().nbytes())

    def copy(self) -> Any:
        p, step = self._parameter, self._step
        values = p.detach().reshape(-1)
        if p.is_cpu and p.is_contiguous() and p.dtype == torch.float32 and len(values):
            self.address, self.read = p.data_ptr(), np.from_dlpack(values).data[::step].tobytes
        return values[::step].clone()


def _tensor(copy: Any) -> Any:
    return torch.frombuffer(bytearray(copy), dtype=torch.float32) if type(copy) is bytes else copy


class TrailProbe(Probe):
    """Copies the values after every update, since any may be the last, and waits for them only rarely."""

    evidence = (WeightTrail, Overwritten)

    def __init__(self, training: TrainingState) -> None:
        super().__init__(training)
        self._names: list[str] = []
        self._windows: list[_Window] = []
        self._latest: list[Any] = []
        self._kept: list[tuple[int, list[Any]]] = []
        self._due, self._kept_at = 1, -1
        self._saved = self._edits_weights = self._overwritten = False

    def on_optimizer(self, optimizer: Any) -> None:
        if self._names or not (tracker := tracker_of(self.training)):
            return
        held = set(map(id, parameters_of(optimizer)))
        trained = {name: p for name, p in tracker.parameters.items() if p.requires_grad and id(p) in held}
        # Most rows of an embedding stay, and reading a strided tensor would copy it.
        ranks = {
            n: (p.is_contiguous(), p.ndim > 1, p.grad is not None, "emb" not in n) for n, p in trained.items()
        }
        if names := [name for name, rank in ranks.items() if rank == max(ranks.values())]:
            self._names = [*dict.fromkeys([names[0], names[len(names) // 2], names[-1]])]
            self._windows = [_Window(trained[name]) for name in self._names]
            tracker.on_release.append(self._windows.clear)
            self.after_update(optimizer)
            self._keep()

    def on_save(self) -> None:
        self._saved = True
        self.training.send_again(self.on_update)

    def on_update(self, optimizer: Any) -> None:
        """Report weights that were overwritten between a save and the next update.

        A script that edits its weights after ordinary steps too, as by clamping, does so by design.
        """
        saved, self._saved, steps = self._saved, False, self.training.steps
        if steps >= FIRST_STEPS:
            self.training.stop_sending(self.on_update)
        if (saved or 0 < steps < FIRST_STEPS) and not (self._edits_weights or self._overwritten):
            pairs = zip(self._windows, self._latest, strict=False)
            if any(_differ(window.copy(), then) for window, then in pairs):
                self._edits_weights, self._overwritten = not saved, saved
                if saved:
                    emit(Overwritten(self.training.log.steps_done), _WHERE)

    def after_update(self, optimizer: Any) -> None:
        if self.training.steps >= self._due:
            self._keep_due()
        if self._windows:
            latest = []
            for window in self._windows:  # A comprehension would be one more call in every step.
                latest.append(window.read() if window.data_ptr() == window.address else window.copy())
            self._latest = latest

    def _keep_due(self) -> None:
        steps = self.training.steps
        self._due = steps + min(SAMPLE_EVERY, max(1, steps // 4))
        self._keep()

    def on_report(self, moment: Moment) -> None:
        if self.training.steps >= self._due:
            self._keep_due()
        for step, kept in self._kept:
            emit(WeightTrail(step, dict(zip(self._names, map(_plain, kept), strict=True))), _WHERE)
        self._kept = []

    def on_final_weights(self) -> None:
        self._keep()
        self.on_report(Moment.LAST)

    def replaced(self) -> dict[str, list[float]]:
        """Give the present values of the matrices that are no longer as the last update left them."""
        if self._edits_weights:
            return {}
        found = {}
        for name, window, then in zip(self._names, self._windows, self._latest, strict=False):
            # A cast of the model is no change, so the earlier values are cast too.
            if window.is_readable() and _differ(_tensor(then).to(now := window.copy()), now.float()):
                found[name] = _plain(now)
        return found

    def values_of(self, name: str, copy: Any) -> list[float]:
        """Read a copy of the named matrix at the positions that are followed, if that matrix is."""
        return _plain(_Window(copy).copy()) if name in self._names and is_whole(copy) else []

    def _keep(self) -> None:
        if self._latest and self._kept_at != self.training.steps:
            self._kept_at = self.training.steps
            self._kept.append((self.training.log.steps_done, self._latest))


def _differ(now: Any, then: Any) -> bool:
    """Tell whether two samples differ by more than rounding.

    A schedule-free optimizer moves the weights for a save, and then moves them back.
    """
    now, then = _tensor(now), _tensor(then)
    return bool((now.to(then) - then).float().norm() > 4 * torch.finfo(then.dtype).eps * then.float().norm())
