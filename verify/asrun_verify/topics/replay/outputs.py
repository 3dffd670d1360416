"""Checks that the subject's outputs are the trained model's, and not its base's."""

import math
from collections.abc import Iterable, Iterator
from statistics import pstdev
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.replay import ReferenceOutputs, Replay
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.context.sources import Sources
from asrun_verify.errors import Unobserved
from asrun_verify.topics.replay.evidence import note_origin, replay_of
from asrun_verify.topics.replay.shift import Point, Shift, fit, log_odds, typical

# docs/guides/replay.md has the measurements that these limits come from.
ROUNDING = {16: 0.4, 8: 0.6, 0: 3.0}
"""By the fewest bits of a weight, the furthest that rounding is taken to move an output, in log-odds."""
FURTHEST_CONFIRMED = 1.0
"""Only the coarsest quantisations move a model further than this, and a fault could hide behind those."""
LEAST_SHARE, MOST_SHARE = 0.7, 1.3
STANDARD_ERRORS = 4
"""A share counts as outside those limits only if it is so many standard errors beyond one."""
_FEWEST_PREDICTIONS = 20
_SMALLEST_SHIFT = 1e-3
"""Two runs of one model in float32 can differ by this much."""
_NO_FINE_TUNE = 0.2
_FOLLOWS = 0.75
"""With less scatter than this share of its size, a shift has the direction of the trained one."""
_SPREAD_OF_LOG_ODDS = 2.0
"""Other outputs are scaled to this spread, so that the same limits hold for them."""


class Outputs(NamedTuple):
    """The subject's outputs beside the reference's."""

    points: list[Point]
    bits: float
    """The precision of the subject or of the trained model, whichever is lower. 0 if it is unknown."""
    why_no_base: str | None

    @property
    def rounding(self) -> float:
        return next(limit for bits, limit in ROUNDING.items() if round(self.bits) >= bits)

    @property
    def shift(self) -> Shift:
        return fit(self.points)

    @property
    def distance(self) -> float:
        return typical([point.found - point.trained for point in self.points])


def _base_is_unknown(judged: Judged[Outputs]) -> None:
    if reason := judged.evidence.why_no_base:
        raise Unobserved(f"it is near the trained model, but so may its base be: {reason}")


def _too_faint_to_tell(judged: Judged[Outputs]) -> None:
    shift = judged.evidence.shift
    if shift.size < _SMALLEST_SHIFT:
        raise Unobserved("the training did not move the model on the fixed inputs")
    if shift.scatter > shift.size:
        raise Unobserved(
            f"rounding or quantising moved the model by {shift.scatter:.2g}, which is more than the "
            f"training did ({shift.size:.2g}), so the fine-tune cannot be told from its base"
        )
    if not LEAST_SHARE + shift.error <= shift.share <= MOST_SHARE - shift.error:
        raise Unobserved(f"{judged.outcome.observed}, which is too uncertain to call right or wrong")


def _too_far_to_tell(judged: Judged[Outputs]) -> None:
    if (distance := judged.evidence.distance) > FURTHEST_CONFIRMED:
        raise Unobserved(
            f"its outputs are {distance:.2g} from the trained ones, which a fault can cause as well as "
            "a very coarse quantisation"
        )


