"""Which attention kernel ran."""

from collections.abc import Iterable
from typing import Any

from asrun_verify.checks import finality
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.checks.excuses import default_was_replaced
from asrun_verify.context.probes import graphs_of
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.values.wording import counted, listed

ATTENTION_KERNELS = ("sdpa", "sdpa_math", "eager", "flash", "flex", "flex_compiled")
_FAST = {"sdpa": "sdpa", "sdpa_math": "sdpa", "eager": "eager", "flash": "flash", "flex_compiled": "flex"}
"""The configured kernel that each counts as. Uncompiled flex attention is slow, and counts as none."""
_SHOWN = {
    "flex": "uncompiled flex attention",
    "flex_compiled": "compiled flex attention",
    "sdpa_math": "SDPA's math kernel",
}
_MATH = "SDPA fell back to its math kernel, which builds the whole score matrix"


LayersByKernel = dict[str, int]
"""The number of attention layers that ran each kernel in one backward pass."""


def _sdpa_may_have_chosen_flash(judged: Judged[list[LayersByKernel]]) -> None:
    if judged.sources.request == "flash" and all(set(kernels) == {"sdpa"} for kernels in judged.evidence):
        raise Unobserved("SDPA ran, and may have chosen its flash backend")


class AttentionKernel(Check[list[LayersByKernel]], frozen=True):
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
    excuses = (_sdpa_may_have_chosen_flash, default_was_replaced)
    is_final = finality.always

    def gather(self, sources: Sources) -> list[LayersByKernel]:
        if not _kernel_named(sources.request):
            raise NotApplicable("asrun does not know the configured attention kernel")
        passes = [
            {k: n for k, n in graph.kernels.items() if k in ATTENTION_KERNELS} for graph in graphs_of(sources)
        ]
        if not all(passes):
            raise Unobserved("the gradient passes through no attention kernel that asrun knows")
        return passes

    def judge(self, request: Any, evidence: list[LayersByKernel]) -> Outcome:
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

    def failures(self, request: Any, evidence: list[LayersByKernel]) -> Iterable[Failure]:
        other = "sdpa" if _kernel_named(request) == "eager" else "eager"
        yield Failure(f"one layer falling back to {other}", request, [evidence[0] | {other: 1}])


def _kernel_named(request: Any) -> str | None:
    return (
        next((kind for kind in ("sdpa", "eager", "flash", "flex") if kind in str(request)), None)
        if isinstance(request, str)
        else None
    )
