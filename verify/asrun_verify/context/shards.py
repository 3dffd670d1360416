"""Joins the parts that the ranks reported into the evidence that one process would have given."""

import hashlib
import math
from contextlib import suppress
from typing import Any

import msgspec

from asrun_schema.probe_evidence.base import ProbeEvidence
from asrun_schema.probe_evidence.optimizer import Gradient
from asrun_schema.probe_evidence.shards import GradientPart, Layout, Shard, Shards
from asrun_schema.probe_evidence.weights import Parameter, Weights, WeightTrail
from asrun_verify.artifacts import fingerprint
from asrun_verify.errors import Unobserved
from asrun_verify.record.evidence import LaunchRecord, Seen, typed

_INCOMPLETE = "the ranks' parts do not add up to the whole model"


def join_shards(record: LaunchRecord) -> None:
    for name, part, join in (
        (Weights.name, Shards.name, _weights),
        (Gradient.name, GradientPart.name, _gradients),
    ):
        if name in record.seen or not record.processes:
            continue
        try:
            if trouble := record.trouble(part):
                raise Unobserved(trouble)
            for whole in join(record) if part in record.seen else ():
                record.seen.setdefault(whole.name, []).append(_as_seen(whole, record.seen[part][0]))
        except (Unobserved, ValueError, IndexError) as reason:
            cause = str(reason) if isinstance(reason, Unobserved) else "the recorded evidence is malformed"
            record.processes[0].troubles.setdefault(name, cause)


def _as_seen(evidence: ProbeEvidence, like: Seen) -> Seen:
    return Seen(msgspec.to_builtins(evidence), like.site, like.stamp, None, 1)


def _gradients(record: LaunchRecord) -> list[ProbeEvidence]:
    """Join the ranks' parts of the gradients, for each step that every rank has reported once."""
    by_step: dict[int, list[tuple[int, GradientPart]]] = {}
    for one in record.seen[GradientPart.name]:
        part = typed(one.value, GradientPart)
        by_step.setdefault(part.step, []).append((one.stamp.rank, part))
    whole = [
        [part for _, part in parts]
        for parts in by_step.values()
        if len(parts) == len({rank for rank, _ in parts}) == record.world_size
    ]
    return [
        Gradient(
            math.sqrt(sum(each.squares for each in parts)),
            max(each.largest for each in parts),
            any(each.low_precision for each in parts),
        )
        for parts in whole
    ]


def _weights(record: LaunchRecord) -> list[ProbeEvidence]:
    last = {one.stamp.rank: typed(one.value, Shards) for one in record.seen[Shards.name]}
    if len({report.step for report in last.values()}) > 1 or len(last) < record.world_size:
        raise Unobserved(_INCOMPLETE)
    by_name: dict[str, list[Shard]] = {}
    for shard in (shard for report in last.values() for shard in report.tensors):
        by_name.setdefault(shard.name, []).append(shard)
    joined = {name: _values(shards) for name, shards in by_name.items()}
    tensors = [_parameter(by_name[name], *values) for name, values in joined.items()]
    report = next(iter(last.values()))
    digest = hashlib.sha256(" ".join(each.after for each in tensors).encode()).hexdigest()[:16]
    matrices = [t for t in tensors if t.moved and len(t.shape) > 1 and "emb" not in t.name] or tensors
    watched = (matrices[0], matrices[len(matrices) // 2], matrices[-1])
    trail = [
        WeightTrail(step, {t.name: _few(joined[t.name][when], t.shape) for t in watched})
        for when, step in enumerate((report.first_step, report.step))
    ]
    return [Weights(report.step, tensors, digest), *trail]


def _values(shards: list[Shard]) -> tuple[Any, Any]:
    """Join a parameter's sampled values, from before the training and from after it."""
    import numpy as np

    count = len(fingerprint.positions(math.prod(shards[0].shape)))
    before, after, held = np.zeros(count, "<f4"), np.zeros(count, "<f4"), np.zeros(count, bool)
    for shard in shards:
        places = list(bytes.fromhex(shard.places))
        before[places] = np.frombuffer(bytes.fromhex(shard.before), "<f4")
        after[places] = np.frombuffer(bytes.fromhex(shard.after or shard.before), "<f4")
        held[places] = True
    if not held.all():
        raise Unobserved(_INCOMPLETE)
    return before, after


def _parameter(shards: list[Shard], before: Any, after: Any) -> Parameter:
    import numpy as np

    moved = float((before.view("<i4") != after.view("<i4")).mean()) or 1e-4 * any(
        each.after for each in shards
    )
    role, first = "".join(sorted({letter for each in shards for letter in each.role})), shards[0]
    samples = fingerprint.sample(before), fingerprint.sample(after)
    return Parameter(
        first.name, first.shape, first.dtype, role, round(moved, 4), *samples, bool(np.isfinite(after).all())
    )


def _few(values: Any, shape: list[int]) -> list[float]:
    numel = math.prod(shape)
    return [*values[:: fingerprint.few_positions(numel).step // fingerprint.positions(numel).step].tolist()]


def replicas_of(record: LaunchRecord) -> dict[int, int]:
    """Return, by rank, the copy of the model that it is a part of. Ranks of one copy work on the same
    examples.
    """
    with suppress(Unobserved):
        return {one.stamp.rank: typed(one.value, Layout).replica for one in record.seen.get(Layout.name, [])}
    return {}


def data_streams(record: LaunchRecord) -> int:
    """Return the number of ranks that are meant to get examples of their own."""
    with suppress(Unobserved):
        for one in record.seen.get(Layout.name, []):
            return max(1, typed(one.value, Layout).replicas)
    return record.world_size
