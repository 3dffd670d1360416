"""A loop with no framework, which is known only through torch."""

import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

from asrun.probes import loaders, randomness, saving, snapshots
from asrun.probes.asked import Ask, ask
from asrun.probes.patching import caller, in_force, is_users, wrap
from asrun_schema.probe_evidence import Ending

if TYPE_CHECKING:
    from asrun.probes.training import Training


def install(torch: ModuleType) -> None:
    randomness.install(torch)
    saving.install_torch(torch)
    snapshots.install(torch)
    wrap(torch, "compile", _compiling, "arguments")


def _compiling(model: Any = None, *_: Any, **options: Any) -> None:
    if hasattr(model, "named_parameters") and not options.get("disable"):
        from asrun.integrations import pretrained

        backend = options.get("backend") or "inductor"
        in_force("torch_compile_backend", backend if isinstance(backend, str) else "custom", "torch.compile")
        in_force("torch_compile_mode", options.get("mode") or "default", "torch.compile")
        if is_users(caller()):
            pretrained.called(model, ask("torch_compile", True, "torch.compile()"))


def model_asks(current: "Training", model: Any) -> list[Ask]:
    """What was asked of the model, its adapter and its tokenizer, under any framework."""
    from asrun.integrations import peft, pretrained

    if current.tokenizer is None and (tokenizer := pretrained.only_tokenizer()) is not None:
        current.use_tokenizer(tokenizer)
    initial = current.movement.initial() if current.movement and not current.log.steps_done else None
    return [
        *peft.asks(model),
        *pretrained.model_asks(model, initial),
        *pretrained.tokenizer_asks(current.tokenizer),
    ]


def begin(framework: str = "plain") -> "Training":
    from asrun.probes import training

    current = training.begin(framework)
    current.late_asks = lambda model: model_asks(current, model)
    return current


def feed(current: "Training") -> None:
    """A backward pass belongs to the batch that was fetched last, and its step began with that fetch."""
    if taken := loaders.take():
        source, batch, alone = taken
        batches = current.batches
        batches.mixed += not alone
        if (source, source.passes) != batches.pass_of:
            batches.epoch += 1
            batches.feed, batches.pass_of, source.trained = source, (source, source.passes), True
        current.feed(batch, source.fetched_at)


def end(raised: bool) -> None:
    training = sys.modules.get("asrun.probes.training")
    if training and (current := training.active()):
        whole = current.plan.framework == "plain" and not raised
        source = current.batches.feed
        cut_short = source is not None and source.exhausted < source.passes
        current.end(Ending(stopped_early=cut_short, epochs=current.batches.epoch or None) if whole else None)
