"""Whether the training's state is spread over the ranks as configured."""

from collections.abc import Iterable
from statistics import fmean
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.shards import Layout, Offload
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.context import probes
from asrun_verify.context.examples import never_reached
from asrun_verify.context.probes import graphs_of
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NeverReached, NotApplicable, Unobserved
from asrun_verify.settings.comparisons import canonical
from asrun_verify.topics.compute import offloading
from asrun_verify.topics.compute.offloading import Offloads
from asrun_verify.values.numbers import count
from asrun_verify.values.plain_data import dig
from asrun_verify.values.wording import counted

_A_PART = 0.8
"""The largest share that counts as sharded. Two ranks hold half each, and some padding."""
_SHARDED = (
    "nothing",
    "the optimizer's state",
    "gradients and optimizer state",
    "parameters, gradients and optimizer state",
)
_ENGINES = {"deepspeed": "DeepSpeed", "fsdp1": "FSDP 1", "fsdp2": "FSDP 2", "": "no engine"}


class Spread(NamedTuple):
    """How a training is spread over its ranks, as seen or as configured. None is unknown, or not set."""

    engine: str | None = None
    stage: int | None = None
    """What is sharded, as ZeRO numbers it."""
    tensor_parallel: int | None = None
    ranks_a_copy: int | None = None
    checkpointed: bool | None = None
    offloads: Offloads | None = None


def _of_deepspeed(config: Any) -> Spread:
    if not isinstance(config, dict):
        raise Unobserved("DeepSpeed's config could not be read")
    stage, cuts = dig(config, "zero_optimization", "stage"), dig(config, "tensor_parallel", "autotp_size")
    return Spread("deepspeed", count(stage or 0), count(cuts) or None)


def _of_fsdp(request: Any) -> Spread:
    options = {k.removeprefix("fsdp_"): v for k, v in request.items()} if isinstance(request, dict) else {}
    stage = 0 if "no_shard" in str(request).lower() else 3
    checkpointed = canonical(options.get("activation_checkpointing")) is True or None
    return Spread(f"fsdp{count(options.get('version')) or ''}", stage, checkpointed=checkpointed)


def _of_parallelism(config: Any) -> Spread:
    sizes = {name: count(dig(config, f"{name}_size")) or 1 for name in ("tp", "cp", "sp", "dp_shard")}
    together = sizes["tp"] * sizes["cp"] * sizes["sp"]
    return Spread(None, 3 if sizes["dp_shard"] > 1 else None, sizes["tp"], together)


_READERS = {"deepspeed": _of_deepspeed, "fsdp": _of_fsdp, "parallelism": _of_parallelism}
_OFFLOAD_READERS = {"deepspeed": offloading.of_deepspeed, "fsdp": offloading.of_fsdp}


def _offloads_asked(of: str, request: Any) -> offloading.Asked:
    return _OFFLOAD_READERS[of](request) if of in _OFFLOAD_READERS else {}


def _offloading_was_not_seen(judged: Judged[Spread]) -> None:
    """Withhold the confirmation unless all that is to be offloaded was seen off the device.

    `fsdp` switches on what `fsdp_config` describes, so it waits for that as well.
    """
    sources, seen = judged.sources, judged.evidence.offloads or {}
    asked = _offloads_asked(getattr(judged.check, "of", ""), sources.request)
    if sources.field.setting == "fsdp":
        asked = offloading.of_fsdp(sources.setting("fsdp_config")) | asked
    sources.gap = sources.gap or offloading.doubt(asked, seen)


def _had_nothing_to_shard(judged: Judged[Spread]) -> None:
    if judged.sources.context.record.world_size == 1:
        reason = f"{judged.outcome.observed}; the run had one rank, so there was nothing to shard"
        raise never_reached(judged.sources, reason)


def _key_may_mean_another_thing(judged: Judged[Spread]) -> None:
    if isinstance(judged.check, Sharding) and judged.check.may_be_other:
        raise Unobserved(f"{judged.outcome.observed}, and the setting may mean another thing")


