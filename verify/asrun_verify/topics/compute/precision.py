"""The precision that the matrix products ran in."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from asrun_schema.probe_evidence.base import IN_FORCE
from asrun_verify.checks import finality
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.checks.requests import is_switched_on, unless_replaced
from asrun_verify.context.probes import graphs_of
from asrun_verify.context.sources import Sources
from asrun_verify.errors import Unobserved
from asrun_verify.settings.comparisons import canonical
from asrun_verify.values.wording import shown

_HALF = ("bfloat16", "float16")
_SPELLINGS = {
    r"bf(loat)?16": ("bfloat16",),
    r"(?<!\d)16|half": ("float16",),
    r"(?<!\d)64|double": ("float64",),
    r"(?<!\d)32|^float$": ("float32",),
    r"^(amp|mixed|autocast|native)$": _HALF,
}


class Autocast(Check[tuple[str, str]], frozen=True):
    """Most matrix products ran in the configured precision. A plain switch stands for either 16-bit kind."""

    id = "autocast"
    rules_out = "Mixed precision that is silently off, or is of the other 16-bit kind."
    cannot_see = "8-bit floats, and the inside of fused layers."
    next_step = (
        "Check that the device supports it, and that the forward pass runs under the framework's autocast."
    )
    is_final = finality.if_no_later_phase

    def gather(self, sources: Sources) -> tuple[str, str]:
        is_switched_on(sources)
        setting, request = sources.field.setting or "", sources.request
        if not (wanted := _dtypes(setting, request)):
            raise Unobserved(f"asrun does not know the precision {shown(request)}")
        products = sum((Counter(graph.matmuls) for graph in graphs_of(sources)), Counter[str]())
        if not products:
            raise Unobserved("the gradient passes through no matrix product")
        # Adapters are often kept out of autocast, and outnumber their layers.
        enough = [dtype for dtype in wanted if _is_on(request) and products[dtype] >= products.total() / 5]
        evidence = setting, (enough or [products.most_common(1)[0][0]])[0]
        if not self.judge(request, evidence).agrees:
            if not _is_on(request):
                raise Unobserved(
                    f"matrix products ran in {evidence[1]} because of the weights' dtype or the script's "
                    "autocast"
                )
            if setting == "amp_dtype" and evidence[1] not in _HALF and not _is_on(sources.setting("amp")):
                raise Unobserved("mixed precision was off, and this only chooses its kind")
        weights = [one.value for one in sources.subject.record.seen.get(IN_FORCE + "dtype", [])]
        if str(request).endswith("-true") and weights and evidence[1] not in weights:
            sources.gap = f"the weights are {weights[0]}"
        return unless_replaced(self, sources, evidence)

    def judge(self, request: Any, evidence: tuple[str, str]) -> Outcome:
        setting, dtype = evidence
        return Outcome((dtype in _dtypes(setting, request)) == _is_on(request), f"matrix products in {dtype}")

    def failures(self, request: Any, evidence: tuple[str, str]) -> Iterable[Failure]:
        other = "other" if _is_on(request) else _dtypes(evidence[0], request)[0]
        yield Failure("another precision", request, (evidence[0], other))


def _is_on(request: Any) -> bool:
    return bool(canonical(request))


def _dtypes(setting: str, request: Any) -> tuple[str, ...]:
    """Those that the value turns on, or off. Empty for a value that is not known."""
    is_switch = not _is_on(request) or canonical(request) in (True, 1)
    text = (setting if is_switch else str(request)).lower()
    found = next((dtypes for pattern, dtypes in _SPELLINGS.items() if re.search(pattern, text)), ())
    return found or (_HALF if is_switch else ())
