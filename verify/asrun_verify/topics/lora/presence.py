"""Checks whether LoRA was used at all."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from asrun_schema.manifest import Field, Paired
from asrun_schema.probe_evidence.adapter import Adapter, NoPeftLora
from asrun_schema.probe_evidence.base import IN_FORCE
from asrun_schema.probe_evidence.optimizer import Optimizer
from asrun_schema.probe_evidence.weights import Weights
from asrun_schema.values import unpack
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.context import probes
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.settings.comparisons import canonical
from asrun_verify.settings.naming.related import SWITCHES_QLORA
from asrun_verify.settings.naming.tuning import lora_switch, may_choose_another_method, shapes_new_lora
from asrun_verify.values.wording import counted

_NEXT_STEP = (
    "Find what decides on the adapter, such as `use_peft` or arguments saved with the base model. If no "
    "LoRA is meant, remove its keys or switch it off in the config."
)


class TrainedLayers(NamedTuple):
    """What the probes found in the model that trained: PEFT's LoRA layers, or what else trained."""

    key: str
    """The name of the key that is being judged, on which the meaning of its value depends."""
    layers: list[dict[str, Any]] | None
    """The facts of each of PEFT's LoRA layers. None if the model has no PEFT adapter."""
    pairs: int = 0
    """The number of pairs of thin matrices that trained, as in LoRA that is written by hand."""
    trainable: int = 0
    """The number of tensors that trained in a model with no PEFT adapter."""

    def lora_in_training(self) -> int:
        """Count the LoRA layers that trained, be they PEFT's or written by hand."""
        return self.pairs if self.layers is None else sum(layer.get("trains", True) for layer in self.layers)

    def described(self) -> str:
        training = self.lora_in_training()
        if self.layers is not None and training:
            return f"{counted(training, 'LoRA layer')} in training"
        if self.layers is not None:
            return f"{counted(len(self.layers), 'LoRA layer')}, all frozen"
        if training:
            return f"{counted(training, 'pair')} of low-rank matrices in training"
        return f"no adapter: {counted(self.trainable, 'tensor')} of the model trained"


def _user_set(sources: Sources) -> list[Field]:
    """List the fields that the user set.

    PEFT's own config is left out: it describes an adapter which exists, perhaps only to be used frozen.
    """
    fields = sources.context.fields
    return [each for each in fields if each.origin != "default" and each.source.where != "LoraConfig"]


def _trained_layers(sources: Sources) -> TrainedLayers:
    """Return what trained, once the launch has ended: a training may add its adapter after some steps."""
    if sources.context.files is None:
        probes.ending(sources)
    if probes.maybe(sources, Adapter):
        return TrainedLayers(sources.field.name, list(probes.latest(sources, Adapter).modules.values()))
    if not probes.maybe(sources, NoPeftLora):
        trouble = sources.context.record.trouble(NoPeftLora.name)
        raise Unobserved(trouble or "the trained model's layers were not seen")
    looks = probes.every(sources, NoPeftLora)
    pairs = max(each.pairs for each in looks)
    if not pairs and (doubt := next((each.doubt for each in looks if each.doubt), None)):
        raise Unobserved(doubt)
    return TrainedLayers(sources.field.name, None, pairs, looks[-1].trainable)


def _shows_the_rest_of(sources: Sources, method: Any) -> bool:
    """Tell whether the run shows what QLoRA or `freeze` means besides the presence or absence of LoRA."""
    if method == "qlora":
        return any(one.value for one in sources.context.record.seen.get(IN_FORCE + "quantization_bit", []))
    reports = probes.maybe(sources, Weights) if method == "freeze" else []
    return any("t" not in each.role and not each.moved for report in reports for each in report.tensors)


def _another_training_had_the_adapter(judged: Judged[TrainedLayers]) -> None:
    if judged.evidence.lora_in_training():
        return
    for other in judged.sources.context.siblings:
        by_hand = any(one.value.get("pairs") for one in other.seen.get(NoPeftLora.name, []))
        if Adapter.name in other.seen or by_hand:
            raise Unobserved("another training of the same command had the adapter")


def _another_switch_disagrees(judged: Judged[TrainedLayers]) -> None:
    switches = {lora_switch(each.name, unpack(each.value)) for each in _user_set(judged.sources)}
    if bool(judged.evidence.lora_in_training()) in switches:
        raise Unobserved(f"{judged.outcome.observed}, as another key asks")


def _adapter_may_have_come_with_the_model(judged: Judged[TrainedLayers]) -> None:
    """Abstain on an unwanted adapter, unless it began at zero and the key plainly turns LoRA off."""
    adapters = probes.maybe(judged.sources, Adapter)
    is_new = any(layer.get("b_zero") for adapter in adapters for layer in adapter.modules.values())
    if judged.evidence.lora_in_training() and (judged.sources.request is None or not is_new):
        raise Unobserved(f"{judged.outcome.observed}, which may have come with the model")


