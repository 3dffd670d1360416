"""The live model's parameters: where they came from, which of them moved, and what was saved."""

import re
import statistics
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec

from asrun_schema import probe_evidence as seen
from asrun_schema.probe_evidence import Tensor
from asrun_verify import fingerprint, lora
from asrun_verify import sightings as probes
from asrun_verify.checks.artifacts.defaults import amount_of
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.checks.probes.share import FewFlawed, Share
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.roles import role_of
from asrun_verify.subject import Sources
from asrun_verify.wording import counted, listed

_HALF = ("bfloat16", "float16")
_ROUNDED_AWAY = 0.08
_MOSTLY_ROUNDED_AWAY = 0.5
_MOST_FILES = 500
_BUFFER = re.compile(r"(running_(mean|var)|num_batches_tracked|position_ids|inv_freq)$")


def _tensors(sources: Sources) -> list[Tensor]:
    return probes.latest(sources, seen.Weights).tensors


def _named(tensors: list[Tensor], what: str) -> str:
    return f"{counted(len(tensors), 'tensor')} {what}: {listed((t.name for t in tensors), 2)}"


class TrainedSet(Check[list[Tensor]], frozen=True):
    """Tensor by tensor, what was asked to train moved, and what was frozen stayed.

    A few trainable tensors that the loss does not reach, such as an unused pooler, are a warning. In half
    precision, the median matrix must have moved in 8% of its elements, or the updates are rounding away.
    """

    id = "trained_set"
    rules_out = (
        "Parameters that the optimizer lacks or the loss never reaches, a freeze that did "
        "nothing, NaN weights."
    )
    cannot_see = "Sharded or quantised parameters, and whether the movement is any good."
    next_step = "Build the optimizer last, from the parameters that train, and keep those in float32."

    def gather(self, sources: Sources) -> list[Tensor]:
        if len(sources.steps()[0]) < 2:
            raise Unobserved("one step may move nothing: a warmup begins at a rate of 0")
        return _tensors(sources)

    def judge(self, request: Any, evidence: list[Tensor]) -> Outcome:
        asked = [t for t in evidence if "t" in t.role]
        figures = {"movement": {t.name: {"share": t.moved} for t in asked}}
        unreached = [t for t in asked if "g" not in t.role and not t.moved]
        problem = _problem(evidence, asked, unreached)
        drifted = [t for t in evidence if t.moved and not {"t", "o"} & set(t.role)]
        share = _half_precision_share(asked)
        warning = (
            (unreached and _named(unreached, "never had a gradient"))
            or (drifted and _named(drifted, "changed outside the optimizer"))
            or (
                share < _MOSTLY_ROUNDED_AWAY
                and f"in half precision, only {share:.0%} of a typical matrix moved"
            )
        )
        moved = f"{sum(t.moved > 0 for t in asked):,} of {counted(len(asked), 'trainable tensor')} moved"
        return Outcome(not problem, problem or moved, None if problem else warning or None, figures)

    def failures(self, request: Any, evidence: list[Tensor]) -> Iterable[Failure]:
        yield Failure(
            "weights that never moved", request, [msgspec.structs.replace(t, moved=0.0) for t in evidence]
        )


def _half_precision_share(asked: list[Tensor]) -> float:
    matrices = [
        t.moved
        for t in asked
        if t.dtype in _HALF and len(t.shape) > 1 and "n" in t.role and "emb" not in t.name
    ]
    return statistics.median(matrices) if matrices else 1.0


def _problem(every: list[Tensor], asked: list[Tensor], unreached: list[Tensor]) -> str | None:
    still = [t for t in asked if not t.moved]
    # In half precision a norm's weights, near 1, rightly stay: their updates are below one unit in the last
    # place.
    stuck = [t for t in still if {"o", "n"} <= set(t.role) and t.dtype not in _HALF and len(t.shape) > 1]
    flaws = {
        "hold NaN or infinity": [t for t in every if not t.finite and t.moved],
        "had gradients, and no optimizer holds them": [
            t for t in still if "n" in t.role and "o" not in t.role
        ],
        "were marked frozen, and moved": [t for t in every if t.moved and {"f", "s"} & set(t.role)],
        "had gradients, and never moved": stuck if 4 * len(stuck) > len(asked) else [],
        "never had a gradient": unreached if 2 * len(unreached) >= len(asked) else [],
        "were to train, and none moved": still if len(still) == len(asked) else [],
    }
    if flaw := next((_named(found, what) for what, found in flaws.items() if found), None):
        return flaw
    if (share := _half_precision_share(asked)) < _ROUNDED_AWAY:
        return f"only {share:.1%} of a typical matrix moved: in half precision the updates round away"
    return None if asked else "no tensor was asked to train"


