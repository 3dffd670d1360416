"""Decides whether a live model can be run without the script being able to tell, and runs it that way."""

import io
import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from asrun.recorder.user_code import Owner, owner_of
from asrun_verify.errors import Unobserved

_HOOKS_THAT_KEEP_NOTHING = ("transformers", "peft", "accelerate", "trl", "unsloth", "llamafactory", "asrun")
"""The libraries whose forward hooks only change a module's inputs or outputs. Another's may count or log."""
_SHARDING_ENGINES = ("torch.distributed", "deepspeed")
_LARGEST_BUFFER_KEPT = 1 << 20


def require_harmless(model: Any) -> None:
    """Raise `Unobserved`, with the reason, unless a forward pass would have no effect outside the model."""
    modules, parameters = list(model.modules()), list(model.parameters())
    is_a_shard = any(p.is_meta or not p.numel() or hasattr(p, "_local_tensor") for p in parameters)
    if is_a_shard or any(type(module).__module__.startswith(_SHARDING_ENGINES) for module in modules):
        raise Unobserved("the model was sharded or offloaded")
    if any(_is_users(each) for module in modules for each in (type(module).forward, module.forward)):
        raise Unobserved("the model runs code of your own")
    everywhere = torch.nn.modules.module
    hooks = [everywhere._global_forward_hooks, everywhere._global_forward_pre_hooks]
    hooks += [each for module in modules for each in (module._forward_hooks, module._forward_pre_hooks)]
    homes = (str(getattr(_function_of(hook), "__module__", "")) for each in hooks for hook in each.values())
    if not all(home.startswith(_HOOKS_THAT_KEEP_NOTHING) for home in homes):
        raise Unobserved("the model has forward hooks, which would have seen the fixed inputs")
    if any(torch.is_autocast_enabled(kind) for kind in {p.device.type for p in parameters}):
        raise Unobserved("the model was saved under autocast, whose cache a forward pass would have filled")


def _function_of(called: Any) -> Any:
    return _function_of(called.func) if isinstance(called, partial) else called


def _is_users(called: Any) -> bool:
    code = getattr(_function_of(called), "__code__", None)
    return code is not None and owner_of(code.co_filename) in (Owner.USER, Owner.NO_FILE)


class _NoCollectives(TorchDispatchMode):  # type: ignore[misc]
    """Refuses a collective before it begins. The other ranks would never join it."""

    def __torch_dispatch__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise Unobserved("the model's forward pass needs the other ranks")
        return func(*args, **kwargs or {})


@contextmanager
def unnoticed(model: Any) -> Iterator[None]:
    """Let the block run a model and load another, and then put back whatever that may have changed."""
    devices = {p.device for p in model.parameters() if p.device.type != "cpu"}
    with ExitStack() as stack:
        stack.enter_context(_state_kept(model))
        stack.enter_context(_silence())
        kind = next((device.type for device in devices), "cuda")
        stack.enter_context(torch.random.fork_rng(list(devices), device_type=kind))
        if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            stack.enter_context(_NoCollectives())
        yield


@contextmanager
def _state_kept(model: Any) -> Iterator[None]:
    """Put back each module's attributes and buffers, and which parameters are trained."""
    tables = [table for module in model.modules() for table in (vars(module), module._buffers)]
    contents = [dict(table) for table in tables]
    trained = [(p, p.requires_grad) for p in model.parameters()]
    buffers = [(b, b.clone()) for b in model.buffers() if b.numel() <= _LARGEST_BUFFER_KEPT]
    try:
        yield
    finally:
        for table, content in zip(tables, contents, strict=True):
            table.update(content)
            for added in table.keys() - content.keys():
                del table[added]
        for parameter, requires_grad in trained:
            parameter.requires_grad = requires_grad
        for buffer, values in buffers:
            if not torch.equal(buffer, values):
                buffer.data.copy_(values)


@contextmanager
def _silence() -> Iterator[None]:
    """Hide the progress bars, logs and warnings of the libraries."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)
