"""Decides when the trained model is run on the fixed inputs, for `manifest replay` to compare with.

That is only once its training has ended and it has been saved. Where it is not run, the reason is recorded,
and `replay` loads the saved files instead.
"""

import os
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, Any

from asrun.instrument.evidence import emit, evidence_missing, guarded, log
from asrun.instrument.session import SESSION, Watcher
from asrun.probes.files.saving import Saves
from asrun_schema.probe_evidence.replay import ReferenceOutputs
from asrun_verify.errors import Unobserved
from asrun_verify.record.file_roles import role_of

if TYPE_CHECKING:
    from asrun.instrument.training import Training


class References(Watcher):
    """Follows the calls of `save_pretrained` on the trained model, and takes its outputs after the last."""

    def __init__(self) -> None:
        self._training: weakref.ref[Training] | None = None
        self._saved: dict[Path, int] = {}
        """The step at which the model was last saved into each folder that is no checkpoint."""
        self._waiting: tuple[weakref.ref[Any], list[str]] | None = None
        """The model of a loop that had not ended when it was saved, and samples of its weights then."""
        self._is_taken = False
        SESSION.watcher(Saves).after_save_pretrained.append(self._after_save)

    def _after_save(self, training: "Training", model: Any, folder: Path) -> None:
        with guarded(ReferenceOutputs):
            folder = folder.resolve()
            is_final = not log().stamp.rank and role_of(f"{folder.name}/") != "checkpoint"
            if is_final and _shares_weights(model, training.model()):
                self._note(training, model, folder)

    def _note(self, training: "Training", model: Any, folder: Path) -> None:
        if self._training is None or self._training() is not training:
            self._training, self._saved, self._is_taken = weakref.ref(training), {}, False
        self._saved[folder] = training.steps
        if training.ended:
            self._take(training, model)
        else:
            self._waiting = weakref.ref(model), _samples(model)

    def at_exit(self) -> None:
        """Take the outputs of a plain loop's model, if it is still there and is as it was saved."""
        training = self._training() if self._training else None
        if training is None or training.log is not log() or not self._waiting:
            return
        model, samples = self._waiting[0](), self._waiting[1]
        if model is not None and _samples(model) == samples:
            os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # Python starts no thread while it exits.
            self._take(training, model)

    def _take(self, training: "Training", model: Any) -> None:
        from asrun.probes.tokens.fixed_inputs import FixedInputsProbe
        from asrun.reference.live import live_outputs

        if self._is_taken or (probe := training.find(FixedInputsProbe)) is None:
            return
        self._is_taken, self._waiting = True, None
        try:
            if set(self._saved.values()) != {training.steps}:
                raise Unobserved("the run saved the model at several steps")
            emit(live_outputs(model, probe.inputs, list(self._saved)), "the trained model")
        except Unobserved as reason:
            evidence_missing([ReferenceOutputs], str(reason))
        except Exception as error:  # Many models take other inputs, and that is no fault of the recorder.
            evidence_missing(
                [ReferenceOutputs], f"the model refused the fixed inputs ({type(error).__name__})"
            )


def _shares_weights(saved: Any, trained: Any) -> bool:
    return trained is not None and not {*map(id, saved.parameters())}.isdisjoint(
        map(id, trained.parameters())
    )


def _samples(model: Any) -> list[str]:
    from asrun.instrument.tensors import is_whole, samples_of

    return samples_of(p for p in model.parameters() if is_whole(p))
