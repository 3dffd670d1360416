"""Whether LoRA was used at all."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from asrun_schema.manifest import Field, Paired
from asrun_schema.probe_evidence.adapter import Adapter, NoPeftLora
from asrun_schema.probe_evidence.base import IN_FORCE
from asrun_schema.probe_evidence.optimizer import Optimizer
from asrun_schema.probe_evidence.weights import Weights
from asrun_schema.values import unpack
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.context import probes
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.settings.comparisons import canonical
from asrun_verify.settings.tuning_keys import lora_switch, may_choose_another_method, shapes_new_lora
from asrun_verify.values.wording import counted

_NEXT_STEP = (
    "Find what decides on the adapter, such as `use_peft` or arguments saved with the base model. If no "
    "LoRA is meant, remove its keys or switch it off in the config."
)


class Presence(NamedTuple):
    trained: bool
    observed: str
    wanted: bool = True


def _typed(sources: Sources) -> list[tuple[Field, Any]]:
    """Not PEFT's own config: that describes an adapter which exists, perhaps only to be used frozen."""
    fields = (each for each in sources.subject.fields if each.origin != "default")
    return [(each, unpack(each.value)) for each in fields if each.source.where != "LoraConfig"]


def _presence(sources: Sources) -> Presence:
    """Known only at the end: a training may add its adapter after some steps."""
    if sources.subject.files is None:
        probes.ending(sources)
    if probes.maybe(sources, Adapter):
        layers = probes.latest(sources, Adapter).modules.values()
        if training := sum(layer.get("trains", True) for layer in layers):
            return Presence(True, f"{counted(training, 'LoRA layer')} in training")
        found = Presence(False, f"{counted(len(layers), 'LoRA layer')}, all frozen")
    else:
        if not probes.maybe(sources, NoPeftLora):
            trouble = sources.subject.record.trouble(NoPeftLora.name)
            raise Unobserved(trouble or "the trained model's layers were not seen")
        others = probes.every(sources, NoPeftLora)
        if pairs := max(each.pairs for each in others):
            return Presence(True, f"{counted(pairs, 'pair')} of low-rank matrices in training")
        if doubt := next((each.doubt for each in others if each.doubt), None):
            raise Unobserved(doubt)
        found = Presence(False, f"no adapter: {counted(others[-1].trainable, 'tensor')} of the model trained")
    for other in sources.subject.siblings:
        if Adapter.name in other.seen or any(
            one.value.get("pairs") for one in other.seen.get(NoPeftLora.name, [])
        ):
            raise Unobserved("another training of the same command had the adapter")
    return found


def _is_new(sources: Sources) -> bool:
    layers = [layer for adapter in probes.maybe(sources, Adapter) for layer in adapter.modules.values()]
    return any(layer.get("b_zero") for layer in layers)


def _has_the_rest(sources: Sources, method: Any) -> bool:
    if method == "qlora":
        return any(one.value for one in sources.subject.record.seen.get(IN_FORCE + "quantization_bit", []))
    reports = probes.maybe(sources, Weights) if method == "freeze" else []
    return any("t" not in each.role and not each.moved for report in reports for each in report.tensors)


def _ranks_in_optimizers(sources: Sources) -> set[str]:
    groups = (group for optimizer in probes.maybe(sources, Optimizer) for group in optimizer.groups)
    return {repr(value) for group in groups for key, value in group.options.items() if "rank" in key}


class LoraSwitch(Check[Presence], frozen=True):
    """LoRA layers trained if, and only if, a key such as `use_peft` or `finetuning_type` asks for them.

    Besides PEFT's layers, a pair of thin matrices counts that trains beside a frozen one or starts at zero.
    """

    id = "lora_switch"
    rules_out = "A whole model that was tuned in place of an adapter, or the reverse."
    cannot_see = "Other kinds of adapter, and what DoRA adds to LoRA."
    next_step = _NEXT_STEP

    def gather(self, sources: Sources) -> Presence:
        wanted = lora_switch(sources.field.name, sources.request)
        if wanted is None or sources.field.origin == "default":
            raise NotApplicable("nothing is configured")
        found = _presence(sources)._replace(wanted=wanted)
        switches = {lora_switch(each.name, value) for each, value in _typed(sources)}
        if found.trained != wanted and (not wanted) in switches:
            raise Unobserved(f"{found.observed}, as another key asks")
        if found.trained and not wanted and (sources.request is None or not _is_new(sources)):
            raise Unobserved(f"{found.observed}, which may have come with the model")
        method = "qlora" if "qlora" in sources.field.name else canonical(sources.request)
        if method not in (True, False, None, "lora", "full") and not _has_the_rest(sources, method):
            sources.gap = "this method is more than the presence or absence of LoRA"
        return found

    def judge(self, request: Any, evidence: Presence) -> Outcome:
        return Outcome(evidence.trained == evidence.wanted, evidence.observed)

    def failures(self, request: Any, evidence: Presence) -> Iterable[Failure]:
        yield Failure("the other kind of tuning", request, evidence._replace(trained=not evidence.trained))


class LoraUnused(Check[Presence], frozen=True):
    """A run that was given LoRA's options trained an adapter, unless a key of its own switches LoRA off.

    One key is blamed for all: the switch if there is one, or else the rank.
    """

    id = "lora_unused"
    guard = True
    rules_out = "LoRA's options beside a switch that was forgotten, so that the whole model was tuned."
    cannot_see = "Whether the option itself took effect."
    next_step = _NEXT_STEP

    def gather(self, sources: Sources) -> Presence:
        typed = _typed(sources)
        options = [each for each, value in typed if shapes_new_lora(each.name, value) and self._guards(each)]
        if sources.field.name not in (each.name for each in options):
            raise NotApplicable("it asks for no new adapter")
        found = _presence(sources)
        if not found.trained:
            for each, value in typed:
                no_rank = each.setting == "lora.r" and isinstance(value, int) and value <= 0
                if (
                    no_rank
                    or lora_switch(each.name, value) is not None
                    or may_choose_another_method(each.name, value)
                ):
                    raise Unobserved(f"{found.observed}; {each.name} decides on that")
            if _ranks_in_optimizers(sources) & {repr(unpack(each.value)) for each in options}:
                raise Unobserved(
                    f"{found.observed}, by an optimizer that was given this rank, as GaLore's is"
                )
            first = min(options, key=lambda each: (each.setting != "lora.r", each.setting is None))
            if first.name != sources.field.name:
                raise Unobserved(f"{found.observed}; see {first.name}")
        return found

    def _guards(self, field: Field) -> bool:
        return isinstance(field.pairing, Paired) and any(ref.id == self.id for ref in field.pairing.checks)

    def judge(self, request: Any, evidence: Presence) -> Outcome:
        return Outcome(evidence.trained, evidence.observed)
