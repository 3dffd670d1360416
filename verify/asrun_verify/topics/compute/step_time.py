"""A configured fast path, compared with the time that the steps took."""

from bisect import bisect_right
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.base import UNSAMPLED_SHAPES
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.context.sources import LaunchContext, Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.record import step_times
from asrun_verify.record.launches import read_launches, read_manifest
from asrun_verify.record.step_times import Buckets
from asrun_verify.storage.parsed_files import Files
from asrun_verify.topics.compute.attention import AttentionKernel
from asrun_verify.topics.compute.kernels import Compiled
from asrun_verify.values.wording import duration

FEWEST_SLOW_STEPS = 5
LEAST_SLOW_SHARE = 0.1
LEAST_EXCESS = 0.005
"""The least delay that counts, in seconds. A time slice costs about this much on any busy machine."""
UNKNOWN_WIDTH_ALLOWANCE = 3.0
"""How much more the steps that gave no width may differ, through their widths alone."""
_DIRECT_CHECKS: dict[str | None, Check[Any]] = {
    "attn_implementation": AttentionKernel(),
    "torch_compile": Compiled(),
}


class StepTimes(NamedTuple):
    """A launch's step times by width, and the medians of a baseline run."""

    buckets: Buckets
    baseline: dict[str, float] | None
    expects_fast_path: bool
    """Whether the user configured a fast path."""


def baseline_of(files: Files) -> dict[str, float]:
    """Return the median step time of a recorded run, by width."""
    manifest = read_manifest(files.tree)
    lineage = read_launches(manifest[0], files.tree).records if manifest else []
    buckets = step_times.by_width(
        step_times.on_the_device(each) for _, record in lineage for each in record.processes
    )
    if not buckets:
        raise Unobserved(f"the baseline {files.tree.name} has no recorded steps")
    return step_times.medians(buckets)


def _buckets(context: LaunchContext) -> Buckets:
    return step_times.by_width(map(step_times.on_the_device, context.record.processes))


def _was_seen_directly(judged: Judged[StepTimes]) -> bool:
    """Tell whether the autograd graph showed the configured fast path, at every shape of the batches."""
    sources = judged.sources
    check, aside = _DIRECT_CHECKS.get(sources.field.setting), sources.aside()
    with suppress(Unobserved, NotApplicable):
        if check and judged.consult(check, aside).outcome.agrees:
            return not aside.gap and not sources.context.record.trouble(UNSAMPLED_SHAPES.name)
    return False


def _machine_was_busy(judged: Judged[StepTimes]) -> None:
    """Abstain on uneven steps if the kernel itself was seen. A budget and a baseline still count."""
    if judged.would_agree(judged.evidence._replace(expects_fast_path=False)) and _was_seen_directly(judged):
        raise Unobserved(f"{judged.outcome.observed}, but the configured kernel was seen to run")


class StepTime(Check[StepTimes], frozen=True):
    """Step times show no fallback from the configured fast path.

    Time spent generating is left out, as is each process's first step, and the rest are grouped by width
    (×1.25). A partial fallback is a group in which at least 5 steps, and 10%, take over `slowdown` times its
    p10; three times that for steps that gave no width. A total fallback needs a budget (`p50_below`, in
    seconds) or a `baseline` run, whose medians the run may exceed `slowdown` times. With neither this is a
    guard, and a budget that a run `fallback` times slower would also meet is inert. Uneven steps are no fault
    where the autograd graph showed the configured kernel at every shape.
    """

    id = "step_time"
    rules_out = "An attention kernel or a compilation that silently fell back to a much slower path."
    cannot_see = "A fallback that costs less than `slowdown`, and the cause of a slowdown."
    next_step = "Look for fallback and recompilation warnings at the slow widths, and profile one slow step."
    excuses = (_machine_was_busy,)

    p50_below: float | None = None
    baseline: dict[str, float] | None = None
    slowdown: float = 3.0
    fallback: float = 20.0

    def is_guard(self) -> bool:
        return self.p50_below is None and self.baseline is None

    def gather(self, sources: Sources) -> StepTimes:
        sources.steps()
        buckets = sources.once(_buckets)
        if not buckets:
            raise Unobserved("the launch took only one step, and the first is left out")
        given = sources.context.elsewhere.baseline
        baseline = baseline_of(given) if given else self.baseline
        if baseline and self.p50_below is None and not baseline.keys() & step_times.medians(buckets).keys():
            sources.gap = "the baseline has no steps with batches of the same size"
        is_user_set = sources.field.origin != "default" and sources.request not in (False, None)
        return StepTimes(buckets, baseline, is_user_set or sources.field.origin == "declared")

    def judge(self, request: Any, evidence: StepTimes) -> Outcome:
        figures = step_times.summary(evidence.buckets)
        partial = self._partial(evidence.buckets) if evidence.expects_fast_path else None
        problem = partial or self._total(figures, evidence.baseline)
        observed = problem or f"p50 {duration(figures['p50'])} over {figures['n']:,} steps"
        return Outcome(problem is None, observed, figures={"step_times": figures})

    def _partial(self, buckets: Buckets) -> str | None:
        for bucket, times in buckets.items():
            known = bucket != step_times.UNKNOWN_WIDTH
            factor, fast = (
                self.slowdown * (1 if known else UNKNOWN_WIDTH_ALLOWANCE),
                step_times.percentile(times, 10),
            )
            slow = times[bisect_right(times, max(fast * factor, fast + LEAST_EXCESS)) :]
            if len(slow) >= max(FEWEST_SLOW_STEPS, LEAST_SLOW_SHARE * len(times)):
                width = f" of about {step_times.width_of(bucket):,} tokens" if known else ""
                typical = duration(step_times.percentile(slow, 50))
                return (
                    f"{len(slow):,} of {len(times):,} steps{width} took {typical}, compared with "
                    f"{duration(fast)}"
                )
        return None

    def _total(self, figures: dict[str, Any], baseline: dict[str, float] | None) -> str | None:
        if self.p50_below is not None and figures["p50"] >= self.p50_below:
            return f"p50 {duration(figures['p50'])}, over the budget of {duration(self.p50_below)}"
        pairs = [
            (now, baseline[w]) for w, now in figures["p50_by_width"].items() if baseline and w in baseline
        ]
        slower = [(now, then) for now, then in pairs if now > self.slowdown * then]
        if 2 * len(slower) > len(pairs):
            now, then = slower[len(slower) // 2]
            return f"p50 {duration(now)}, compared with {duration(then)} at the same width in the baseline"
        return None

    def failures(self, request: Any, evidence: StepTimes) -> Iterable[Failure]:
        slowed = {bucket: [t * self.fallback for t in times] for bucket, times in evidence.buckets.items()}
        yield Failure(
            f"every step taking {self.fallback:g}× as long", request, evidence._replace(buckets=slowed)
        )
