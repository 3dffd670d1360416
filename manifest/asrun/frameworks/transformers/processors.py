"""Works out which chat template a training is configured with, where there are several.

A processor, as of a vision-language model, has a template of its own beside its tokenizer's. Either may be a
mapping of templates by name, of which conversations with tools get another than the default.
"""

import weakref
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from asrun.instrument.patch import Watch, wrap
from asrun.instrument.registry import Hook
from asrun.instrument.session import SESSION, Watcher
from asrun.probes.tokens.templates import TemplateRenderer
from asrun_schema.probe_evidence.tokens import Template

if TYPE_CHECKING:
    from asrun.instrument.probe import TrainingState


class _BuiltProcessor(NamedTuple):
    """Holds a processor, with the template that it and its tokenizer had when it was built."""

    processor: weakref.ref[Any]
    template: Any
    tokenizers_template: Any


class Processors(Watcher):
    """Keeps the templates that each processor came with, to tell which of them the script replaced."""

    def __init__(self) -> None:
        self._built: list[_BuiltProcessor] = []

    def hooks(self) -> list[Hook]:
        return [Hook("transformers.processing_utils", self._install, [Template])]

    def template_of(self, training: "TrainingState") -> str | None:
        """Return the training's template. The other named ones beside it are recorded as its equals."""
        renderer, template = SESSION.watcher(TemplateRenderer), _template(self._holder(training))
        if not isinstance(template, dict):
            return template if isinstance(template, str) else None
        texts = sorted(template.values(), key=lambda text: text != template.get("default"))
        for text in texts:
            renderer.report(text, "named")
        return next(filter(renderer.was_rendered, texts), next(iter(texts), None))

    def _holder(self, training: "TrainingState") -> Any:
        """Choose between the tokenizer and its processor: the one that the script changed, or else uses."""
        tokenizer, given = training.tokenizer, training.processor()
        for built in reversed(self._built):
            if (processor := built.processor()) is None or vars(processor).get("tokenizer") is not tokenizer:
                continue
            own, tokenizers = _template(processor), _template(tokenizer)
            if not own or (own == built.template and tokenizers != built.tokenizers_template):
                return tokenizer
            was_rendered = SESSION.watcher(TemplateRenderer).was_rendered
            is_used = processor is given or own != built.template or was_rendered(own) or not tokenizers
            return processor if is_used else tokenizer
        return given if given is not None and _template(given) else tokenizer

    def _install(self, module: ModuleType) -> None:
        wrap(module.ProcessorMixin, "__init__", self._building, Template)

    def _building(self, processor: Any, /, *_: Any, **__: Any) -> Watch:
        yield
        templates = _template(processor), _template(vars(processor).get("tokenizer"))
        alive = [each for each in self._built if each.processor() is not None]
        self._built = [*alive, _BuiltProcessor(weakref.ref(processor), *templates)]


def _template(holder: Any) -> Any:
    return getattr(holder, "__dict__", {}).get("chat_template")