class Frozen(Check[list[Tensor]], frozen=True):
    """The tensors whose names hold `part` stayed if the request is true, and some moved if it is false."""

    id = "frozen"
    rules_out = "A `freeze_...` key that froze nothing."
    cannot_see = "A part that goes by another name in the model."
    next_step = "Call `requires_grad_(False)` on that part before the optimizer is built."

    part: str

    def gather(self, sources: Sources) -> list[Tensor]:
        tensors = _tensors(sources)
        named = [t for t in tensors if self.part in t.name.lower() and "lora_" not in t.name]
        if not named or len(named) == len(tensors):
            raise Unobserved(f"{self.part!r} does not single out a part of the model by name")
        return named

    def judge(self, request: Any, evidence: list[Tensor]) -> Outcome:
        moved = [t for t in evidence if t.moved]
        return Outcome(
            bool(moved) != request, _named(moved, "moved") if moved else _named(evidence, "stayed")
        )


class FrozenLayers(Check[dict[int, bool]], frozen=True):
    """The requested number of layers, counted from the first, stayed, and the next one moved."""

    id = "frozen_layers"
    rules_out = "A number of layers to freeze that froze none, or too few."
    cannot_see = "Layers that are frozen for a part of the run, or that are counted from the last."
    next_step = "Call `requires_grad_(False)` on those layers before the optimizer is built."

    def gather(self, sources: Sources) -> dict[int, bool]:
        moved: dict[int, bool] = {}
        for tensor in _tensors(sources):
            if (layer := lora.layer_of(tensor.name)) is not None:
                moved[layer] = moved.get(layer, False) or tensor.moved > 0
        if not 0 < amount_of(sources.request) < len(moved):
            raise Unobserved("the model's numbered layers are too few to be split there")
        stayed = sum(not each for each in moved.values())
        if stayed >= sources.request and not self.judge(sources.request, moved).agrees:
            raise Unobserved(f"{counted(stayed, 'layer')} stayed, which may be meant in another way")
        return moved

    def judge(self, request: Any, evidence: dict[int, bool]) -> Outcome:
        first = min((layer for layer, moved in evidence.items() if moved), default=None)
        return Outcome(first == request, f"layer {first} as the first that moved")


class RanksAgree(FewFlawed, frozen=True):
    """At the end of training, every rank held the same trainable weights."""

    id = "ranks_agree"
    guard = True
    tolerated = 0.0
    rules_out = "Ranks that never exchanged gradients, as when the model is called outside its DDP wrapper."
    cannot_see = "Sharded parameters, and ranks that hold different parts of a model."
    next_step = (
        "Run the forward pass through the DistributedDataParallel wrapper, and leave `no_sync` "
        "before the step."
    )

    def gather(self, sources: Sources) -> Share:
        last = [found[-1] for found in probes.by_rank(sources, seen.Weights).values()]
        shapes = [[(t.name, t.shape) for t in one.tensors] for one in last]
        alike = [
            one
            for one, own in zip(last, shapes, strict=True)
            if one.step == last[0].step and own == shapes[0]
        ]
        if len(alike) < 2:
            raise NotApplicable("no two ranks hold the same tensors")
        return Share(
            sum(one.digest != last[0].digest for one in alike),
            len(alike) - 1,
            "other ranks hold other weights than the first",
        )


class Shipment(NamedTuple):
    live: list[Tensor]
    shipped: dict[str, set[str]]
    """By name: the samples that the tensor may have had."""
    saves: list[seen.Saved]


class SavedIsLive(Check[Shipment], frozen=True):
    """The shipped tensors are, by content, the live model's: not the base, and with everything that trained.

    Weights that were saved at an earlier step, merged or averaged cannot be matched, and are unobserved.
    """

    id = "saved_is_live"
    rules_out = (
        "Saving the base or a stale copy, leaving out a trained head, or not saving at all over old files."
    )
    cannot_see = "Formats other than safetensors and `torch.save`, and changes outside the sampled elements."
    next_step = "Save the very model that was trained, after training; list whole modules in modules_to_save."

    def gather(self, sources: Sources) -> Shipment:
        files, weights, saves = (
            sources.files,
            probes.latest(sources, seen.Weights),
            probes.maybe(sources, seen.Saved),
        )
        paths = [
            path for path in files.tree.sizes if path.endswith(".safetensors") and role_of(path) == "shipped"
        ]
        shipped: dict[str, set[str]] = {}
        for path in paths[:_MOST_FILES]:
            for name, row in files.stream(path, fingerprint.of_file).items():
                shipped[f"{path}:{name}"] = set(row[2:])
        if paths:
            sources.cite(f"artifact {listed(paths, 2)}")
        elif any(re.search(r"\.(pt|pth|ckpt)$|model[^/]*\.bin$", path) for path in files.tree.sizes):
            last = [save for save in saves if save.samples and save.step == saves[-1].step]
            shipped = {
                f"{index}:{sample}": {sample} for index, save in enumerate(last) for sample in save.samples
            }
        if not shipped:
            raise Unobserved("the directory ships no weights that were seen to be saved")
        shipment = Shipment(weights.tensors, shipped, saves)
        changed = sum(t.before != t.after for t in shipment.live)
        if self.judge(None, shipment).agrees and len(_matched(shipment)) < max(1, changed):
            raise Unobserved(
                "the shipped tensors are neither the last live ones nor the base's, as after a merge"
            )
        return shipment

    def judge(self, request: Any, evidence: Shipment) -> Outcome:
        live, shipped, saves = evidence
        samples = {sample for found in shipped.values() for sample in found}
        changed, matched = [t for t in live if t.before != t.after], _matched(evidence)
        known = {sample for t in live for sample in (t.before, t.after)}
        unexplained = [
            name for name, found in shipped.items() if not found & known and not _BUFFER.search(name)
        ]
        if not matched:
            if changed and not unexplained and any(t.before in samples for t in live if len(t.shape) > 1):
                return Outcome(False, "the shipped tensors are those from before the training")
            if changed and unexplained and not saves:
                return Outcome(False, "the shipped tensors are not this launch's, which saved none")
            return Outcome(True, "no tensor that can be matched")
        lost = [t for t in changed if t.after not in samples]
        if lost and (not unexplained or all(t.before in samples for t in lost)):
            return Outcome(False, _named(lost, "trained, and did not ship"))
        return Outcome(
            True,
            f"{len(matched):,} of {counted(len(changed), 'trained tensor')} shipped as they were at the end",
        )

    def failures(self, request: Any, evidence: Shipment) -> Iterable[Failure]:
        base = {t.name: {t.before} for t in evidence.live}
        yield Failure("the base being shipped", request, evidence._replace(shipped=base))


