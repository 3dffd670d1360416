"""Adapts transformers: its Trainer, its arguments, `from_pretrained`, `generate` and chat templates."""

from types import ModuleType

from asrun.capture import config_objects
from asrun.frameworks.transformers import generation
from asrun.frameworks.transformers.pretrained import PretrainedLoads
from asrun.frameworks.transformers.processors import Processors
from asrun.frameworks.transformers.reference import References
from asrun.frameworks.transformers.trainer import Trainers
from asrun.instrument.registry import Framework, Hook
from asrun.instrument.session import SESSION
from asrun.probes.tokens.templates import TemplateRenderer
from asrun_schema.probe_evidence.base import ARGUMENTS
from asrun_schema.probe_evidence.training import Ability


def _install_arguments(module: ModuleType) -> None:
    config_objects.capture(module.TrainingArguments, searches=["_hp_search_setup"])


FRAMEWORK = Framework(
    name="transformers",
    versions={"transformers": ">=4.57,<6"},
    hooks=[
        *SESSION.watcher(TemplateRenderer).hooks(),
        Hook("transformers.training_args", _install_arguments, [ARGUMENTS]),
        *SESSION.watcher(PretrainedLoads).hooks(),
        *SESSION.watcher(Processors).hooks(),
        Hook("transformers.generation.utils", generation.install, generation.EVIDENCE),
        *SESSION.watcher(Trainers).hooks(),
    ],
    abilities=[
        Ability.COUNTS_STEPS,
        Ability.OWNS_SCHEDULE,
        Ability.APPLIES_DEFAULTS,
        Ability.REPORTS_EARLY_STOP,
        Ability.REPORTS_EVENTS,
        Ability.STEPS_OVERRIDE_EPOCHS,
        Ability.RESUMES_DATA,
        Ability.LOSS_FROM_LABELS,
    ],
    model_requests=SESSION.watcher(PretrainedLoads).requests_of,
    at_exit=SESSION.watcher(References).at_exit,
)