class ReplayedOutputs(Check[Outputs], frozen=True):
    """On a few fixed inputs, the subject's shift from the base follows the trained model's shift: 70% to
    130% of it survives, and nothing else has moved the model further than rounding does at its precision."""

    id = "replayed_outputs"
    rules_out = (
        "The base served without its adapter, an adapter at another scale, and another model or config."
    )
    cannot_see = (
        "Long contexts, the sampling settings, and a fault that moves the model less than rounding may."
    )
    next_step = (
        "Check that the server has loaded this model, and its adapter at the trained scale. "
        "`manifest verify` shows what a merge or a quantisation lost."
    )
    doubts = (_base_is_unknown, _too_faint_to_tell, _too_far_to_tell)
    shows_figures_in_doubt = True

    def gather(self, sources: Sources) -> Outputs:
        replay = replay_of(sources)
        if (outputs := replay.outputs) is None or not replay.values:
            raise Unobserved(replay.missing.get("outputs", "the outputs were not seen"))
        points = list(_points(replay, outputs))
        if not all(math.isfinite(p.base) and math.isfinite(p.trained) for p in points):
            raise Unobserved("the reference's outputs are not finite")
        if len({point.group for point in points}) < max(_FEWEST_PREDICTIONS, len(outputs.predictions) / 2):
            raise Unobserved("too few of its predictions can be compared with the trained model's")
        if not any(each.tokens for each in outputs.predictions):
            scale = _SPREAD_OF_LOG_ODDS / (pstdev(point.trained for point in points) or 1)
            points = [Point(p.group, p.base * scale, p.trained * scale, p.found * scale) for p in points]
        note_origin(sources, replay.outputs_from)
        why_no_base = None if outputs.has_base else replay.missing.get("base", "name the base with --base")
        return Outputs(points, min(replay.bits or 0, outputs.bits), why_no_base)

    def judge(self, request: Any, evidence: Outputs) -> Outcome:
        points = evidence.points
        if not all(math.isfinite(point.found) for point in points):
            return Outcome(
                False, "outputs that are NaN or infinite, or of another size than the trained model's"
            )
        shift, figures = evidence.shift, {} if evidence.why_no_base else _figures(evidence)
        margin = STANDARD_ERRORS * shift.error
        is_off = not LEAST_SHARE - margin <= shift.share <= MOST_SHARE + margin
        if (is_off and shift.size >= _SMALLEST_SHIFT) or evidence.distance > evidence.rounding:
            return Outcome(False, _likely_cause(evidence), figures=figures)
        moved = f"training moved the outputs by {shift.size:.2g}, all else by {shift.scatter:.2g}"
        return Outcome(True, f"{_share(shift)}; {moved}", figures=figures)

    def failures(self, request: Any, evidence: Outputs) -> Iterable[Failure]:
        """Give the base, and twice the adapter, the same noise as the subject has."""
        share = evidence.shift.share
        for name, other in (("the base model", 0), ("the adapter applied twice", 2)):
            points = [
                p._replace(found=p.found + (other - share) * (p.trained - p.base)) for p in evidence.points
            ]
            yield Failure(name, request, evidence._replace(points=points))


def _share(shift: Shift) -> str:
    return f"{round(shift.share, 2) + 0:.0%} ± {2 * shift.error:.0%} of the fine-tune's effect"


def _likely_cause(evidence: Outputs) -> str:
    """Name what the outputs look like. A model does not follow its adapter's scale in a straight line."""
    shift = evidence.shift
    from_base = typical([point.found - point.base for point in evidence.points])
    is_scaled = shift.scatter <= max(evidence.rounding, _FOLLOWS * abs(shift.share) * shift.size)
    if not evidence.why_no_base and abs(shift.share) < _NO_FINE_TUNE and from_base <= evidence.rounding:
        cause = "the adapter is not loaded or its scale is far too small"
        return f"the base model, as when {cause}: {_share(shift)}"
    if not evidence.why_no_base and is_scaled and not LEAST_SHARE <= shift.share <= MOST_SHARE:
        other = "one that is applied twice" if shift.share > 1 else "a merge that rounded it away"
        return f"{_share(shift)}, as with an adapter at the wrong scale, or {other}"
    return (
        f"outputs {evidence.distance:.2g} from the trained ones, where rounding explains "
        f"{evidence.rounding:g}, as with another model or config, or a strong adapter at the wrong scale"
    )


def _points(replay: Replay, outputs: ReferenceOutputs) -> Iterator[Point]:
    rows = zip(outputs.predictions, replay.values, replay.floors, strict=False)
    for group, (prediction, values, floor) in enumerate(rows):
        if values and len(values) != len(prediction.trained):
            values = [math.nan] * len(prediction.trained)
        for base, trained, found in zip(
            prediction.base or prediction.trained, prediction.trained, values, strict=False
        ):
            # A token that was not listed lies below the floor, where the base's value is the best guess.
            three = (
                base,
                trained,
                min(base, -math.inf if floor is None else floor) if found is None else found,
            )
            yield Point(group, *(map(log_odds, three) if prediction.tokens else three))


def _figures(evidence: Outputs) -> dict[str, Any]:
    pairs = [[round(p.trained - p.base, 4), round(p.found - p.base, 4)] for p in evidence.points]
    return {"shift": {**evidence.shift._asdict(), "distance": evidence.distance, "points": pairs}}
