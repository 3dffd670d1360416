"""The edges of the checks on probes, judged directly on evidence that no quick training gives."""

import pytest

from asrun_schema.probe_evidence.tokens import Template, Tokens
from asrun_schema.probe_evidence.weights import Parameter
from asrun_verify.topics.generic.effective_value import InForce
from asrun_verify.topics.learning_rate.peak import SteppedRates, StepRate
from asrun_verify.topics.learning_rate.series import GroupRange, RateSeries
from asrun_verify.topics.optimizer.clipping import _share_a_round_norm
from asrun_verify.topics.tokens.chat_template import Renderings, TemplateRendered
from asrun_verify.topics.tokens.padding import PaddingShare
from asrun_verify.topics.tokens.tokenizer import SinglePrefix
from asrun_verify.topics.weights.trained import TrainedSet
from asrun_verify.values.compare import as_content

TEMPLATE = "{{ messages }}"
ASKED = Template(as_content(TEMPLATE).sha256, "as asked", "known")


@pytest.mark.parametrize(
    ("rendering", "role", "agrees", "warns"),
    [
        ("as asked", "known", True, False),
        ("as asked", "swapped", True, False),
        ("otherwise", "swapped", True, True),
        ("otherwise", "known", False, False),
    ],
)
def test_a_template_with_another_digest(rendering, role, agrees, warns):
    rendered = Template("another", rendering, "rendered")
    evidence = Renderings([rendered], [ASKED, Template("another", rendering, role)])
    outcome = TemplateRendered().judge(TEMPLATE, evidence)
    assert (outcome.agrees, outcome.warning is not None) == (agrees, warns)


def test_trls_variant_of_some_other_template_does_not_stand_for_the_requested_one():
    variant = Template("another", "otherwise", "swapped")
    evidence = Renderings([Template("another", "otherwise", "rendered")], [variant])
    assert not TemplateRendered().judge(TEMPLATE, evidence).agrees


@pytest.mark.parametrize(
    ("lowest", "highest", "agrees"),
    [(0, 0.97, False), (0, 0.99, True), (0.99, 0.99, False), (0, 1.01, False)],
)
def test_only_a_schedule_may_peak_just_below_the_request(lowest, highest, agrees):
    series = RateSeries([], [], groups=[GroupRange([1.0], lowest, highest)])
    assert StepRate().judge(1.0, SteppedRates(series)).agrees == agrees


@pytest.mark.parametrize(("sizes", "pinned"), [([0.5, 0.5, 0.5, 0.3], True), ([0.5, 0.495, 0.49], False)])
def test_gradients_that_are_only_near_one_another_were_not_clipped(sizes, pinned):
    assert _share_a_round_norm(sizes, 0.002) == pinned


@pytest.mark.parametrize(
    ("flawed", "agrees", "warns"), [(10, True, False), (11, True, True), (51, False, False)]
)
def test_a_share_of_flawed_things_is_quiet_then_a_warning_then_a_fault(flawed, agrees, warns):
    outcome = SinglePrefix().judge(None, Tokens(texts=100, prefixed=100, doubled_prefix=flawed))
    assert (outcome.agrees, outcome.warning is not None) == (agrees, warns)


@pytest.mark.parametrize(("padding", "warning"), [(75, None), (80, "80% of the input is padding")])
def test_input_that_is_mostly_padding(padding, warning):
    assert PaddingShare().judge("<pad>", Tokens(tokens=100 - padding, padding=padding)).warning == warning


@pytest.mark.parametrize(
    ("asked", "seen", "agrees"), [("all", "lora_only", True), ("none", "all", False), ("all", "none", False)]
)
def test_the_biases_that_train_beside_an_adapter(asked, seen, agrees):
    assert InForce().judge(asked, ("lora.bias", [seen])).agrees == agrees


def tensor(moved, role="gnot", shape=(4, 4), dtype="float32"):
    return Parameter("weight", list(shape), dtype, role, moved, "before", "after", True)


@pytest.mark.parametrize(
    ("odd", "count", "agrees"),
    [
        (tensor(0.0), 1, True),
        (tensor(0.0), 2, False),
        (tensor(0.0, shape=[4]), 2, True),
        (tensor(0.0, role="ot"), 3, True),
        (tensor(0.0, role="ot"), 4, False),
        (tensor(0.01), 9, True),
        (tensor(0.01, dtype="bfloat16"), 9, False),
    ],
)
def test_tensors_that_stay_beside_four_that_move(odd, count, agrees):
    assert TrainedSet().judge(None, [tensor(1.0)] * 4 + [odd] * count).agrees == agrees
