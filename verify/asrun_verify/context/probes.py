"""Gives a launch's probe evidence to the checks, by its type."""

from collections import Counter
from typing import TypeVar

from msgspec.structs import replace

from asrun_schema.probe_evidence.base import ProbeEvidence
from asrun_schema.probe_evidence.compute import Graph
from asrun_schema.probe_evidence.evaluation import Evaluation, Events
from asrun_schema.probe_evidence.evaluation import Events as SeenEvents
from asrun_schema.probe_evidence.training import Ending, Plan
from asrun_schema.probe_evidence.weights import Weights
from asrun_verify.context import probes
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.record.evidence import typed

MOST_EVENTS = 100_000
Kind = TypeVar("Kind", bound=ProbeEvidence)


def event_steps(sources: Sources, kind: str) -> list[int]:
    runs = probes.latest(sources, SeenEvents).steps.get(kind, [])
    if sum(count for _, _, count in runs) >= MOST_EVENTS:
        sources.gap = f"only the first {MOST_EVENTS:,} of those steps were compared"
    return [
        first + stride * index for first, stride, count in runs for index in range(min(count, MOST_EVENTS))
    ]


def graphs_of(sources: Sources, opaque_when_compiled: bool = True) -> list[Graph]:
    graphs = [
        each for each in probes.every(sources, Graph) if each.matmuls or each.kernels or each.hidden_matmuls
    ]
    if opaque_when_compiled:
        graphs = [_opened(graph) for graph in graphs if graph.inside or "compiled" not in graph.kernels]
    if not graphs:
        raise Unobserved("a compiled region hides its kernels, or the loss reaches no layer")
    return graphs


def is_fused(graph: Graph) -> bool:
    """Tell whether a function that is written in Python, or compiled, lies near the loss."""
    return any(f"{name}Backward" in graph.head for name in graph.functions)


def _opened(graph: Graph) -> Graph:
    """Return a graph with the kernels of its compiled regions added to its own."""
    if graph.inside is None:
        return graph
    kernels, matmuls = (
        Counter(getattr(graph, n)) + Counter(getattr(graph.inside, n)) for n in ("kernels", "matmuls")
    )
    return replace(graph, kernels=dict(kernels), matmuls=dict(matmuls), inside=None)


def by_rank(sources: Sources, kind: type[Kind]) -> dict[int, list[Kind]]:
    """Return the evidence of one kind from each rank. Raises `Unobserved` when there is none."""
    found: dict[int, list[Kind]] = {}
    if kind in (Weights, Events, Evaluation) and kind.name not in sources.context.record.seen:
        ending(sources)  # These are written at the end, which a launch that was continued may not have had.
    for one in sources.observations(kind.name):
        found.setdefault(one.stamp.rank, []).append(typed(one.value, kind))
    return found


def every(sources: Sources, kind: type[Kind]) -> list[Kind]:
    return [one for found in by_rank(sources, kind).values() for one in found]


def maybe(sources: Sources, kind: type[Kind]) -> list[Kind]:
    """Return evidence that a check can do without. If its probe failed, the check cannot confirm."""
    record = sources.context.record
    sources.gap = sources.gap or record.failures.get(kind.name)
    seen = record.seen.get(kind.name, [])
    return [typed(one.value, kind) for one in seen]


def latest(sources: Sources, kind: type[Kind]) -> Kind:
    """Return the last evidence of one kind from the lowest rank."""
    return next(iter(by_rank(sources, kind).values()))[-1]


def ending(sources: Sources) -> Ending:
    if not (found := maybe(sources, Ending)):
        if sources.context.files is None:
            raise NotApplicable("the launch is under way, or a later one finished its training")
        cause = sources.context.record.failures.get(Ending.name)
        raise Unobserved(cause or "the launch did not reach the end of its training")
    return found[0]


def plan(sources: Sources) -> Plan:
    return next(iter(maybe(sources, Plan)), Plan("unknown"))
