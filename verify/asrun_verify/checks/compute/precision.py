"""The precision that the matrix products ran in."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.checks.requests import is_switched_on, unless_replaced
from asrun_verify.errors import Unobserved
from asrun_verify.facts.context import Sources
from asrun_verify.facts.probes import graphs_of


class Autocast(Check[tuple[str, str]], frozen=True):
    """Most matrix products ran in the configured precision."""

    id = "autocast"
    rules_out = "Mixed precision that is silently off, or is of the other 16-bit kind."
    cannot_see = "Compiled regions and quantised layers."
    next_step = (
        "Check that the device supports it, and that the forward pass runs under the framework's autocast."
    )

    def gather(self, sources: Sources) -> tuple[str, str]:
        is_switched_on(sources)
        products = sum((Counter(graph.matmuls) for graph in graphs_of(sources)), Counter[str]())
        if not products:
            raise Unobserved("the gradient passes through no matrix product")
        evidence = sources.field.setting or "", products.most_common(1)[0][0]
        wanted = _dtype(evidence[0], sources.request or True)
        if sources.request and products[wanted] >= products.total() / 5:
            return evidence[0], wanted  # Adapters are often kept out of autocast, and outnumber their layers.
        if not self.judge(sources.request, evidence).agrees and not sources.request:
            raise Unobserved(
                f"matrix products ran in {evidence[1]} because of the weights' dtype or the script's autocast"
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
