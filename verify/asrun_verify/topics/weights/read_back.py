"""Checks that the saved weights are the trained ones. Stored records name the versions that only sample."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.weights import Overwritten, Parameter, SaveCall, Weights
from asrun_verify.artifacts import fingerprint
from asrun_verify.artifacts.run_directory import Directory
from asrun_verify.artifacts.saved_models import SavedModel, SavedTensor, may_hold_weights, plain_name
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.context import probes
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.record.file_roles import role_of
from asrun_verify.tensors.comparison_verdicts import figures_of
from asrun_verify.tensors.saved_weights import exported_models, newest_checkpoints
from asrun_verify.tensors.trained_model import trained_model
from asrun_verify.topics.weights.accounting import Accounts, account
from asrun_verify.topics.weights.accounts import accounts_of
from asrun_verify.topics.weights.saved_comparison import ReadBack, SavedComparison, compare
from asrun_verify.topics.weights.trained import named_tensors
from asrun_verify.values.numbers import count
from asrun_verify.values.wording import counted, listed

_SAMPLED = "; this record has only samples of the tensors, so the other elements were not compared"
_BUFFER = re.compile(r"(running_(mean|var)|num_batches_tracked|position_ids|inv_freq)$")


class SavedAndLive(NamedTuple):
    """Samples of the live model's parameters and of the saved tensors."""

    live: list[Parameter]
    shipped: dict[str, set[str]]
    """The samples that each saved tensor may have had in the live model, by name."""
    saves: list[SaveCall]

    def changed(self) -> list[Parameter]:
        return [t for t in self.live if t.before != t.after]

    def samples(self) -> set[str]:
        return {sample for found in self.shipped.values() for sample in found}

    def matched(self) -> list[Parameter]:
        """List the trained parameters that were saved as they were at the end."""
        samples = self.samples()
        return [t for t in self.changed() if t.after in samples]


def _some_tensors_are_unmatched(judged: Judged[SavedAndLive]) -> None:
    if len(judged.evidence.matched()) < max(1, len(judged.evidence.changed())):
        raise Unobserved(
            "the saved tensors are neither the final trained ones nor the base model's, as after a merge"
        )


class SavedIsLive(Check[SavedAndLive], frozen=True):
    """The saved tensors are, by content, the live model's: not the base, and with everything that trained.

    Weights that were saved at an earlier step, merged or averaged cannot be matched, and are unobserved.
    """

    id = "saved_is_live"
    rules_out = (
        "Saving the base or a stale copy, leaving out a trained head, or not saving at all over old files."
    )
    cannot_see = "Formats other than safetensors and `torch.save`, and changes outside the sampled elements."
    next_step = "Save the very model that was trained, after training; list whole modules in modules_to_save."
    doubts = (_some_tensors_are_unmatched,)

    def gather(self, sources: Sources) -> SavedAndLive:
        files, weights = sources.files, probes.latest(sources, Weights)
        saves = probes.maybe(sources, SaveCall)
        paths = [
            path for path in files.tree.sizes if path.endswith(".safetensors") and role_of(path) == "shipped"
        ]
        shipped: dict[str, set[str]] = {}
        for path in paths:
            for name, row in files.stream(path, fingerprint.of_file).items():
                shipped[f"{path}:{name}"] = set(row[2:])
        if paths:
            sources.cite(f"file {listed(paths, 2)}")
        elif any(re.search(r"\.(pt|pth|ckpt)$|model[^/]*\.bin$", path) for path in files.tree.sizes):
            last = [save for save in saves if save.samples and save.step == saves[-1].step]
            shipped = {
                f"{index}:{sample}": {sample} for index, save in enumerate(last) for sample in save.samples
            }
        if not shipped:
            raise Unobserved("the directory has no weights that the run was seen to save")
        return SavedAndLive(weights.tensors, shipped, saves)

    def judge(self, request: Any, evidence: SavedAndLive) -> Outcome:
        live, shipped, saves = evidence
        samples, changed, matched = evidence.samples(), evidence.changed(), evidence.matched()
        known = {sample for t in live for sample in (t.before, t.after)}
        unexplained = [
            name for name, found in shipped.items() if not found & known and not _BUFFER.search(name)
        ]
        if not matched:
            if changed and not unexplained and any(t.before in samples for t in live if len(t.shape) > 1):
                return Outcome(False, "the saved tensors are those from before the training")
            if changed and unexplained and not saves:
                return Outcome(False, "the saved tensors are not this launch's, which saved none")
            return Outcome(True, "no tensor that can be matched")
        lost = [t for t in changed if t.after not in samples]
        if lost and (not unexplained or all(t.before in samples for t in lost)):
            return Outcome(False, named_tensors(lost, "trained, but not saved"))
        return Outcome(
            True,
            f"{len(matched):,} of {counted(len(changed), 'trained tensor')} saved as they were at the end"
            + _SAMPLED,
        )

    def failures(self, request: Any, evidence: SavedAndLive) -> Iterable[Failure]:
        base = {t.name: {t.before} for t in evidence.live}
        yield Failure("the base model being saved", request, evidence._replace(shipped=base))


