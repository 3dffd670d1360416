"""The kernels that ran: attention, compilation and gradient checkpointing."""

import re
from collections.abc import Iterable
from typing import Any

from asrun_schema.probe_evidence.base import IN_FORCE
from asrun_schema.probe_evidence.optimizer import Optimizer
from asrun_schema.probe_evidence.shards import Layout
from asrun_verify.checks import finality
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.checks.fraction import Fraction
from asrun_verify.checks.requests import is_switched_on, unless_replaced
from asrun_verify.context import probes
from asrun_verify.context.probes import graphs_of
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.settings.comparisons import canonical
from asrun_verify.values.wording import counted, listed, shown

_ATTENTION = ("sdpa", "sdpa_math", "eager", "flash", "flex", "flex_compiled")
_FAST = {"sdpa": "sdpa", "sdpa_math": "sdpa", "eager": "eager", "flash": "flash", "flex_compiled": "flex"}
"""The kernel that each is a run of. Flex attention that is not compiled is a slow reference, and none."""
_SHOWN = {
    "flex": "uncompiled flex attention",
    "flex_compiled": "compiled flex attention",
    "sdpa_math": "SDPA's math kernel",
}
_MATH = "SDPA fell back to its math kernel, which builds the whole score matrix"


class AttentionKernel(Check[list[dict[str, int]]], frozen=True):
    """Every attention layer that the gradient passes through ran the configured kernel, at every sampled
    shape. Flex attention must have been compiled. SDPA's math kernel is a warning."""

    id = "attention_kernel"
    rules_out = "A fallback, or a patch, behind a config that still names the configured implementation."
    cannot_see = (
        "Layers below the first trainable one, and which backend SDPA chose inside a compiled region."
    )
    next_step = (
        "Look for a compilation that failed or hit its limit, `output_attentions`, a config shared with "
        "another model, or a patched attention function."
    )
    is_final = finality.always

    def gather(self, sources: Sources) -> list[dict[str, int]]:
        if not _kernel_named(sources.request):
            raise NotApplicable("asrun does not know the configured attention kernel")
        passes = [{k: n for k, n in graph.kernels.items() if k in _ATTENTION} for graph in graphs_of(sources)]
        if not all(passes):
            raise Unobserved("the gradient passes through no attention kernel that asrun knows")
        if sources.request == "flash" and all(set(kernels) == {"sdpa"} for kernels in passes):
            raise Unobserved("SDPA ran, and may have chosen its flash backend")
        return unless_replaced(self, sources, passes)

    def judge(self, request: Any, evidence: list[dict[str, int]]) -> Outcome:
        wrong = [kernels for kernels in evidence if set(map(_FAST.get, kernels)) != {_kernel_named(request)}]
        layers = listed(
            f"{_SHOWN.get(kind, kind)} in {counted(count, 'layer')}"
            for kind, count in (wrong or evidence)[0].items()
        )
        return Outcome(
            not wrong,
            f"{layers}, in {len(wrong or evidence):,} of {counted(len(evidence), 'sampled backward pass')}",
            _MATH if not wrong and any("sdpa_math" in kernels for kernels in evidence) else None,
        )

    def failures(self, request: Any, evidence: list[dict[str, int]]) -> Iterable[Failure]:
        other = "sdpa" if _kernel_named(request) == "eager" else "eager"
        yield Failure(f"one layer falling back to {other}", request, [evidence[0] | {other: 1}])


def _kernel_named(request: Any) -> str | None:
    return (
        next((kind for kind in ("sdpa", "eager", "flash", "flex") if kind in str(request)), None)
        if isinstance(request, str)
        else None
    )


class _Switch(Check[Fraction], frozen=True):
    """A feature that every sampled backward pass shows if it is configured, and none does if it is not."""

    def judge(self, request: Any, evidence: Fraction) -> Outcome:
        having, total, what, *_ = evidence
        return Outcome(
            having == (total if canonical(request) else 0),
            f"{having:,} of {counted(total, 'sampled backward pass')} {what}",
        )

    def failures(self, request: Any, evidence: Fraction) -> Iterable[Failure]:
        yield Failure("the opposite setting", not canonical(request), evidence)

    def unless_of_another_model(self, sources: Sources, evidence: Fraction) -> Fraction:
        several = len(probes.maybe(sources, Optimizer)) > sources.subject.record.world_size
        if several and 0 < evidence.flawed < evidence.total:
            raise Unobserved(f"only some backward passes {evidence.what}, and the run trains several parts")
        return evidence