class LoraSwitch(Check[TrainedLayers], frozen=True):
    """LoRA layers trained if, and only if, a key such as `use_peft` or `finetuning_type` asks for them.

    Besides PEFT's layers, a pair of thin matrices counts that trains beside a frozen one or starts at zero.
    """

    id = "lora_switch"
    rules_out = "A whole model that was tuned in place of an adapter, or the reverse."
    cannot_see = "Other kinds of adapter, and what DoRA adds to LoRA."
    next_step = _NEXT_STEP
    excuses = (
        _another_training_had_the_adapter,
        _another_switch_disagrees,
        _adapter_may_have_come_with_the_model,
    )
    doubts = (_another_training_had_the_adapter,)

    def gather(self, sources: Sources) -> TrainedLayers:
        if lora_switch(sources.field.name, sources.request) is None or sources.field.origin == "default":
            raise NotApplicable("nothing is configured")
        found = _trained_layers(sources)
        method = "qlora" if SWITCHES_QLORA.search(sources.field.name) else canonical(sources.request)
        if method not in (True, False, None, "lora", "full") and not _shows_the_rest_of(sources, method):
            sources.gap = "this method is more than the presence or absence of LoRA"
        return found

    def judge(self, request: Any, evidence: TrainedLayers) -> Outcome:
        wanted = lora_switch(evidence.key, request)
        return Outcome(bool(evidence.lora_in_training()) == wanted, evidence.described())

    def failures(self, request: Any, evidence: TrainedLayers) -> Iterable[Failure]:
        if lora_switch(evidence.key, request):
            yield Failure(
                "a run that tuned the whole model", request, TrainedLayers(evidence.key, None, 0, 1)
            )
        else:
            new_layer = {"trains": True, "b_zero": True}
            yield Failure("a run that trained an adapter", request, TrainedLayers(evidence.key, [new_layer]))


def _options_of_new_lora(sources: Sources) -> list[Field]:
    """List the user-set options that make sense only for a new adapter, and that `lora_unused` guards."""
    return [
        each
        for each in _user_set(sources)
        if shapes_new_lora(each.name, unpack(each.value))
        and isinstance(each.pairing, Paired)
        and any(ref.id == LoraUnused.id for ref in each.pairing.checks)
    ]


def _another_key_decides_on_lora(judged: Judged[TrainedLayers]) -> None:
    for each in _user_set(judged.sources):
        value = unpack(each.value)
        no_rank = each.setting == "lora.r" and isinstance(value, int) and value <= 0
        if (
            no_rank
            or lora_switch(each.name, value) is not None
            or may_choose_another_method(each.name, value)
        ):
            raise Unobserved(f"{judged.outcome.observed}; {each.name} decides on that")


def _rank_went_to_an_optimizer(judged: Judged[TrainedLayers]) -> None:
    groups = (group for optimizer in probes.maybe(judged.sources, Optimizer) for group in optimizer.groups)
    ranks = {repr(value) for group in groups for key, value in group.options.items() if "rank" in key}
    if ranks & {repr(unpack(each.value)) for each in _options_of_new_lora(judged.sources)}:
        raise Unobserved(
            f"{judged.outcome.observed}, by an optimizer that was given this rank, as GaLore's is"
        )


def _another_option_takes_the_blame(judged: Judged[TrainedLayers]) -> None:
    """Abstain on all the options but one, which is the rank if that was set."""
    options = _options_of_new_lora(judged.sources)
    first = min(options, key=lambda each: (each.setting != "lora.r", each.setting is None))
    if first.name != judged.sources.field.name:
        raise Unobserved(f"{judged.outcome.observed}; see {first.name}")


class LoraUnused(Check[TrainedLayers], frozen=True):
    """A run that was given LoRA's options trained an adapter, unless a key of its own switches LoRA off.

    One key is blamed for all: the switch if there is one, or else the rank.
    """

    id = "lora_unused"
    guard = True
    rules_out = "LoRA's options beside a switch that was forgotten, so that the whole model was tuned."
    cannot_see = "Whether the option itself took effect."
    next_step = _NEXT_STEP
    excuses = (
        _another_training_had_the_adapter,
        _another_key_decides_on_lora,
        _rank_went_to_an_optimizer,
        _another_option_takes_the_blame,
    )

    def gather(self, sources: Sources) -> TrainedLayers:
        if sources.field.name not in (each.name for each in _options_of_new_lora(sources)):
            raise NotApplicable("it asks for no new adapter")
        return _trained_layers(sources)

    def judge(self, request: Any, evidence: TrainedLayers) -> Outcome:
        return Outcome(bool(evidence.lora_in_training()), evidence.described())
