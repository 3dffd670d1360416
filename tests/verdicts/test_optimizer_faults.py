"""The faults that the optimizer's checks must be able to tell from health."""

import pytest

from asrun_schema.probe_evidence.optimizer import Gradient, Optimizer, ParameterGroup
from asrun_verify.topics.optimizer.clipping import Clipping, ClippingKind
from asrun_verify.topics.optimizer.options import StepOption
from asrun_verify.topics.resuming.optimizer import StateKept
from verdicts.probed_launch import verdict

pytestmark = pytest.mark.usefixtures("here")


@pytest.mark.parametrize(
    ("kind", "norm", "element", "expected"),
    [
        ("norm", 1, 0.3, "confirmed"),
        ("value", 3, 1, "confirmed"),
        ("value", 1, 0.3, "contradicted"),
        ("norm", 3, 1, "contradicted"),
        ("norm", 1, 1, "never reached"),
        ("value", 1, 1, "never reached"),
    ],
)
def test_the_kind_of_clipping_shows_only_where_the_two_differ(kind, norm, element, expected):
    settings = {"gradient_clip_algorithm": kind, "max_grad_norm": 1}
    assert verdict(ClippingKind(), settings, Gradient(norm, element)) == expected


@pytest.mark.parametrize(
    ("norm", "element", "expected"), [(2, 1, "confirmed"), (1, 0.3, "confirmed"), (1, 0.5, "inert")]
)
def test_a_norm_at_the_limit_must_differ_from_elements_at_half_of_it(norm, element, expected):
    assert verdict(Clipping(), {"max_grad_norm": 1}, Gradient(norm, element)) == expected


@pytest.mark.parametrize(("other", "expected"), [([0.9, 0.999], "confirmed"), ([0.8, 0.9], "inert")])
def test_betas_beside_a_group_with_others(other, expected):
    groups = [ParameterGroup({"betas": betas}, 1, 1) for betas in ([0.4, 0.45], other)]
    optimizer = Optimizer(["Adam"], groups, False, True)
    assert verdict(StepOption("betas"), {"adam_betas": [0.4, 0.45]}, optimizer) == expected


@pytest.mark.parametrize(
    ("had_state", "keeps_state", "expected"),
    [(True, True, "confirmed"), (False, True, "contradicted"), (False, False, "confirmed")],
)
def test_a_resume_needs_state_only_in_an_optimizer_that_keeps_any(had_state, keeps_state, expected):
    optimizer = Optimizer(["SGD"], [], had_state, keeps_state)
    assert verdict(StateKept(), {"resume_from_checkpoint": "last"}, optimizer, first_step=4) == expected
