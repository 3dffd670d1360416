"""Attaches the probes and the frameworks' adapters to each library as it is imported."""

import atexit
import os
import sys
from functools import partial
from importlib import import_module
from types import ModuleType

from asrun.probes import asked, files
from asrun.probes.patching import guarded
from asrun.recorder import imports, journal
from asrun.recorder.spool import SpoolFolder

# By the module that defines what is wrapped: who wraps it, and the evidence that is lost if that fails.
_HOOKS = {
    "argparse": ("integrations.parsers:install", "flags"),
    "torch": ("integrations.plain:install", "seed saved kept"),
    "torch.optim.optimizer": ("probes.stepping:install", "steps"),
    "torch.optim.lr_scheduler": ("probes.schedulers:install", "ending"),
    "torch.utils.data.dataloader": ("probes.loaders:install", "loader"),
    "torch.utils.checkpoint": ("probes.graphs:install_checkpoint", "graph"),
    "safetensors.torch": ("probes.saving:install_safetensors", "saved"),
    "datasets.arrow_dataset": ("probes.encoding:install", "cache_hit"),
    "datasets.builder": ("probes.encoding:install_builder", "read"),
    "transformers.utils.chat_template_utils": ("probes.templates:install", "template"),
    "transformers.training_args": ("integrations.arguments:install_training", "arguments"),
    "transformers.modeling_utils": ("integrations.pretrained:install_models", "loaded"),
    "transformers.models.auto.auto_factory": ("integrations.pretrained:install_auto", "loaded"),
    "transformers.tokenization_utils_base": ("integrations.pretrained:install_tokenizers", "loaded"),
    "transformers.generation.utils": ("integrations.generation:install", "in_force"),
    "transformers.trainer": ("integrations.trainer:install", "steps"),
    "trl.trainer.sft_trainer": ("integrations.trl:install_sft", "prepared"),
    "peft.config": ("integrations.arguments:install_peft", "arguments"),
    "peft.peft_model": ("integrations.peft:install", "saved"),
    "peft.tuners.tuners_utils": ("integrations.peft:install_tuners", "weights"),
    "lightning.pytorch.trainer.trainer": ("integrations.lightning:install", "steps"),
    "pytorch_lightning.trainer.trainer": ("integrations.lightning:install", "steps"),
}
_installed = False


def install(part: SpoolFolder) -> None:
    """Imports none of the libraries itself."""
    global _installed
    imports.watch(part.launcher)
    if part.launcher.config and asked.add_config(part.launcher.config):
        files.watch(asked.named_files())
    if _installed:
        return
    _installed = True
    for name, (target, evidence) in _HOOKS.items():
        imports.WATCHER.after_import[name] = attach = partial(_attach, target, evidence)
        if name in sys.modules:
            attach(sys.modules[name])
    atexit.register(finish, os.getpid())


def _attach(target: str, evidence: str, module: ModuleType) -> None:
    with guarded(evidence):
        path, _, function = target.partition(":")
        getattr(import_module(f"asrun.{path}"), function)(module)


def finish(pid: int) -> None:
    """A plain loop has no other end than that of its process."""
    if os.getpid() != pid or (log := journal.opened()) is None:
        return
    if "asrun.integrations.plain" in sys.modules:
        with guarded("ending"):
            sys.modules["asrun.integrations.plain"].end(raised=hasattr(sys, "last_value"))
    log.end()
