"""The adapter for a loop with no framework, which asrun sees only through torch."""

from types import ModuleType
from typing import Any

from asrun.capture import model_calls
from asrun.capture.authors import origin_of_call
from asrun.frameworks.plain.steps import StepHooks
from asrun.instrument import compiling
from asrun.instrument.evidence import record_effective
from asrun.instrument.patch import caller, is_inner_call, wrap
from asrun.instrument.registry import Framework, Hook
from asrun.instrument.session import SESSION
from asrun.probes.files import touched_files
from asrun.recorder import journal
from asrun.recorder.setting_request import request
from asrun_schema.probe_evidence.base import ARGUMENTS
from asrun_schema.probe_evidence.inputs import FileWritten


def _install(torch: ModuleType) -> None:
    wrap(torch, "compile", _compiling, ARGUMENTS)
    wrap(torch, "save", _saving, FileWritten)


def _saving(obj: Any, f: Any = None, *_: Any, **__: Any) -> None:
    touched_files.note(f, written=True)
    journal.write_held()  # torch opens the file itself, so `HeldRows` does not hear of it.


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
    hooks=[Hook("torch", _install, [ARGUMENTS]), *compiling.HOOKS, *SESSION.watcher(StepHooks).hooks()],
    model_requests=lambda training, model: model_calls.requests_of(model),
    at_exit=SESSION.watcher(StepHooks).end_at_exit,
)
