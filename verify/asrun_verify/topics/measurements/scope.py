"""What a gate's answer holds for: the model that its threshold was set on, and the regimes it sampled."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.context.measurements import Named, in_notes, in_record, in_run
from asrun_verify.context.sources import Sources
from asrun_verify.errors import Unobserved
from asrun_verify.tensors.model_identity import weights_digest
from asrun_verify.topics.measurements.measurement import reading_of
from asrun_verify.values.wording import counted, listed, shown

Regime = tuple[float, float] | float | str
SampledRegimes = dict[str, list[Any]]
"""For each axis, the values that the items of the gates had on it."""


class CalibratedModels(NamedTuple):
    """The model that a threshold was calibrated on, and the one that it now judges."""

    calibrated: Named
    judged: Named


class Calibration(Check[CalibratedModels], frozen=True):
    """The threshold was calibrated on outputs of the model that it now judges, known by its weights."""

    id = "calibration"
    rules_out = "A threshold that was carried over from another model, whose outputs read differently."
    cannot_see = "Whether the calibration was sound, or really used the model that is named."
    next_step = "Calibrate the threshold on this model's outputs."

    def gather(self, sources: Sources) -> CalibratedModels:
        reading = reading_of(sources)
        if reading.calibrated_on is None:
            raise Unobserved("the measurement does not say what its threshold was calibrated on")
        judged = reading.model or Named("this artifact", weights_digest(sources.files))
        return CalibratedModels(reading.calibrated_on, judged)

    def judge(self, request: Any, evidence: CalibratedModels) -> Outcome:
        calibrated, judged = evidence
        same = calibrated.sha256 == judged.sha256
        which = "the same weights as" if same else "another model than"
        return Outcome(same, f"the threshold was calibrated on {calibrated}, {which} {judged}")

    def failures(self, request: Any, evidence: CalibratedModels) -> Iterable[Failure]:
        yield Failure("another model", request, evidence._replace(calibrated=Named("another", "")))


class RegimeCoverage(Check[SampledRegimes], frozen=True):
    """Each regime of `production` holds an item of some gated measurement of this artifact.

    `production` maps an axis, such as the output's length, to its regimes: `[low, high]` ranges with both
    ends included, single numbers, or labels.
    """

    id = "coverage"
    rules_out = "Gates that all sample short outputs or contexts, for a model that will produce long ones."
    cannot_see = "Axes that nobody declared, and whether a regime has enough items."
    next_step = "Add items from those regimes to a gate, and give their values as `regimes`."

    production: dict[str, list[Regime]]

    def __post_init__(self) -> None:
        if not self.production or not all(self.production.values()):
            raise ValueError("production needs at least one axis, and a regime on each")

    def gather(self, sources: Sources) -> SampledRegimes:
        model, context = reading_of(sources).model, sources.context
        found = [*in_record(context.fields, context.record), *in_notes(context.facts.get("notes", []))]
        if context.launch is None and context.files:
            found += in_run(context.files.tree)
        samples: SampledRegimes = {}
        for reading in (each.reading for each in found if each.gated and each.reading.model == model):
            for axis, values in reading.regimes.items():
                pairs = zip(values, reading.results, strict=True)
                samples.setdefault(axis, []).extend(value for value, result in pairs if result is not None)
        return samples

    def judge(self, request: Any, evidence: SampledRegimes) -> Outcome:
        faults = []
        for axis, regimes in self.production.items():
            values = evidence.get(axis, [])
            if empty := [_spelt(r) for r in regimes if not any(_holds(r, value) for value in values)]:
                faults.append(f"{axis} {listed(empty)} (sampled: {_span(values)})")
        if faults:
            return Outcome(False, f"no gate sampled {'; '.join(faults)}")
        return Outcome(True, f"gates sampled {counted(sum(map(len, self.production.values())), 'regime')}")

    def failures(self, request: Any, evidence: SampledRegimes) -> Iterable[Failure]:
        yield Failure("gates that sample nothing", request, {})


def _holds(regime: Regime, value: Any) -> bool:
    if isinstance(regime, tuple):
        return isinstance(value, (int, float)) and regime[0] <= value <= regime[1]
    return bool(regime == value)


def _spelt(regime: Regime) -> str:
    return " to ".join(map(shown, regime)) if isinstance(regime, tuple) else shown(regime)


def _span(values: list[Any]) -> str:
    if values and all(isinstance(value, (int, float)) for value in values):
        return f"{shown(min(values))} to {shown(max(values))}"
    return listed(sorted(set(map(shown, values)))) or "nothing"
