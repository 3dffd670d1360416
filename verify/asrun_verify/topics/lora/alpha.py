"""Checks that the saved files tell a loader how to scale the adapter."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

from asrun_schema.probe_evidence.training import Plan
from asrun_verify.artifacts import lora
from asrun_verify.artifacts.lora_files import stated_alphas
from asrun_verify.artifacts.run_directory import Directory
from asrun_verify.artifacts.saved_models import SavedModel
from asrun_verify.checks.base import Check, Failure, Judged, Outcome, Reason
from asrun_verify.checks.requests import amount_of
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.tensors.saved_weights import exported_models, newest_checkpoints
from asrun_verify.tensors.trained_model import is_lora, trained_model
from asrun_verify.topics.lora.adapter import adapter_of, may_be_converted
from asrun_verify.values.numbers import finite
from asrun_verify.values.wording import listed, shown


class StatedAlphas(NamedTuple):
    """The alphas that one file states for a saved adapter."""

    path: str
    alphas: set[float]
    samples: frozenset[str] = frozenset()
    """The samples of the adapter's tensors."""

    def include(self, alpha: float) -> bool:
        """Tell whether this alpha is stated, allowing for an alpha tensor in half precision."""
        return any(math.isclose(alpha, stated, rel_tol=2**-8) for stated in self.alphas)


def _closest(request: Any, files: list[StatedAlphas]) -> StatedAlphas:
    """Return the first file that states the configured alpha, or else the first that states any."""
    return max(files, key=lambda file: (file.include(float(request)), bool(file.alphas)))


def _converted_as_it_was_saved(judged: Judged[list[StatedAlphas]]) -> None:
    if may_be_converted(judged.sources):
        raise NotApplicable("the save may have converted it to a plain adapter, of twice the alpha")


def _matrices_may_be_rescaled(judged: Judged[list[StatedAlphas]]) -> None:
    """Abstain unless the file holds the LoRA matrices exactly as they were trained."""
    trained = trained_model(judged.sources.context.record)
    samples = _closest(judged.sources.request, judged.evidence).samples
    if trained is None or any(each.after not in samples for each in trained.changed if is_lora(each)):
        raise Unobserved(
            f"{judged.outcome.observed}, and its matrices may have been scaled to make up for it"
        )


class AlphaSaved(Check[list[StatedAlphas]], frozen=True):
    """The saved adapter states the configured alpha: in adapter_config.json, in its safetensors metadata, or
    in `alpha` tensors. One that states none is not confirmed, since a loader then takes the rank for it.
    """

    id = "alpha_saved"
    rules_out = "An adapter that is applied at another strength than it was trained at."
    cannot_see = "An alpha that the loading code supplies, or that was multiplied into the matrices."
    next_step = "Save the LoraConfig with the tensors; in diffusers, pass it as `..._lora_adapter_metadata`."
    excuses: ClassVar[Sequence[Reason]] = (_converted_as_it_was_saved, _matrices_may_be_rescaled)

    def gather(self, sources: Sources) -> list[StatedAlphas]:
        amount_of(sources.request)
        launch = sources.context
        files = launch.shared_files or sources.files
        saved = launch.own_models or exported_models(files)
        saved = saved if any(model.tensors for model in saved) else newest_checkpoints(files)[::-1]
        adapters = [model for model in saved if any(lora.part_of(t.name) for t in model.tensors)]
        if not adapters:
            raise NotApplicable("no adapter was saved as such")
        stated = [_stated(Directory(files), model) for model in adapters]
        sources.cite(f"file {listed((file.path for file in stated), 2)}")
        if not any(file.alphas for file in stated):
            raise Unobserved(f"{stated[0].path} states no alpha, so a loader will take the rank for it")
        return stated

    def judge(self, request: Any, evidence: list[StatedAlphas]) -> Outcome:
        file = _closest(request, evidence)
        alphas = listed(f"{alpha:g}" for alpha in sorted(file.alphas))
        return Outcome(file.include(float(request)), f"an alpha of {alphas} in {file.path}")

    def failures(self, request: Any, evidence: list[StatedAlphas]) -> Iterable[Failure]:
        # Other files may hold other adapters, such as a text encoder's, with alphas of their own.
        return super().failures(request, [_closest(request, evidence)])


def _stated(directory: Directory, model: SavedModel) -> StatedAlphas:
    """Read an adapter's alpha from the config beside it, or else from its own file."""
    folder, _, name = model.path.rpartition("/")
    config, samples = f"{folder}/adapter_config.json".lstrip("/"), frozenset(model.samples)
    alpha = finite(directory.mapping(config).get("lora_alpha")) if name.startswith("adapter_model") else None
    if alpha is None:
        return StatedAlphas(model.path, stated_alphas(directory.files, model.path), samples)
    return StatedAlphas(config, {alpha}, samples)


class AlphaInFile(AlphaSaved, frozen=True):
    """With no record, a LoRA file that has no adapter_config.json states no other alpha than the configured
    one. It is a warning if it states none.
    """

    id = "alpha_in_file"
    guard = True
    excuses = ()

    def gather(self, sources: Sources) -> list[StatedAlphas]:
        amount_of(sources.request)
        if Plan.name in sources.context.record.seen:
            raise NotApplicable("the record tells more")
        adapter = adapter_of(sources, bare=True)
        if not adapter.is_bare:
            raise NotApplicable("adapter_config.json states it")
        return [StatedAlphas(adapter.path, stated_alphas(adapter.files, adapter.path))]

    def judge(self, request: Any, evidence: list[StatedAlphas]) -> Outcome:
        (file,) = evidence
        if file.alphas:
            return super().judge(request, evidence)
        unstated = f"{file.path} states no alpha"
        return Outcome(
            True, unstated, f"{unstated}, so a loader will take the rank for it, not {shown(request)}"
        )