def _weights_were_not_seen(judged: Judged[ReadBack]) -> None:
    if judged.evidence.trained is None:
        probes.latest(judged.sources, Weights)  # It raises with the reason why they were not seen.


def _comparison_is_inconclusive(judged: Judged[ReadBack]) -> None:
    """Abstain if the files may be right, as after a conversion, but are not shown to be."""
    _abstain(compare(judged.evidence))


def _abstain(comparison: SavedComparison) -> None:
    if comparison.doubt:
        raise Unobserved(f"{comparison.observed}, but {comparison.doubt}")


class SavedIsTrained(Check[ReadBack], frozen=True):
    """The directory holds the model that was trained, with every part that was trained.

    Each tensor of its safetensors and `torch.save` files is sampled, and compared with the live model. An
    earlier step or an average counts if the run saved it and it lies near the path that the weights took. A
    merged adapter is compared with base plus adapter. Checkpoints count where nothing else was saved.
    """

    id = "saved_is_live"
    version = 2
    rules_out = (
        "Saving nothing, a newly built model or the base; a truncated file; another run's file; and a "
        "trained part that is left out, or lost on loading."
    )
    cannot_see = (
        "Other formats, quantised weights, files of one rank's shards, DoRA merges, and changes between "
        "the samples."
    )
    next_step = "Save the very model that was trained, after training; list whole modules in modules_to_save."
    doubts = (_weights_were_not_seen, _comparison_is_inconclusive)

    def gather(self, sources: Sources) -> ReadBack:
        return _read_back(sources)

    def judge(self, request: Any, evidence: ReadBack) -> Outcome:
        comparison = compare(evidence)
        return Outcome(comparison.agrees, comparison.observed + _SAMPLED * comparison.agrees)

    def failures(self, request: Any, evidence: ReadBack) -> Iterable[Failure]:
        return (Failure(name, request, faulty) for name, faulty in _faulty_saves(evidence))


def _some_tensor_is_not_accounted_for(judged: Judged[Accounts]) -> None:
    if judged.evidence.read_back.trained is None:
        probes.latest(judged.sources, Weights)  # It raises with the reason why they were not seen.
    if (comparison := account(judged.evidence)).warning:
        judged.sources.gap = comparison.doubt  # To abstain would drop the warning.
    else:
        _abstain(comparison)