def _matched(shipment: Shipment) -> list[Tensor]:
    samples = {sample for found in shipment.shipped.values() for sample in found}
    return [t for t in shipment.live if t.before != t.after and t.after in samples]


class StateCopied(Check[list[seen.Kept]], frozen=True):
    """Each state dict that was put aside, and loaded or saved after further steps, was a copy."""

    id = "state_copied"
    guard = True
    rules_out = "A best model that is kept as `model.state_dict()`, which goes on changing with the model."
    cannot_see = (
        "A best step that is the last one, and tensors that were taken out of the dict in another way."
    )
    next_step = "Keep `copy.deepcopy(model.state_dict())`."

    def gather(self, sources: Sources) -> list[seen.Kept]:
        if not probes.maybe(sources, seen.Saved) and not probes.maybe(sources, seen.Kept):
            raise NotApplicable("nothing was saved or restored")
        sources.cite("probe the state dict")
        return probes.maybe(sources, seen.Kept)

    def judge(self, request: Any, evidence: list[seen.Kept]) -> Outcome:
        if not evidence:
            return Outcome(True, "no state dict was used after the model had moved on")
        taken, used = evidence[0].taken, evidence[0].used
        return Outcome(False, f"a state dict from step {taken:,} that held the weights of step {used:,}")


class BaseLoaded(Check[seen.Loaded], frozen=True):
    """The model that trained began as the named base, by the content of the base's own files.

    A new head is expected. Matrices that were changed between loading and the first step are a warning,
    unless all of them were.
    """

    id = "base_loaded"
    rules_out = "Weights that were left random because their names did not match, or were initialised again."
    cannot_see = "A base with no safetensors on this machine, or a quantised one."
    next_step = "Read the warning that `from_pretrained` prints about newly initialised weights."

    def gather(self, sources: Sources) -> seen.Loaded:
        if sources.request is None:
            raise NotApplicable("no base is named")
        loaded = probes.latest(sources, seen.Loaded)
        if not loaded.matrices:
            raise Unobserved("the base is quantised or sharded")
        return loaded

    def judge(self, request: Any, evidence: seen.Loaded) -> Outcome:
        kept = evidence.from_base - len(evidence.replaced)
        observed = f"{kept:,} of {evidence.matrices:,} matrices began as the base's"
        if (
            evidence.misplaced
            and len(evidence.misplaced) >= min(3, evidence.matrices / 4)
            and len(evidence.misplaced) > 1
        ):
            return Outcome(
                False, f"{observed}; the base has unused tensors for {listed(evidence.misplaced, 2)}"
            )
        changed = (
            f"changed before the first step: {listed(evidence.replaced, 2)}" if evidence.replaced else None
        )
        return Outcome(kept > 0, observed, changed if kept else None)

    def failures(self, request: Any, evidence: seen.Loaded) -> Iterable[Failure]:
        yield Failure("a random model", request, msgspec.structs.replace(evidence, from_base=0, replaced=[]))


class LossFinite(FewFlawed, frozen=True):
    """Most of the losses that were differentiated were finite, whatever the log shows."""

    id = "loss_finite"
    noted = 0.0
    rules_out = "A NaN loss that the log's filter shows as 0."
    cannot_see = "A finite loss that teaches nothing."
    next_step = "Look for rows with no labels, and for float16 weights under Adam."

    def gather(self, sources: Sources) -> Share:
        losses = probes.every(sources, seen.Losses)
        total, flawed = sum(one.count for one in losses), sum(one.not_finite for one in losses)
        if sum(one.zero for one in losses) == total:
            raise Unobserved("every loss was 0, which a policy gradient can be")
        return Share(flawed, total, "losses were NaN or infinite")
