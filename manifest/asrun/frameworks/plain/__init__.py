"""A loop with no framework, which is known only through torch."""

from types import ModuleType
from typing import Any

from asrun.capture import model_calls, named_files
from asrun.frameworks.plain import steps
from asrun.instrument import compiling
from asrun.instrument.evidence import record_effective
from asrun.instrument.patch import caller, is_users, wrap
from asrun.instrument.registry import Framework, Hook
from asrun.probes.files import touched_files
from asrun.recorder import journal
from asrun.recorder.setting_request import request


def _install(torch: ModuleType) -> None:
    wrap(torch, "compile", _compiling, "arguments")
    wrap(torch, "save", _saving, "written")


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
        if is_users(caller()):
            model_calls.add(model, request("torch_compile", True, "torch.compile()"))


FRAMEWORK = Framework(
    name="plain",
    versions={"torch": ">=2.4,<3"},
    hooks=[
        Hook("torch", _install, "arguments"),
        Hook("torch", steps.watch_backward, "graph"),
        Hook("torch.amp.grad_scaler", steps.watch_scaler, "loss_scaler"),
        *compiling.HOOKS,
        Hook("torch.optim.optimizer", steps.install, "steps"),
    ],
    model_requests=lambda training, model: model_calls.requests_of(model),
    at_exit=steps.end_at_exit,
)
