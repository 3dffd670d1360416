"""The series of learning rates, and the faults that its checks must be able to tell from health."""

import math

import pytest

from asrun_schema.probe_evidence.optimizer import Rates
from asrun_schema.probe_evidence.training import Ending
from asrun_verify.topics.learning_rate.decay import DecayShape, RateFloor, RateLasts
from asrun_verify.topics.learning_rate.drops import DecayInterval
from asrun_verify.topics.learning_rate.peak import StepRate
from asrun_verify.topics.learning_rate.rise import WarmupEnds, WarmupLength, WarmupStart
from asrun_verify.topics.learning_rate.scaling import RateScaled
from asrun_verify.topics.learning_rate.series import RateSeries
from verdicts.probed_launch import verdict

pytestmark = pytest.mark.usefixtures("here")


def series_of(*rates):
    return RateSeries(range(1, len(rates) + 1), rates)


def by_epoch(check, settings, rates):
    """Judge a whole run that held each learning rate for an epoch of four steps."""
    steps = [rate for rate in rates for _ in range(4)]
    return verdict(check, settings, Ending(epochs=len(rates)), rates=steps)


def test_the_peak_divides_a_series_into_its_warmup_and_its_decay():
    series = series_of(0, 0, 2, math.nan, 4, 4, 2, 2, 1)
    assert series.peak == (4, 4)
    assert (series.warmup_steps, series.warmup_stride, series.is_rising) == (4, 2, False)
    assert series.decay == [(4, 4), (6, 2), (8, 1)]
    assert series.drops == [(6, 0.5), (8, 0.5)]


@pytest.mark.parametrize(("rates", "rising"), [((1, 2, 3), True), ((1, 2, 3, 3, 3), False), ((3, 3), False)])
def test_a_series_is_rising_until_it_holds_its_peak(rates, rising):
    assert series_of(*rates).is_rising == rising


def test_one_step_before_the_warmup_is_the_highest_but_not_the_peak():
    series = series_of(8, 1, 2, 3)
    assert (series.highest, series.peak) == (8, (3, 3))


@pytest.mark.parametrize(
    ("steps", "expected"), [(20, "confirmed"), (4, "contradicted"), (60, "contradicted")]
)
def test_a_warmup_is_measured_past_a_first_step_at_the_peak(steps, expected):
    rates = [0.01, *(0.01 * min(1, done / 20) for done in range(1, 80))]
    assert verdict(WarmupEnds(), {"warmup_steps": steps}, rates=rates) == expected


def test_no_warmup_is_seen_in_learning_rates_that_could_not_be_read():
    assert verdict(WarmupEnds(), {"warmup_steps": 4}, rates=[None] * 9) == "unobserved"


@pytest.mark.parametrize(
    ("rates", "expected"),
    [
        ([0, 0.005, 0.01], "confirmed"),
        ([0, 0.002, 0.004], "never reached"),
        ([0, 0.002, 0.004, 0.006], "contradicted"),
        ([0, 0.002, 0.004, 0.003], "confirmed"),
    ],
)
def test_a_warmup_in_the_last_epoch_is_over_only_if_it_came_to_the_peak(rates, expected):
    settings = {"warmup_epochs": 2, "learning_rate": 0.01}
    assert by_epoch(WarmupLength("epochs"), settings, rates) == expected


@pytest.mark.parametrize(
    ("rates", "expected"), [([0.01] * 4, "confirmed"), ([0.0] * 4, "inert"), ([0.01], "never reached")]
)
def test_no_warmup_is_confirmed_only_where_one_would_have_shown(rates, expected):
    assert verdict(WarmupLength(), {"warmup_steps": 0}, Ending(), rates=rates) == expected


@pytest.mark.parametrize(
    ("start", "epochs", "rates", "expected"),
    [
        (0.001, 2, [0.001, 0.0055, 0.01], "confirmed"),
        (0, 2, [0], "confirmed"),
        (0.001, 2, [0, 0.005, 0.01], "contradicted"),
        (0.01, 0, [0.01, 0.005], "never reached"),
    ],
)
def test_the_start_of_a_warmup(start, epochs, rates, expected):
    assert by_epoch(WarmupStart(), {"warmup_lr": start, "warmup_epochs": epochs}, rates) == expected


@pytest.mark.parametrize(("rates", "expected"), [([10, 5, 1.4], "confirmed"), ([1.5, 1.45, 1.4], "inert")])
def test_a_floor_that_a_decay_to_zero_would_have_come_as_near_to(rates, expected):
    assert by_epoch(RateFloor(), {"min_lr": 1}, rates) == expected


@pytest.mark.parametrize(
    ("name", "rates", "expected"),
    [
        ("step", [1, 0.1], "confirmed"),
        ("step", [1, 1, 0.5, 0.5], "confirmed"),
        ("step", [1, 0.5], "never reached"),
        ("linear", [1 - epoch / 8 for epoch in range(8)], "confirmed"),
        ("cosine", [1 - epoch / 8 for epoch in range(8)], "contradicted"),
        ("cosine", [1 + math.cos(math.pi * epoch / 8) for epoch in range(8)], "confirmed"),
    ],
)
def test_a_decay_is_told_from_the_other_curves_over_the_same_epochs(name, rates, expected):
    assert by_epoch(DecayShape(), {"lr_scheduler_type": name}, rates) == expected


@pytest.mark.parametrize(("interval", "expected"), [(2, "confirmed"), (3, "contradicted")])
def test_the_interval_between_drops(interval, expected):
    assert by_epoch(DecayInterval(), {"lr_decay_interval": interval}, [1, 1, 0.1, 0.1, 0.01]) == expected


@pytest.mark.parametrize(("rates", "expected"), [([2, 1, 0], "confirmed"), ([2, 1, 0, 0], "contradicted")])
def test_only_the_last_epoch_may_run_at_zero(rates, expected):
    assert by_epoch(RateLasts(), {"lr_scheduler_type": "linear"}, rates) == expected


@pytest.mark.parametrize(("peaks", "expected"), [([0.02], "confirmed"), ([0.02, 0.04], "inert")])
def test_a_rate_scaled_by_two_ranks_is_inert_beside_a_group_at_twice_that(peaks, expected):
    groups = Rates([([peak], peak, peak) for peak in peaks])
    rate, scaling = {"learning_rate": 0.01}, {"scale_lr": "world_size"}
    assert verdict(StepRate(), rate | scaling, groups, ranks=2) == expected
    assert verdict(RateScaled(), scaling | rate, groups, ranks=2) == expected
