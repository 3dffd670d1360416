"""The path that the computation took, from the autograd graph and the modules' modes."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from asrun_schema import probe_evidence as seen
from asrun_schema.probe_evidence import IN_FORCE, Graph
from asrun_verify import sightings as probes
from asrun_verify.checks.artifacts.defaults import unless_replaced
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.checks.probes.share import FewFlawed, Share
from asrun_verify.compare import same
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.readers.documents import number
from asrun_verify.subject import Sources
from asrun_verify.wording import counted, listed, shown

_ATTENTION = ("sdpa", "sdpa_math", "eager", "flash", "flex")


def _graphs(sources: Sources, opaque_when_compiled: bool = True) -> list[Graph]:
    graphs = [graph for graph in probes.every(sources, Graph) if graph.matmuls or graph.kernels]
    if opaque_when_compiled:
        graphs = [graph for graph in graphs if "compiled" not in graph.kernels]
    if not graphs:
        raise Unobserved("a compiled region hides its kernels, or the loss reaches no layer")
    return graphs


def _switch(sources: Sources) -> bool:
    """A switch that was left off asks nothing: the script may turn the thing on by other means."""
    if sources.request in (None, "auto") or (not sources.request and sources.field.origin == "default"):
        raise NotApplicable("nothing is asked")
    return bool(sources.request)


class AttentionKernel(Check[list[dict[str, int]]], frozen=True):
    """Every attention layer that the gradient passes through ran the requested kernel, at every sampled
    shape."""

    id = "attention_kernel"
    rules_out = "A fallback, or a patch, behind a config that still names the requested implementation."
    cannot_see = "Compiled regions, layers below the first trainable one, and which backend SDPA chose."
    next_step = (
        "Look for `output_attentions`, a config shared with another model, or a patched attention function."
    )

    def gather(self, sources: Sources) -> list[dict[str, int]]:
        if not _family(sources.request):
            raise NotApplicable("no kernel that is known here is asked")
        passes = [{k: n for k, n in graph.kernels.items() if k in _ATTENTION} for graph in _graphs(sources)]
        if not all(passes):
            raise Unobserved("the gradient passes through no attention kernel that is known here")
        return unless_replaced(self, sources, passes)

    def judge(self, request: Any, evidence: list[dict[str, int]]) -> Outcome:
        wrong = [
            kernels
            for kernels in evidence
            if {kind.removesuffix("_math") for kind in kernels} != {_family(request)}
        ]
        layers = listed(
            f"{kind} in {counted(count, 'layer')}" for kind, count in (wrong or evidence)[0].items()
        )
        return Outcome(
            not wrong, f"{layers}, in {len(wrong or evidence):,} of {counted(len(evidence), 'sampled pass')}"
        )

    def failures(self, request: Any, evidence: list[dict[str, int]]) -> Iterable[Failure]:
        other = "sdpa" if _family(request) == "eager" else "eager"
        yield Failure(f"one layer falling back to {other}", request, [evidence[0] | {other: 1}])


def _family(request: Any) -> str | None:
    return (
        next((kind for kind in ("sdpa", "eager", "flash", "flex") if kind in str(request)), None)
        if isinstance(request, str)
        else None
    )


class _Switch(Check[Share], frozen=True):
    """A feature that every sampled pass shows if it is asked for, and none does if it is not."""

    def judge(self, request: Any, evidence: Share) -> Outcome:
        having, total, what, *_ = evidence
        return Outcome(
            having == (total if request else 0), f"{having:,} of {counted(total, 'sampled pass')} {what}"
        )

    def failures(self, request: Any, evidence: Share) -> Iterable[Failure]:
        yield Failure("the opposite request", not request, evidence)


class Compiled(_Switch, frozen=True):
    """The gradient passed through compiled code, at every shape that was sampled."""

    id = "compiled"
    rules_out = (
        "Compilation that failed under `suppress_errors`, hit the recompile limit, or whose result is unused."
    )
    cannot_see = "How much of the model is compiled, and the `eager` backend, which leaves no trace."
    next_step = "Run with TORCH_LOGS=recompiles,graph_breaks, and without `suppress_errors`."

    def gather(self, sources: Sources) -> Share:
        backends = [
            one.value for one in sources.subject.record.seen.get(IN_FORCE + "torch_compile_backend", [])
        ]
        if _switch(sources) and {"eager", "custom"} & set(backends):
            raise Unobserved("this backend leaves no trace in the autograd graph")
        graphs = _graphs(sources, opaque_when_compiled=False)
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
        return Share(having, len(graphs), "ran compiled")


class Recomputed(_Switch, frozen=True):
    """Backward passes ran layers again if, and only if, gradient checkpointing was asked."""

    id = "recomputed"
    rules_out = "Checkpointing that is switched on and never runs, as in eval mode."
    cannot_see = "Compiled regions, and how many of the layers are checkpointed."
    next_step = "Keep the model in training mode, and enable checkpointing on the model that is trained."

    def gather(self, sources: Sources) -> Share:
        _switch(sources)
        graphs = _graphs(sources)
        return Share(
            sum(bool({"recomputed", "reentrant"} & graph.kernels.keys()) for graph in graphs),
            len(graphs),
            "ran layers again",
        )


class Reentrant(Check[bool], frozen=True):
    """Checkpointing used the reentrant variant if, and only if, `use_reentrant` says so."""

    id = "reentrant"
    rules_out = "Checkpointing options that never reached the model."
    cannot_see = "The other options."
    next_step = "Pass the options wherever checkpointing is enabled; a second call replaces them."

    def gather(self, sources: Sources) -> bool:
        if not isinstance(sources.request, dict) or "use_reentrant" not in sources.request:
            raise NotApplicable("no variant is asked")
        kinds = {kind for graph in _graphs(sources) for kind in graph.kernels} & {"recomputed", "reentrant"}
        if not kinds:
            raise Unobserved("no layer was checkpointed")
        return "reentrant" in kinds

    def judge(self, request: Any, evidence: bool) -> Outcome:
        return Outcome(
            bool(request["use_reentrant"]) == evidence, "reentrant" if evidence else "not reentrant"
        )

    def failures(self, request: Any, evidence: bool) -> Iterable[Failure]:
        yield Failure("the other variant", request, not evidence)


class Autocast(Check[tuple[str, str]], frozen=True):
    """Most matrix products ran in the requested precision."""

    id = "autocast"
    rules_out = "Mixed precision that is silently off, or is of the other 16-bit kind."
    cannot_see = "Compiled regions and quantised layers."
    next_step = (
        "Check that the device supports it, and that the forward pass runs under the framework's autocast."
    )

    def gather(self, sources: Sources) -> tuple[str, str]:
        _switch(sources)
        products = sum((Counter(graph.matmuls) for graph in _graphs(sources)), Counter[str]())
        if not products:
            raise Unobserved("the gradient passes through no matrix product")
        evidence = sources.field.setting or "", products.most_common(1)[0][0]
        wanted = _dtype(evidence[0], sources.request or True)
        if sources.request and products[wanted] >= products.total() / 5:
            return evidence[0], wanted  # Adapters are often kept out of autocast, and outnumber their layers.
        if not self.judge(sources.request, evidence).agrees and not sources.request:
            raise Unobserved(
                f"products ran in {evidence[1]} by the weights' own dtype, or by the script's autocast"
            )
        return unless_replaced(self, sources, evidence)

    def judge(self, request: Any, evidence: tuple[str, str]) -> Outcome:
        setting, dtype = evidence
        return Outcome(
            (dtype == _dtype(setting, request or True)) == bool(request), f"matrix products in {dtype}"
        )

    def failures(self, request: Any, evidence: tuple[str, str]) -> Iterable[Failure]:
        yield Failure(
            "another precision", request, (evidence[0], "other" if request else _dtype(evidence[0], True))
        )


def _dtype(setting: str, request: Any) -> str:
    text = setting if request is True else str(request)
    return (
        "bfloat16"
        if "bf" in text
        else "float16"
        if "16" in text
        else "float64"
        if "64" in text
        else "float32"
    )


class DropoutActive(Check[tuple[list[float], int, int]], frozen=True):
    """The trained modules have dropout at the requested rate, and were in training mode at most backward
    passes."""

    id = "dropout_active"
    rules_out = "A model that trains in eval mode, as after an evaluation, or a rate that never reached it."
    cannot_see = "A mode that is switched back between the forward and the backward pass."
    next_step = (
        "Call `model.train()` before each epoch: `from_pretrained` and evaluation leave it in eval mode."
    )

    def gather(self, sources: Sources) -> tuple[list[float], int, int]:
        reports, part = (
            probes.every(sources, seen.Dropout),
            "lora" if sources.field.setting == "lora.lora_dropout" else "model",
        )
        rates, asked = reports[0].rates.get(part, []), number(sources.request)
        if not any(rates) and (not asked or sources.setting("disable_dropout")):
            if asked == 0 and rates:
                return rates, 1, 1
            raise NotApplicable("there is no dropout, or the trainer removes it")
        if asked is not None and (not rates or (not asked and part == "model")):
            raise Unobserved("no dropout among the trained modules is known to be this one")
        return rates, sum(one.active for one in reports), sum(one.passes for one in reports)

    def judge(self, request: Any, evidence: tuple[list[float], int, int]) -> Outcome:
        rates, active, passes = evidence
        has_rate = number(request) is None or any(same(request, rate, 1e-6) for rate in rates)
        return Outcome(
            has_rate and active > 0.75 * passes,
            f"dropout of {listed(map(shown, rates))}, on in {active:,} of {passes:,} passes",
        )

    def failures(self, request: Any, evidence: tuple[list[float], int, int]) -> Iterable[Failure]:
        yield Failure("eval mode", request, (evidence[0], 0, evidence[2]))


class DropoutOff(Check[list[float]], frozen=True):
    """The trained modules have no dropout left if, and only if, it was to be disabled."""

    id = "dropout_off"
    rules_out = "Dropout that makes a policy differ from its reference before any training."
    cannot_see = "A model that never had dropout, and dropout that is not a module."
    next_step = "Set the model's dropout rates to 0."

    def gather(self, sources: Sources) -> list[float]:
        _switch(sources)
        rates = [rate for part in probes.latest(sources, seen.Dropout).rates.values() for rate in part]
        if not self.judge(sources.request, rates).agrees and (
            not sources.request or sources.field.origin == "default"
        ):
            raise Unobserved("the model has no dropout to keep, or has some that is not a module")
        return rates

    def judge(self, request: Any, evidence: list[float]) -> Outcome:
        return Outcome(any(evidence) != bool(request), f"dropout of {shown(max(evidence, default=0.0))}")


_LOSS_NODES = {
    "sigmoid": "LogSigmoid",
    "hinge": "Relu",
    "nll": "EvenItems",
    "dft": "WeightedItems",
    "ipo": "Pow",
    "regression": "MseLoss",
    "single_label_classification": "NllLoss",
    "multi_label_classification": "BinaryCrossEntropy",
}


class LossForm(FewFlawed, frozen=True):
    """The operations nearest to the loss include the one that the named loss is made of."""

    id = "loss_form"
    tolerated = 0.0
    rules_out = "A loss type or a problem type that was ignored."
    cannot_see = (
        "Losses other than SFT's nll and dft, DPO's sigmoid, hinge and IPO, and the three problem types."
    )
    next_step = "Look for a `compute_loss` of your own, or labels of a dtype that chooses another loss."

    def gather(self, sources: Sources) -> Share:
        if sources.field.origin == "default":
            raise Unobserved("left at its default, which a loss of the script's own may replace")
        names = sources.request if isinstance(sources.request, list) else [sources.request]
        if not all(isinstance(name, str) and name in _LOSS_NODES for name in names):
            raise Unobserved("this loss leaves no mark that is known here")
        graphs, nodes = _graphs(sources), [_LOSS_NODES[name] for name in names]
        if "Items" in nodes[0] and not all(any("Items" in kind for kind in graph.head) for graph in graphs):
            raise Unobserved("the loss is not a plain sum over log-probabilities")
        lacking = sum(
            not all(any(re.match(node, kind) for kind in graph.head) for node in nodes) for graph in graphs
        )
        return Share(lacking, len(graphs), f"sampled passes have no {listed(nodes)} near the loss")
