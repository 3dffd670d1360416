"""`asrun.testing`."""

import pytest

from asrun import checks
from asrun.testing import assert_passes_and_fails
from small_runs import model

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


class Divides(checks.Check[int], frozen=True):
    id = "divides"

    def gather(self, sources):
        return sources.observations()[-1].value

    def judge(self, request, evidence):
        return checks.Outcome(evidence % request == 0, f"{evidence} rows")


def asserts_short(text):
    assert len(text) < 3


def test_what_can_do_both_is_accepted():
    assert_passes_and_fails(Divides(), asked=8, good=24, bad=25)
    assert_passes_and_fails(checks.equal(where="step"), asked="a", good="a", bad="b")
    assert_passes_and_fails(checks.gate(at_most=2), instrument=len, good=["ab"], bad=["abc"])
    assert_passes_and_fails(str.isupper, good="A", bad="a")
    assert_passes_and_fails(asserts_short, good="a", bad="abc")


def test_a_check_is_tried_on_directories():
    good, bad = model("good"), model("bad")
    (good / "report.json").write_text("[40]")
    (bad / "report.json").write_text("[8]")
    assert_passes_and_fails(checks.json_value("report.json", "/0"), asked=40, good=good, bad=bad)
    with pytest.raises(AssertionError, match="self-comparing"):
        assert_passes_and_fails(
            checks.json_value("config.json", "/hidden_size"), asked=40, good=good, bad=bad
        )


@pytest.mark.parametrize(
    ("check", "inputs", "why"),
    [
        (lambda ps: "train" in ps, {"good": "train.py", "bad": "grep train"}, "does not fail the bad input"),
        (lambda _: False, {"good": 1, "bad": 2}, "does not pass the good input"),
        (checks.gate(at_least=0), {"good": [1], "bad": [0]}, "does not fail the bad input"),
        (checks.gate(at_least=0), {"good": [], "bad": [-1]}, "there is no input"),
        (Divides(), {"asked": 8, "good": 32, "bad": 33}, "inert"),
    ],
)
def test_what_has_only_one_answer_is_refused(check, inputs, why):
    with pytest.raises(AssertionError, match=why):
        assert_passes_and_fails(check, **inputs)


def test_a_crash_is_not_a_failure():
    with pytest.raises(ZeroDivisionError):
        assert_passes_and_fails(lambda value: 1 / value, good=1, bad=0)
