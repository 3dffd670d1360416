"""Whether the saved files tell a loader how to scale the adapter."""

import math
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.training import Plan
from asrun_verify.artifacts import lora
from asrun_verify.artifacts.lora_files import stated_alphas
from asrun_verify.artifacts.run_directory import Directory
from asrun_verify.artifacts.saved_models import SavedModel
from asrun_verify.checks.base import Check, Outcome
from asrun_verify.checks.requests import amount_of
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.tensors.saved_weights import exported_models, newest_checkpoints
from asrun_verify.tensors.trained_model import is_lora, trained_model
from asrun_verify.topics.lora.adapter import adapter_of, may_be_converted
from asrun_verify.values.numbers import finite
from asrun_verify.values.wording import listed, shown


class Stated(NamedTuple):
    path: str
    alphas: set[float]


class AlphaSaved(Check[Stated], frozen=True):
    """The saved adapter states the configured alpha: in adapter_config.json, in its safetensors metadata, or
    in `alpha` tensors. One that states none is not confirmed, since a loader then takes the rank for it.
    """

    id = "alpha_saved"
    rules_out = "An adapter that is applied at another strength than it was trained at."
    cannot_see = "An alpha that the loading code supplies, or that was multiplied into the matrices."
    next_step = "Save the LoraConfig with the tensors; in diffusers, pass it as `..._lora_adapter_metadata`."

    def gather(self, sources: Sources) -> Stated:
        amount_of(sources.request)
        launch = sources.subject
        files = launch.shared_files or sources.files
        saved = launch.own_models or exported_models(files)
        saved = saved if any(model.tensors for model in saved) else newest_checkpoints(files)[::-1]
        adapters = [model for model in saved if any(lora.part_of(t.name) for t in model.tensors)]
        if not adapters:
            raise NotApplicable("no adapter was saved as such")
        found = [(_stated(Directory(files), model.path), model) for model in adapters]
        stated, model = max(
            found, key=lambda each: (self.judge(sources.request, each[0]).agrees, bool(each[0].alphas))
        )
        sources.cite(f"file {stated.path}")
        if not stated.alphas:
            raise Unobserved(f"{stated.path} states no alpha, so a loader will take the rank for it")
        if not (outcome := self.judge(sources.request, stated)).agrees:
            if may_be_converted(sources):
                raise NotApplicable("the save may have converted it to a plain adapter, of twice the alpha")
            if not _is_as_trained(sources, model):
                raise Unobserved(
                    f"{outcome.observed}, and its matrices may have been scaled to make up for it"
                )
        return stated

    def judge(self, request: Any, evidence: Stated) -> Outcome:
        """An alpha tensor may be in half precision."""
        agrees = any(math.isclose(float(request), alpha, rel_tol=2**-8) for alpha in evidence.alphas)
        return Outcome(
            agrees, f"an alpha of {listed(f'{a:g}' for a in sorted(evidence.alphas))} in {evidence.path}"
        )


def _stated(directory: Directory, path: str) -> Stated:
    folder, _, name = path.rpartition("/")
    config = f"{folder}/adapter_config.json".lstrip("/")
    alpha = finite(directory.mapping(config).get("lora_alpha")) if name.startswith("adapter_model") else None
    return Stated(path, stated_alphas(directory.files, path)) if alpha is None else Stated(config, {alpha})


def _is_as_trained(sources: Sources, saved: SavedModel) -> bool:
    trained, samples = trained_model(sources.subject.record), saved.samples
    return trained is not None and all(each.after in samples for each in trained.changed if is_lora(each))


class AlphaInFile(AlphaSaved, frozen=True):
    """With no record, a LoRA file that has no adapter_config.json states no other alpha than the configured
    one. It is a warning if it states none.
    """

    id = "alpha_in_file"
    guard = True

    def gather(self, sources: Sources) -> Stated:
        amount_of(sources.request)
        if Plan.name in sources.subject.record.seen:
            raise NotApplicable("the record tells more")
        adapter = adapter_of(sources, bare=True)
        if not adapter.is_bare:
            raise NotApplicable("adapter_config.json states it")
        return Stated(adapter.path, stated_alphas(adapter.files, adapter.path))

    def judge(self, request: Any, evidence: Stated) -> Outcome:
        if evidence.alphas:
            return super().judge(request, evidence)
        unstated = f"{evidence.path} states no alpha"
        return Outcome(
            True, unstated, f"{unstated}, so a loader will take the rank for it, not {shown(request)}"
        )
