"""Compares the model that an adapter, a setting or a run was meant for with the one that was used."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace

from asrun_schema.probe_evidence.adapter import Adapter
from asrun_schema.probe_evidence.weights import BaseMatch
from asrun_schema.values import unpack
from asrun_verify.checks import finality
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.checks.early import EarlyCheck
from asrun_verify.context import probes
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.settings.naming.tuning import starts_from_scratch
from asrun_verify.tensors import model_identity
from asrun_verify.tensors.model_identity import Checkpoint, Sameness, same_weights
from asrun_verify.tensors.trained_model import is_later_stage
from asrun_verify.values.wording import listed

Axis = Literal["architecture", "mixture", "size", "weights"]
SAME_SIZE = 0.05


class Bases(NamedTuple):
    """The model that a training began from, and the model that its result is applied to."""

    trained_on: Checkpoint
    target: Checkpoint


def _weights_cannot_be_compared(judged: Judged[Bases]) -> None:
    trained_on, target = judged.evidence
    same, why, _ = same_weights(trained_on, target)
    if same is None:
        raise Unobserved(f"it was trained on {trained_on.name} and is applied to {target.name}: {why}")


class ComparesBases(Check[Bases], frozen=True):
    """Agrees if the target has the weights that the training began from. A subclass gathers the two."""

    excuses = (_weights_cannot_be_compared,)

    def judge(self, request: Any, evidence: Bases) -> Outcome:
        same, why, _ = same_weights(evidence.trained_on, evidence.target)
        relation = "has the weights" if same else "does not have the weights"
        trained = f"that the training began from, recorded as {evidence.trained_on.name}"
        return Outcome(bool(same), f"{evidence.target.name} {relation} {trained} ({why})")

    def failures(self, request: Any, evidence: Bases) -> Iterable[Failure]:
        tensors = {name: [*row[:2], f"{row[2][:1]}-moved"] for name, row in evidence.target.tensors.items()}
        checksums = {
            name: replace(each, checksum="-", rounded="-") for name, each in evidence.target.checksums.items()
        }
        sibling = replace(evidence.target, tensors=tensors, checksums=checksums, artifact_id="0" * 64)
        yield Failure("other weights under the same names", request, evidence._replace(target=sibling))


def _only_samples_agree(judged: Judged[Bases]) -> None:
    if same_weights(*judged.evidence).is_sampled:
        judged.sources.gap = "the training has no checksum of some tensors that can be compared with these"


class SampledBaseOf(EarlyCheck[Bases], ComparesBases, frozen=True):
    """The configured folder holds, in a sample of each tensor, the weights that an adapter or a fine-tune
    was trained from."""

    id = "base_of"
    rules_out = "A merge into a sibling of the base, such as its instruction-tuned release."
    cannot_see = "Whether the merge was computed correctly, quantized tensors, and edits between the samples."
    next_step = "Merge into the very weights that the training loaded."

    def gather(self, sources: Sources) -> Bases:
        trained_on = self.taken(sources, Checkpoint)
        target = model_identity.of_field(sources.field, sources.context.record)
        if target is None:
            raise Unobserved(
                "the configured value is not a local folder, and a name does not identify weights"
            )
        return Bases(trained_on, target)


class BaseOf(SampledBaseOf, frozen=True):
    """The configured folder holds the weights that an adapter or a fine-tune was trained from.

    Use it for a merge, and for a merge back toward the base. The record of the training has a checksum of all
    of each tensor of its base, so names, sharding and a cast to bfloat16 do not count, and any edit does.
    """

    version = 2
    rules_out = (
        "A merge into a sibling of the base, such as its instruction-tuned release, or an edited copy."
    )
    cannot_see = "Whether the merge was computed correctly, and a base of which only samples were recorded."
    doubts = (_only_samples_agree,)

    def failures(self, request: Any, evidence: Bases) -> Iterable[Failure]:
        yield from super().failures(request, evidence)
        if same := model_identity.compare_weights(*evidence).same:
            checksums = evidence.trained_on.checksums
            edited = checksums | {name: replace(checksums[name], checksum="-", rounded="-") for name in same}
            other = replace(evidence.trained_on, checksums=edited, artifact_id=None)
            yield Failure("an edit between the samples", request, evidence._replace(trained_on=other))


class GivenBase(ComparesBases, frozen=True):
    """The model given with `--base` is the recorded base of `--adapter`, or else of the run itself."""

    id = "given_base"
    guard = True
    rules_out = "A merge that is numerically right, into another model than the adapter was trained on."
    cannot_see = "The base of an adapter that was not recorded."
    next_step = "Merge into, and verify against, the very weights that the training loaded."

    def gather(self, sources: Sources) -> Bases:
        elsewhere = sources.context.elsewhere
        if elsewhere.base is None:
            raise NotApplicable("no base was given")
        trained_on = model_identity.base_of(elsewhere.adapter or sources.files)
        sources.cite("--base")
        return Bases(trained_on, model_identity.of_directory(elsewhere.base, trained_on))


class BorrowedSetting(NamedTuple):
    """A setting from a recipe, with the model that it was written for and the one that it is used on."""

    setting: str
    written_for: Checkpoint
    used_on: Checkpoint


class Borrowed(EarlyCheck[BorrowedSetting], frozen=True):
    """Lists how the run's base differs from the checkpoint that a borrowed setting was written for.

    The axes are `architecture`, `mixture` (dense or mixture of experts), `size` and `weights`. A difference
    is a warning, and a contradiction on an axis in `same`.
    """

    id = "borrowed"
    guard = True
    rules_out = "A recipe's value that is taken as proven, on a model that it was never tried on."
    cannot_see = "Whether a difference matters."
    next_step = "Find a recipe for this kind of model, or try the value on a short run."

    same: list[Axis] = []

    def gather(self, sources: Sources) -> BorrowedSetting:
        written_for, context = self.taken(sources, Checkpoint), sources.context
        base = model_identity.base_in(context.fields, context.record)
        if base is None and context.elsewhere.base:
            base = model_identity.of_directory(context.elsewhere.base)
        if base is None or base.architecture is None:  # Training leaves these axes as they were.
            base = model_identity.described(base or Checkpoint("this run's base"), context.files)
        return BorrowedSetting(sources.field.name, written_for, base)

    def judge(self, request: Any, evidence: BorrowedSetting) -> Outcome:
        setting, recipe, base = evidence
        axes = _axes(recipe, base)
        differ = {axis: how for axis, (same, how, _) in axes.items() if same is False}
        unknown = [axis for axis, (same, *_) in axes.items() if same is None]
        parts = [f"{axis} ({how})" for axis, how in differ.items()]
        observed = f"{setting} was written for {recipe.name}; {base.name} differs in "
        observed += ", ".join(parts) or "nothing that is known"
        observed += f"; not known: {', '.join(unknown)}" if unknown else ""
        agrees = not differ.keys() & set(self.same)
        warning = observed if agrees and (differ or unknown) else None
        return Outcome(agrees, observed, warning, {"differs": list(differ), "unknown": unknown})


def _axes(recipe: Checkpoint, base: Checkpoint) -> dict[Axis, Sameness]:
    kinds = {True: "mixture of experts", False: "dense", None: None}
    return {
        "architecture": _equal(recipe.architecture, base.architecture),
        "mixture": _equal(kinds[recipe.mixture], kinds[base.mixture]),
        "size": _size(recipe, base),
        "weights": Sameness(same_weights(recipe, base).same, "other base weights"),
    }


def _equal(recipe: str | None, base: str | None) -> Sameness:
    return Sameness(None if None in (recipe, base) else recipe == base, f"{base}, not {recipe}")


def _size(recipe: Checkpoint, base: Checkpoint) -> Sameness:
    if recipe.parameters and base.parameters:
        close = abs(base.parameters / recipe.parameters - 1) <= SAME_SIZE
        return Sameness(close, f"{base.parameters:,} parameters, not {recipe.parameters:,}")
    shapes = [model.layers_by_width for model in (recipe, base)]
    return _equal(*(f"{shape[0]} layers of width {shape[1]}" if shape else None for shape in shapes))


def _key_for_new_weights(sources: Sources) -> str | None:
    """Name a user-set key, such as `random_init`, that takes only the architecture from the base model."""
    user_set = (each for each in sources.context.fields if each.origin != "default")
    return next((each.name for each in user_set if starts_from_scratch(each.name, unpack(each.value))), None)


def _new_weights_were_configured(judged: Judged[BaseMatch]) -> None:
    if key := _key_for_new_weights(judged.sources):
        raise Unobserved(f"the model did not begin with the base model's weights, as {key} asks")


def _differs_between_the_samples(judged: Judged[BaseMatch]) -> None:
    if edited := judged.evidence.edited:
        judged.sources.gap = f"some elements of {listed(edited, 2)} are not the base model's"
    elif sampled := judged.evidence.sampled:
        judged.sources.gap = (
            f"only a sample of {sampled:,} of them was compared, as under sharding or after a resume"
        )


def _not_split_for_lora(sources: Sources, matrices: list[str]) -> list[str]:
    """Leave out the adapted matrices, if the adapter was to start as a part of them, as in PiSSA."""
    start = sources.setting("lora.init_lora_weights")
    if not isinstance(start, str) or start.lower() in ("gaussian", "true", "false"):
        return matrices
    adapted = [f".{module}.weight" for each in probes.maybe(sources, Adapter) for module in each.modules]
    return [name for name in matrices if not any(each.endswith(f".{name}") for each in adapted)]


class BaseLoaded(Check[BaseMatch], frozen=True):
    """The model that trained began as the named base, by the content of the base's own files.

    A sample of each matrix shows which stored tensor it came from, and before the first step the two are
    compared in every element.

    A new head is expected, and so are rows for new tokens. Matrices that were changed between loading and the
    first step are a warning, unless all of them were. Beside a key such as `random_init`, the base
    only gives the architecture.
    """

    id = "base_loaded"
    rules_out = "Weights that were left random because their names did not match, or were initialised again."
    cannot_see = "A base with no safetensors on this machine, a quantised one, and biases and norms."
    next_step = "Read the warning that `from_pretrained` prints about newly initialised weights."
    excuses = (_new_weights_were_configured,)
    doubts = (_differs_between_the_samples,)
    is_final = finality.always

    def gather(self, sources: Sources) -> BaseMatch:
        if sources.request is None:
            raise NotApplicable("no base is named")
        loaded = probes.latest(sources, BaseMatch)
        if not loaded.matrices:
            raise Unobserved("the base is quantised or sharded")
        context = sources.context
        if is_later_stage(context.record, context.siblings) and not _key_for_new_weights(sources):
            return replace(loaded, replaced=[], edited=[], sampled=0)  # The earlier stage answers for them.
        if context.earlier:  # So does the launch that this one continues.
            return replace(loaded, sampled=0)
        replaced, edited = (_not_split_for_lora(sources, names) for names in (loaded.replaced, loaded.edited))
        return replace(loaded, replaced=replaced, edited=edited)

    def judge(self, request: Any, evidence: BaseMatch) -> Outcome:
        kept = evidence.from_base - len(evidence.replaced)
        observed = f"{kept:,} of {evidence.matrices:,} matrices were loaded from the base model"
        observed += ", going by a sample of each" if evidence.sampled is None else ""
        if len(evidence.misplaced) >= max(2, min(3, evidence.matrices / 4)):
            return Outcome(
                False, f"{observed}; the base has unused tensors for {listed(evidence.misplaced, 2)}"
            )
        changed = (
            f"changed before the first step: {listed(evidence.replaced, 2)}" if evidence.replaced else None
        )
        return Outcome(kept > 0, observed, changed if kept else None)

    def failures(self, request: Any, evidence: BaseMatch) -> Iterable[Failure]:
        yield Failure("a random model", request, replace(evidence, from_base=0, replaced=[]))