class Sharding(Check[Spread], frozen=True):
    """The configured engine took the steps, and each rank held only its part of what is to be sharded.

    `of` is `deepspeed`, `fsdp` or `parallelism`. The ZeRO stage, FSDP's version and its checkpointing, the
    sizes of tensor and context parallelism, and the offloading of parameters, optimizer and activations
    are compared. On a CPU, offloading can be contradicted, and not confirmed.
    """

    id = "sharding"
    rules_out = "A config that the launcher ignored or outranked, so that every rank held everything."
    cannot_see = (
        "Bucket sizes, prefetching, resharding after the forward pass, and what is wrapped as a unit."
    )
    next_step = "Start the run with a distributed launcher, and look at that launcher's own config."
    excuses = (_key_may_mean_another_thing,)
    doubts = (_offloading_was_not_seen, _had_nothing_to_shard)

    of: str
    may_be_other: bool = False
    """Whether the key may mean something else, so that a disagreement shows nothing."""

    def gather(self, sources: Sources) -> Spread:
        if not canonical(sources.request) or (self.of == "fsdp" and sources.field.origin == "default"):
            raise NotApplicable("nothing is configured")
        configured, layouts = _READERS[self.of](sources.request), probes.every(sources, Layout)
        first, ranks = layouts[0], sources.context.record.world_size
        offloads = any(each.share for each in _offloads_asked(self.of, sources.request).values())
        if ranks == 1 and not offloads and (first.engine or self.of != "deepspeed"):
            raise NeverReached("the run had one rank, so there was nothing to shard")
        if self.of == "fsdp" and not first.engine and sources.setting("fsdp", True) in (False, ""):
            raise NeverReached("FSDP is switched off")
        stage = 3 if fmean(each.parameters for each in layouts) < _A_PART else None
        if stage is None and (first.replicas > 1 or not first.engine):
            stage = (fmean(each.optimizer_state for each in layouts) < _A_PART) * (
                1 + first.gradients_sharded
            )
        graphs = graphs_of(sources) if configured.checkpointed else []
        checkpointed = (
            all({"recomputed", "reentrant"} & each.kernels.keys() for each in graphs) if graphs else None
        )
        together = ranks // max(1, first.replicas)
        offloaded = offloading.seen_in(layouts)
        if ranks == 1:
            return Spread(first.engine, checkpointed=checkpointed, offloads=offloaded)
        return Spread(first.engine, stage, first.tensor_parallel, together, checkpointed, offloaded)

    def judge(self, request: Any, evidence: Spread) -> Outcome:
        configured, asked = _READERS[self.of](request), _offloads_asked(self.of, request)
        offloads = evidence.offloads or {}
        agrees = (evidence.engine or "").startswith(configured.engine or "") and all(
            None in (wanted, seen) or wanted == seen
            for wanted, seen in zip(configured[1:], evidence[1:], strict=True)
        )
        agrees = agrees and not offloading.differing(asked, offloads)
        parts = [
            _ENGINES.get(evidence.engine or "", "another engine"),
            evidence.stage is not None and f"{_SHARDED[evidence.stage]} sharded",
            (evidence.tensor_parallel or 1) > 1 and f"matrices cut in {evidence.tensor_parallel}",
            configured.ranks_a_copy and f"{counted(evidence.ranks_a_copy or 1, 'rank')} on the same examples",
            *offloading.described(asked, offloads),
            evidence.checkpointed is False and "no activation recomputed",
        ]
        return Outcome(agrees, ", ".join(part for part in parts if isinstance(part, str)))

    def failures(self, request: Any, evidence: Spread) -> Iterable[Failure]:
        configured = _READERS[self.of](request)
        if configured == Spread(None, None, 1, 1):
            yield Failure("ranks that share their examples", request, evidence._replace(ranks_a_copy=2))
        else:
            yield Failure("every rank holding everything", request, Spread("", 0, 1, 1))
        for part, asked in _offloads_asked(self.of, request).items():
            if asked.share:
                kept = evidence._replace(offloads={part: Offload(0, 1)})
                yield Failure(f"a run that did not offload the {part}", request, kept)
