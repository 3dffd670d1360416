"""The precision that the matrix products ran in."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.base import IN_FORCE
from asrun_verify.checks import finality
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.checks.excuses import default_was_replaced
from asrun_verify.checks.requests import is_switched_on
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


class MatrixProducts(NamedTuple):
    """The matrix products of the sampled backward passes, and the setting that they are evidence for."""

    setting: str
    by_dtype: Counter[str]
    hidden: int = 0
    """The number of other products, which lie inside autograd functions that do not show their precision."""

    def precision(self, request: Any) -> str:
        """Name the dtype that the model ran in: the configured one if a fifth of the products have it.

        Adapters are often kept out of autocast, and their products outnumber those of their layers.
        """
        wanted = _dtypes(self.setting, request) if _is_on(request) else ()
        enough = (dtype for dtype in wanted if self.by_dtype[dtype] >= self.by_dtype.total() / 5)
        return next(enough, self.by_dtype.most_common(1)[0][0])


def _was_left_off(judged: Judged[MatrixProducts]) -> None:
    """Abstain on a switch that is off, since other things lower the precision too."""
    if not _is_on(request := judged.sources.request):
        dtype = judged.evidence.precision(request)
        raise Unobserved(
            f"matrix products ran in {dtype} because of the weights' dtype or the script's autocast"
        )


def _layers_are_hidden(judged: Judged[MatrixProducts]) -> None:
    """Abstain if the products that could not be seen are enough to change the answer."""
    seen, hidden = judged.evidence.by_dtype.total(), judged.evidence.hidden
    if hidden >= (seen + hidden) / 5:
        raise Unobserved(f"{hidden:,} of {seen + hidden:,} matrix products lie inside fused layers")


def _only_chooses_the_kind(judged: Judged[MatrixProducts]) -> None:
    sources, products = judged.sources, judged.evidence
    was_off = products.precision(sources.request) not in _HALF and not _is_on(sources.setting("amp"))
    if products.setting == "amp_dtype" and was_off:
        raise Unobserved("mixed precision was off, and this only chooses its kind")


def _float32_may_hide_half_precision(judged: Judged[MatrixProducts]) -> None:
    if judged.evidence.precision(judged.sources.request) not in _HALF:
        _layers_are_hidden(judged)


def _weights_have_another_dtype(judged: Judged[MatrixProducts]) -> None:
    """Abstain on a value such as Lightning's `bf16-true`, which is about the weights too, if they differ."""
    request, seen = judged.sources.request, judged.sources.context.record.seen
    weights = [one.value for one in seen.get(IN_FORCE + "dtype", [])]
    if str(request).endswith("-true") and weights and judged.evidence.precision(request) not in weights:
        raise Unobserved(f"{judged.outcome.observed}, but the weights are {weights[0]}")


class Autocast(Check[MatrixProducts], frozen=True):
    """Most matrix products ran in the configured precision. A plain switch stands for either 16-bit kind."""

    id = "autocast"
    rules_out = "Mixed precision that is silently off, or is of the other 16-bit kind."
    cannot_see = "8-bit floats, and a fused layer that returns float32 and does not use `custom_fwd`."
    next_step = (
        "Check that the device supports it, and that the forward pass runs under the framework's autocast."
    )
    excuses = (_was_left_off, _layers_are_hidden, _only_chooses_the_kind, default_was_replaced)
    doubts = (_weights_have_another_dtype, _float32_may_hide_half_precision)

    def gather(self, sources: Sources) -> MatrixProducts:
        is_switched_on(sources)
        setting, request = sources.field.setting or "", sources.request
        if not _dtypes(setting, request):
            raise Unobserved(f"asrun does not know the precision {shown(request)}")
        graphs = graphs_of(sources)
        products = sum((Counter(graph.matmuls) for graph in graphs), Counter[str]())
        if not products:
            raise Unobserved("the gradient passes through no matrix product that asrun can see")
        return MatrixProducts(setting, products, sum(graph.hidden_matmuls for graph in graphs))

    def judge(self, request: Any, evidence: MatrixProducts) -> Outcome:
        dtype = evidence.precision(request)
        is_named = dtype in _dtypes(evidence.setting, request)
        return Outcome(is_named == _is_on(request), f"matrix products in {dtype}")

    def failures(self, request: Any, evidence: MatrixProducts) -> Iterable[Failure]:
        named = _dtypes(evidence.setting, request)
        others = [dtype for dtype in ("float32", *_HALF) if dtype not in named]
        for dtype in others if _is_on(request) else named:
            products = Counter({dtype: evidence.by_dtype.total()})
            yield Failure(f"matrix products in {dtype}", request, evidence._replace(by_dtype=products))

    def is_final(self, sources: Sources) -> bool:
        """Call only the set-up final. A loop that has changed its precision may change it back."""
        return finality.if_no_later_phase(self, sources) and finality.is_at_the_start(sources)


def _is_on(request: Any) -> bool:
    return bool(canonical(request))


def _dtypes(setting: str, request: Any) -> tuple[str, ...]:
    """List the dtypes that the value turns on, or off. There are none for a value that is not known."""
    is_switch = not _is_on(request) or canonical(request) in (True, 1)
    text = (setting if is_switch else str(request)).lower()
    found = next((dtypes for pattern, dtypes in _SPELLINGS.items() if re.search(pattern, text)), ())
    return found or (_HALF if is_switch else ())