class Compiled(_Switch, frozen=True):
    """The gradient passed through compiled code, at every shape that was sampled."""

    id = "compiled"
    rules_out = (
        "Compilation that failed under `suppress_errors`, hit the recompile limit, or whose result is unused."
    )
    cannot_see = "How much of the model is compiled, and the `eager` backend, which leaves no trace."
    next_step = "Run with TORCH_LOGS=recompiles,graph_breaks, and without `suppress_errors`."
    is_final = finality.if_no_later_phase

    def gather(self, sources: Sources) -> Fraction:
        backends, modes = (
            [one.value for one in sources.subject.record.seen.get(f"{IN_FORCE}torch_compile_{option}", [])]
            for option in ("backend", "mode")
        )
        if is_switched_on(sources) and {"eager", "custom"} & set(backends):
            raise Unobserved("this backend leaves no trace in the autograd graph")
        graphs = graphs_of(sources, opaque_when_compiled=False)
        # Libraries compile single operations of their own, such as a loss, beside an uncompiled model.
        having = sum(
            "compiled" in graph.kernels and (bool(backends) or not graph.matmuls) for graph in graphs
        )
        if (
            sources.request
            and not backends
            and any("compiled" in graph.kernels for graph in graphs)
            and not having
        ):
            raise Unobserved("only single operations were compiled, and not through a module")
        named = canonical(sources.request)
        if having and isinstance(named, str) and named not in (*backends, *modes):
            sources.gap = f"torch.compile was not seen to get {shown(sources.request)}"
        return self.unless_of_another_model(sources, Fraction(having, len(graphs), "ran compiled"))


class Recomputed(_Switch, frozen=True):
    """Backward passes recomputed activations if, and only if, gradient checkpointing was configured."""

    id = "recomputed"
    rules_out = "Checkpointing that is switched on and never runs, as in eval mode."
    cannot_see = "How many of the layers are checkpointed."
    next_step = "Keep the model in training mode, and enable checkpointing on the model that is trained."
    is_final = finality.if_no_later_phase

    def gather(self, sources: Sources) -> Fraction:
        # A tiled loss runs its parts again too, so that alone does not show checkpointing that is not asked.
        signs = {"recomputed", "reentrant", *["rerun"] * is_switched_on(sources)}
        if not sources.request and any(each.checkpoints for each in probes.maybe(sources, Layout)):
            raise NotApplicable("FSDP checkpoints the layers itself, for which this must be off")
        graphs = graphs_of(sources)
        having = sum(bool(signs & graph.kernels.keys()) for graph in graphs)
        hidden = all(graph.functions and graph.kernels.keys().isdisjoint(_ATTENTION) for graph in graphs)
        if sources.request and not having and hidden:
            raise Unobserved(
                f"the layers lie inside {listed(graphs[0].functions, 2)}, which may checkpoint them"
            )
        return self.unless_of_another_model(sources, Fraction(having, len(graphs), "recomputed activations"))


class FunctionRan(_Switch, frozen=True):
    """The gradient passed through a fused kernel if, and only if, it was configured.

    `named` is a regular expression for the start of the name of the kernel's autograd function.
    """

    id = "function_ran"
    rules_out = "A kernel that is switched on, and that the framework leaves out for this model or device."
    cannot_see = "Compiled regions, and how many of the layers use it."
    next_step = "Look in the framework's log for why it did not patch the model."

    named: str

    def gather(self, sources: Sources) -> Fraction:
        is_switched_on(sources)
        graphs = graphs_of(sources)
        if any("compiled" in graph.kernels for graph in graphs):
            raise Unobserved("a compiled region hides the names of its kernels")
        having = sum(any(re.match(self.named, name) for name in graph.functions) for graph in graphs)
        return self.unless_of_another_model(sources, Fraction(having, len(graphs), "ran that kernel"))


class Reentrant(Check[bool], frozen=True):
    """Checkpointing used the reentrant variant if, and only if, `use_reentrant` says so."""

    id = "reentrant"
    rules_out = "Checkpointing options that never reached the model."
    cannot_see = "The other options."
    next_step = "Pass the options wherever checkpointing is enabled; a second call replaces them."
    is_final = finality.if_no_later_phase

    def gather(self, sources: Sources) -> bool:
        if not isinstance(sources.request, dict) or "use_reentrant" not in sources.request:
            raise NotApplicable("use_reentrant is not configured")
        kinds = {kind for graph in graphs_of(sources) for kind in graph.kernels} & {"recomputed", "reentrant"}
        if not kinds:
            raise Unobserved("no layer was checkpointed")
        return "reentrant" in kinds

    def judge(self, request: Any, evidence: bool) -> Outcome:
        return Outcome(
            bool(request["use_reentrant"]) == evidence, "reentrant" if evidence else "not reentrant"
        )

    def failures(self, request: Any, evidence: bool) -> Iterable[Failure]:
        yield Failure("the other variant", request, not evidence)
