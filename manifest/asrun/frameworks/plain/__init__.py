"""A loop with no framework, which is known only through torch."""

from types import ModuleType
from typing import Any

from asrun.capture import model_calls, named_files
from asrun.capture.authors import origin_of_call
from asrun.frameworks.plain import steps
from asrun.instrument import compiling
from asrun.instrument.evidence import record_effective
from asrun.instrument.patch import caller, is_inner_call, wrap
from asrun.instrument.registry import Framework, Hook
from asrun.probes.files import touched_files
from asrun.recorder import journal
from asrun.recorder.setting_request import request
from asrun_schema.probe_evidence.base import ARGUMENTS, STEPS
from asrun_schema.probe_evidence.compute import Graph
from asrun_schema.probe_evidence.inputs import FileWritten
from asrun_schema.probe_evidence.optimizer import LossScaler


def _install(torch: ModuleType) -> None:
    wrap(torch, "compile", _compiling, ARGUMENTS)
    wrap(torch, "save", _saving, FileWritten)


def _saving(obj: Any, f: Any = None, *_: Any, **__: Any) -> None:
    named_files.writing(f)
    touched_files.note(f, written=True)
    journal.write_held()


def _compiling(model: Any = None, *_: Any, **options: Any) -> None:
    if hasattr(model, "named_parameters") and not options.get("disable"):
        backend = options.get("backend") or "inductor"
        record_effective(
            "torch_compile_backend", backend if isinstance(backend, str) else "custom", "torch.compile"
        )
        record_effective("torch_compile_mode", options.get("mode") or "default", "torch.compile")
        if not is_inner_call(caller()):
            model_calls.add(model, request("torch_compile", True, "torch.compile()", origin_of_call()))


FRAMEWORK = Framework(
    name="plain",
    versions={"torch": ">=2.4,<3"},
    hooks=[
        Hook("torch", _install, [ARGUMENTS]),
        Hook("torch", steps.watch_backward, [Graph]),
        Hook("torch.amp.grad_scaler", steps.watch_scaler, [LossScaler]),
        *compiling.HOOKS,
        Hook("torch.optim.optimizer", steps.install, [STEPS]),
    ],
    model_requests=lambda training, model: model_calls.requests_of(model),
    at_exit=steps.end_at_exit,
)