class SavedIsWhole(Check[Accounts], frozen=True):
    """The directory holds the model that was trained: every element of every tensor, frozen ones too.

    The checksum of each tensor in its safetensors and `torch.save` files is compared with those of the live
    model, at the end and at each save. Tensors may be renamed, cast, tied, stacked, fused or transposed. An
    average or an earlier state counts if a save call was given it and it lies near the trained weights. A
    merge is compared with base plus adapter. An adapter or a head may leave out a base that was loaded and
    has not changed. Checkpoints count where nothing else was saved.
    """

    id = "saved_is_live"
    version = 3
    rules_out = (
        "Saving nothing, a newly built model or the base; a trained head on another backbone; a tensor that "
        "is damaged, swapped or left out; a truncated file; and another run's file or adapter."
    )
    cannot_see = "Other formats, weights that were quantised for the export, and files of one rank's shards."
    next_step = "Save the very model that was trained, after training; list whole modules in modules_to_save."
    doubts = (_some_tensor_is_not_accounted_for,)

    def gather(self, sources: Sources) -> Accounts:
        return accounts_of(sources, _read_back(sources))

    def judge(self, request: Any, evidence: Accounts) -> Outcome:
        comparison = account(evidence)
        if not comparison.agrees:
            return Outcome(False, comparison.observed)
        merges = evidence.merges.values()
        warning = comparison.warning or next((each.warning for each in merges if each.warning), None)
        figures = next((figures_of(each.comparison) for each in merges), {})
        return Outcome(True, comparison.observed, warning, figures)

    def failures(self, request: Any, evidence: Accounts) -> Iterable[Failure]:
        for name, faulty in _faulty_saves(evidence.read_back):
            yield Failure(name, request, Accounts(faulty, evidence.live))
        swapped = tuple(replace(each, misplaced=["weight"]) for each in evidence.matches)
        yield Failure("a tensor in the place of another", request, evidence._replace(matches=swapped))

    def advice(self, evidence: Accounts) -> str | None:
        """Say how to state that the weights, or a part of them, are left out on purpose."""
        if not evidence.read_back.saved:
            return (
                "Save the model into this directory, or give `--dir` the folder that it is saved to. If the "
                "run is meant to keep no model, acknowledge this finding in a policy."
            )
        if account(evidence).lacks_a_part:
            return (
                f"{self.next_step} If the part serves only the training, as a projection head does, save it "
                "to a file of its own beside the model, or acknowledge this finding in a policy."
            )
        return None


def _read_back(sources: Sources) -> ReadBack:
    """Read samples of the models that this launch's trained model must be among."""
    launch = sources.context
    files = launch.files or launch.shared_files
    if files is None:
        raise NotApplicable("a later launch went on from this one")
    saved = launch.own_models or exported_models(files)
    if not any(model.tensors or model.damaged for model in saved):
        saved = saved + newest_checkpoints(files)
    if not any(model.tensors for model in saved) and any(map(may_hold_weights, launch.pruned)):
        raise Unobserved("the checkpoints that held the weights have been removed")
    tied = [model.path for model in saved if _ties_head(Directory(files), model)]
    resumed = bool(launch.launch and launch.launch.first_step)
    if saved:
        sources.cite(f"file {listed((model.path for model in saved), 2)}")
    if overwritten := probes.maybe(sources, Overwritten):
        sources.gap = (
            f"the save after step {overwritten[0].step:,} overwrote the live weights, and the "
            "training went on from those"
        )
    return ReadBack(trained_model(launch.record, launch.siblings), saved, tied, resumed)


def _faulty_saves(evidence: ReadBack) -> Iterator[tuple[str, ReadBack]]:
    """Yield the samples that a run would have left which saved the untrained model, or nothing."""
    assert evidence.trained
    start = evidence.trained.trail[0].values
    untrained = [
        SavedTensor(plain_name(p.name), "F32", tuple(p.shape), frozenset([p.before]), start.get(p.name, []))
        for p in evidence.trained.parameters
    ]
    trained = evidence.trained._replace(has_others=False)
    yield (
        "the untrained model",
        ReadBack(trained, [SavedModel(["model.pt"], untrained)], evidence.tied, False),
    )
    yield "a run that saved nothing", evidence._replace(saved=[])


def _ties_head(directory: Directory, model: SavedModel) -> bool:
    """Tell whether loading this model would replace its output head with the embedding.

    From version 5, transformers keeps a head that the file holds. Earlier loaders tie it regardless.
    """
    folder, _, name = model.path.rpartition("/")
    config = directory.mapping(f"{folder}/config.json".lstrip("/"))
    major = count(str(config.get("transformers_version")).partition(".")[0]) or 0
    kept = major >= 5 and any(tensor.name.endswith("lm_head.weight") for tensor in model.tensors)
    return config.get("tie_word_embeddings") is True and not name.startswith("adapter") and not kept
