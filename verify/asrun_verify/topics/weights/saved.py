"""Whether the saved weights are the trained ones."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.weights import Parameter, SaveCall, StaleStateDict, Weights
from asrun_verify.artifacts import fingerprint
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.context import probes
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.record.file_roles import role_of
from asrun_verify.topics.weights.trained import named_tensors
from asrun_verify.values.wording import counted, listed

_MOST_FILES = 500
_BUFFER = re.compile(r"(running_(mean|var)|num_batches_tracked|position_ids|inv_freq)$")


class SavedAndLive(NamedTuple):
    live: list[Parameter]
    shipped: dict[str, set[str]]
    """By name: the samples that the tensor may have had."""
    saves: list[SaveCall]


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

    def gather(self, sources: Sources) -> SavedAndLive:
        files, weights, saves = (
            sources.files,
            probes.latest(sources, Weights),
            probes.maybe(sources, SaveCall),
        )
        paths = [
            path for path in files.tree.sizes if path.endswith(".safetensors") and role_of(path) == "shipped"
        ]
        shipped: dict[str, set[str]] = {}
        for path in paths[:_MOST_FILES]:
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
        evidence = SavedAndLive(weights.tensors, shipped, saves)
        changed = sum(t.before != t.after for t in evidence.live)
        if self.judge(None, evidence).agrees and len(_matched(evidence)) < max(1, changed):
            raise Unobserved(
                "the saved tensors are neither the final trained ones nor the base model's, as after a merge"
            )
        return evidence

    def judge(self, request: Any, evidence: SavedAndLive) -> Outcome:
        live, shipped, saves = evidence
        samples = {sample for found in shipped.values() for sample in found}
        changed, matched = [t for t in live if t.before != t.after], _matched(evidence)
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
            f"{len(matched):,} of {counted(len(changed), 'trained tensor')} saved as they were at the end",
        )

    def failures(self, request: Any, evidence: SavedAndLive) -> Iterable[Failure]:
        base = {t.name: {t.before} for t in evidence.live}
        yield Failure("the base model being saved", request, evidence._replace(shipped=base))


def _matched(evidence: SavedAndLive) -> list[Parameter]:
    samples = {sample for found in evidence.shipped.values() for sample in found}
    return [t for t in evidence.live if t.before != t.after and t.after in samples]


class StateCopied(Check[list[StaleStateDict]], frozen=True):
    """Each state dict that was put aside, and loaded or saved after further steps, was a copy."""

    id = "state_copied"
    guard = True
    rules_out = "A best model that is kept as `model.state_dict()`, which goes on changing with the model."
    cannot_see = (
        "A best step that is the last one, and tensors that were taken out of the dict in another way."
    )
    next_step = "Keep `copy.deepcopy(model.state_dict())`."

    def gather(self, sources: Sources) -> list[StaleStateDict]:
        if not probes.maybe(sources, SaveCall) and not probes.maybe(sources, StaleStateDict):
            raise NotApplicable("nothing was saved or restored")
        sources.cite("seen in the state dict")
        return probes.maybe(sources, StaleStateDict)

    def judge(self, request: Any, evidence: list[StaleStateDict]) -> Outcome:
        if not evidence:
            return Outcome(True, "no state dict was used after the model had moved on")
        taken, used = evidence[0].taken, evidence[0].used
        return Outcome(False, f"a state dict from step {taken:,} that held the weights of step {used:,}")
