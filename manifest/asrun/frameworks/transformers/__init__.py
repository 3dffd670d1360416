"""transformers: its Trainer, its arguments, `from_pretrained`, `generate` and chat templates."""

from types import ModuleType

from asrun.capture import config_objects
from asrun.frameworks.transformers import generation, pretrained, trainer
from asrun.instrument.registry import Framework, Hook
from asrun.probes.tokens import templates
from asrun_schema.probe_evidence.base import ARGUMENTS, STEPS
from asrun_schema.probe_evidence.tokens import Template
from asrun_schema.probe_evidence.training import Ability
from asrun_schema.probe_evidence.weights import BaseMatch


def _install_arguments(module: ModuleType) -> None:
    config_objects.capture(module.TrainingArguments)


FRAMEWORK = Framework(
    name="transformers",
    versions={"transformers": ">=4.57,<6"},
    hooks=[
        Hook("transformers.utils.chat_template_utils", templates.install, [Template]),
        Hook("transformers.training_args", _install_arguments, [ARGUMENTS]),
        Hook("transformers.modeling_utils", pretrained.install_models, [BaseMatch]),
        Hook("transformers.models.auto.auto_factory", pretrained.install_auto, [BaseMatch]),
        Hook("transformers.tokenization_utils_base", pretrained.install_tokenizers, [BaseMatch]),
        Hook("transformers.generation.utils", generation.install, generation.EVIDENCE),
        Hook("transformers.trainer", trainer.install, [STEPS]),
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
    model_requests=pretrained.requests_of,
)
