"""Features that leave a trace in the backward pass: compilation, checkpointing and fused kernels."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

from msgspec.structs import replace

from asrun_schema.probe_evidence.base import IN_FORCE
from asrun_schema.probe_evidence.compute import Graph
from asrun_schema.probe_evidence.optimizer import Optimizer
from asrun_schema.probe_evidence.shards import Layout
from asrun_verify.checks import finality
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.checks.requests import is_switched_on
from asrun_verify.context import probes
from asrun_verify.context.probes import graphs_of
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.settings.comparisons import canonical
from asrun_verify.topics.compute.attention import ATTENTION_KERNELS
from asrun_verify.values.wording import counted, listed, shown

_CHECKPOINTED = frozenset({"recomputed", "reentrant"})


class BackwardPasses(NamedTuple):
    """The autograd graphs of the sampled backward passes."""

    graphs: list[Graph]
    optimizers_per_rank: float = 1
    backends: Sequence[str] = ()
    """The backends that `torch.compile` was given for a module."""


def _passes(sources: Sources, graphs: list[Graph]) -> BackwardPasses:
    optimizers = len(probes.maybe(sources, Optimizer))
    return BackwardPasses(graphs, optimizers / max(1, sources.context.record.world_size))


def _without(graph: Graph, kinds: Iterable[str]) -> Graph:
    return replace(graph, kernels={kind: graph.kernels[kind] for kind in graph.kernels.keys() - kinds})


def _with(graph: Graph, kind: str) -> Graph:
    return replace(graph, kernels=graph.kernels | {kind: 1})


class _Switch(Check[BackwardPasses], frozen=True):
    """A feature that every sampled backward pass shows if it is configured, and none does if it is not."""

    sign: ClassVar[str]
    """What a pass that shows the feature did. It follows "3 of 4 sampled backward passes"."""
    fault: ClassVar[str]
    """The run that lacks the feature. It follows "the check would also pass"."""

    def count(self, request: Any, evidence: BackwardPasses) -> int:
        """Count the passes that show the feature."""
        raise NotImplementedError

    def switched_off(self, graph: Graph) -> Graph:
        """Return the graph as it would be without the feature."""
        raise NotImplementedError

    def failure_when_off(self, request: Any, evidence: BackwardPasses) -> Failure:
        """Name the fault of a run that has the feature although it is configured not to."""
        raise NotImplementedError

    def judge(self, request: Any, evidence: BackwardPasses) -> Outcome:
        having, total = self.count(request, evidence), len(evidence.graphs)
        return Outcome(
            having == (total if canonical(request) else 0),
            f"{having:,} of {counted(total, 'sampled backward pass')} {self.sign}",
        )

    def failures(self, request: Any, evidence: BackwardPasses) -> Iterable[Failure]:
        if canonical(request):
            graphs = [self.switched_off(graph) for graph in evidence.graphs]
            yield Failure(self.fault, request, evidence._replace(graphs=graphs))
        else:
            yield self.failure_when_off(request, evidence)


def _showing(judged: Judged[BackwardPasses]) -> int:
    assert isinstance(judged.check, _Switch)
    return judged.check.count(judged.sources.request, judged.evidence)


def _may_be_of_another_model(judged: Judged[BackwardPasses]) -> None:
    assert isinstance(judged.check, _Switch)
    if judged.evidence.optimizers_per_rank > 1 and 0 < _showing(judged) < len(judged.evidence.graphs):
        raise Unobserved(f"only some backward passes {judged.check.sign}, and the run trains several parts")


def _given_to_compile(sources: Sources, option: str) -> list[str]:
    return [one.value for one in sources.context.record.seen.get(f"{IN_FORCE}torch_compile_{option}", [])]


def _only_operations_were_compiled(judged: Judged[BackwardPasses]) -> None:
    passes = judged.evidence
    has_compiled = any("compiled" in graph.kernels for graph in passes.graphs)
    if judged.sources.request and has_compiled and not passes.backends and not _showing(judged):
        raise Unobserved("only single operations were compiled, and not through a module")


def _named_option_was_not_seen(judged: Judged[BackwardPasses]) -> None:
    """Abstain if the value names a backend or a mode that `torch.compile` was not seen to get."""
    request, passes = judged.sources.request, judged.evidence
    named, given = canonical(request), (*passes.backends, *_given_to_compile(judged.sources, "mode"))
    if _showing(judged) and isinstance(named, str) and named not in given:
        raise Unobserved(f"{judged.outcome.observed}, but torch.compile was not seen to get {shown(request)}")


class Compiled(_Switch, frozen=True):
    """The gradient passed through compiled code, at every shape that was sampled."""

    id = "compiled"
    rules_out = (
        "Compilation that failed under `suppress_errors`, hit the recompile limit, or whose result is unused."
    )
    cannot_see = "How much of the model is compiled, and the `eager` backend, which leaves no trace."
    next_step = "Run with TORCH_LOGS=recompiles,graph_breaks, and without `suppress_errors`."
    sign = "ran compiled"
    fault = "a model that was not compiled"
    excuses = (_only_operations_were_compiled, _may_be_of_another_model)
    doubts = (_named_option_was_not_seen,)
    is_final = finality.if_no_later_phase

    def gather(self, sources: Sources) -> BackwardPasses:
        backends = _given_to_compile(sources, "backend")
        if is_switched_on(sources) and {"eager", "custom"} & set(backends):
            raise Unobserved("this backend leaves no trace in the autograd graph")
        return _passes(sources, graphs_of(sources, opaque_when_compiled=False))._replace(backends=backends)

    def count(self, request: Any, evidence: BackwardPasses) -> int:
        # Libraries compile single operations of their own, such as a loss, beside an uncompiled model.
        return sum(
            "compiled" in graph.kernels and (bool(evidence.backends) or not graph.matmuls)
            for graph in evidence.graphs
        )

    def switched_off(self, graph: Graph) -> Graph:
        return _without(graph, ["compiled"])

    def failure_when_off(self, request: Any, evidence: BackwardPasses) -> Failure:
        graphs = [_with(graph, "compiled") for graph in evidence.graphs]
        return Failure("a compiled model", request, evidence._replace(graphs=graphs, backends=["inductor"]))


def _layers_are_hidden(judged: Judged[BackwardPasses]) -> None:
    """Abstain if the layers lie inside an autograd function, whose own recomputing leaves no trace."""
    graphs = judged.evidence.graphs
    hidden = all(graph.functions and graph.kernels.keys().isdisjoint(ATTENTION_KERNELS) for graph in graphs)
    if judged.sources.request and hidden and not _showing(judged):
        raise Unobserved(f"the layers lie inside {listed(graphs[0].functions, 2)}, which may checkpoint them")


def _every_layer_may_have_been_skipped(judged: Judged[BackwardPasses]) -> None:
    """Abstain if the passes that recomputed nothing ran no attention layer, as LayerDrop may have it."""
    passes = judged.evidence
    with_layers = [graph for graph in passes.graphs if graph.kernels.keys() & ATTENTION_KERNELS]
    if judged.sources.request and with_layers and judged.would_agree(passes._replace(graphs=with_layers)):
        raise Unobserved(f"{judged.outcome.observed}, and the others ran no attention layer")


class Recomputed(_Switch, frozen=True):
    """Backward passes recomputed activations if, and only if, gradient checkpointing was configured."""

    id = "recomputed"
    rules_out = "Checkpointing that is switched on and never runs, as in eval mode."
    cannot_see = "How many of the layers are checkpointed."
    next_step = "Keep the model in training mode, and enable checkpointing on the model that is trained."
    sign = "recomputed activations"
    fault = "a run that recomputes only its loss, and no layer"
    excuses = (_layers_are_hidden, _every_layer_may_have_been_skipped, _may_be_of_another_model)
    is_final = finality.if_no_later_phase

    def gather(self, sources: Sources) -> BackwardPasses:
        if not is_switched_on(sources) and any(each.checkpoints for each in probes.maybe(sources, Layout)):
            raise NotApplicable("FSDP checkpoints the layers itself, for which this must be off")
        return _passes(sources, graphs_of(sources))

    def count(self, request: Any, evidence: BackwardPasses) -> int:
        # A tiled loss reruns its parts too, so a rerun counts only where checkpointing is configured.
        signs = _CHECKPOINTED | {"rerun"} if request else _CHECKPOINTED
        return sum(not signs.isdisjoint(graph.kernels) for graph in evidence.graphs)

    def switched_off(self, graph: Graph) -> Graph:
        """Keep a rerun that is the only sign and left the attention layers out: a tiled loss leaves that."""
        kinds = graph.kernels.keys()
        may_be_a_loss = kinds.isdisjoint({*_CHECKPOINTED, "compiled"}) and kinds & ATTENTION_KERNELS
        return graph if may_be_a_loss else _without(graph, _CHECKPOINTED | {"rerun"})

    def failure_when_off(self, request: Any, evidence: BackwardPasses) -> Failure:
        graphs = [_with(graph, "recomputed") for graph in evidence.graphs]
        return Failure("checkpointed layers", request, evidence._replace(graphs=graphs))


class FunctionRan(_Switch, frozen=True):
    """The gradient passed through a fused kernel if, and only if, it was configured.

    `named` is a regular expression for the start of the name of the kernel's autograd function, or of the
    package that defines it. Case and leading underscores do not count.
    """

    id = "function_ran"
    rules_out = "A kernel that is switched on, and that the framework leaves out for this model or device."
    cannot_see = "Compiled regions, and how many of the layers use it."
    next_step = "Look in the framework's log for why it did not patch the model."
    sign = "ran that kernel"
    fault = "a model that was not patched"
    excuses = (_may_be_of_another_model,)

    named: str

    def gather(self, sources: Sources) -> BackwardPasses:
        is_switched_on(sources)
        graphs = graphs_of(sources)
        if any("compiled" in graph.kernels for graph in graphs):
            raise Unobserved("a compiled region hides the names of its kernels")
        return _passes(sources, graphs)

    def _functions_in(self, graph: Graph) -> set[str]:
        start = re.compile(f"_*(?:{self.named})", re.IGNORECASE)
        return {
            name for name in graph.functions if start.match(name) or start.match(graph.modules.get(name, ""))
        }

    def count(self, request: Any, evidence: BackwardPasses) -> int:
        return sum(bool(self._functions_in(graph)) for graph in evidence.graphs)

    def switched_off(self, graph: Graph) -> Graph:
        return replace(graph, functions=sorted(set(graph.functions) - self._functions_in(graph)))

    def failure_when_off(self, request: Any, evidence: BackwardPasses) -> Failure:
        # A pattern gives no name to put into a graph, so the configured value changes instead.
        return Failure("the opposite setting", True, evidence)


class Reentrant(Check[frozenset[str]], frozen=True):
    """Checkpointing used the reentrant variant if, and only if, `use_reentrant` says so."""

    id = "reentrant"
    rules_out = "Checkpointing options that never reached the model."
    cannot_see = "The other options."
    next_step = "Pass the options wherever checkpointing is enabled; a second call replaces them."
    is_final = finality.if_no_later_phase

    def gather(self, sources: Sources) -> frozenset[str]:
        if not isinstance(sources.request, dict) or "use_reentrant" not in sources.request:
            raise NotApplicable("use_reentrant is not configured")
        kinds = _CHECKPOINTED & {kind for graph in graphs_of(sources) for kind in graph.kernels}
        if not kinds:
            raise Unobserved("no layer was checkpointed")
        return kinds

    def judge(self, request: Any, evidence: frozenset[str]) -> Outcome:
        is_reentrant = "reentrant" in evidence
        observed = "reentrant" if is_reentrant else "not reentrant"
        return Outcome(bool(request["use_reentrant"]) == is_reentrant, observed)

    def failures(self, request: Any, evidence: frozenset[str]) -> Iterable[Failure]:
        other = "recomputed" if request["use_reentrant"] else "reentrant"
        yield Failure("the other variant", request, frozenset({other}))
