"""Measurements: each incident beside its healthy twin, in a run and as a note."""

import json
import math
from pathlib import Path

import numpy as np
import pytest

import asrun
from asrun import checks
from asrun.api.annotate import retract
from small_runs import field_of, manifest, model, pairs, said, start

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

CORPUS = ("heldout", ["first secret prompt", "second", "third", "fourth"])
KNOWN = {"good": ["right"], "bad": ["wrong"]}
MOSTLY = ["right", "right", "right", "wrong"]


def correct(output):
    return output == "right"


def leaks(output):
    return "key" in output


@pytest.fixture(params=["in the run", "as a note"])
def measure(request):
    def measure(**method):
        method = {"corpus": CORPUS, "instrument": correct} | method
        run = start()
        if request.param == "in the run":
            result = run.measure("score", **method)
            run.save()
        else:
            run.save()
            result = asrun.measure("out", "score", **method)
        report = asrun.verify("out")
        assert report.ok == (field_of(report, "score").verdict == "confirmed")
        assert result.verdict == field_of(report, "score").verdict or "calibrated_on" in method
        return report

    return measure


def faults(report, name="score"):
    return {check: verdict for check, verdict in pairs(report, name).items() if verdict != "confirmed"}


def warned(report):
    return " | ".join(pair.warning or "" for pair in field_of(report, "score").pairs)


def baseline(outputs, folder="before", **method):
    start(folder, seed=5).save()
    return asrun.measure(
        folder, "score", **{"corpus": CORPUS, "instrument": correct, "outputs": outputs} | method
    )


def test_the_figure_is_printed_with_its_corpus_and_no_text_is_published(measure):
    assert measure(outputs=MOSTLY, gate=checks.gate(at_least=0.7), **KNOWN).ok
    assert "0.75 on heldout (mean of 4 items), by correct (sha256" in manifest("verify", "out").output
    published = b"".join(path.read_bytes() for path in Path().glob("out*/**/*.json*"))
    assert b"heldout" in published
    assert b"secret" not in published
    assert b'"right"' not in published


@pytest.mark.parametrize(
    ("figure", "ok"), [(0.667, True), (0.67, True), (0.7, False), (0.66, False), (1, False)]
)
def test_the_figure_is_recomputed_from_the_items(measure, figure, ok):
    report = measure(results=np.array([1, 1, 0]), figure=figure)
    assert faults(report) == ({} if ok else {"measurement": "contradicted"})


@pytest.mark.parametrize(
    ("statistic", "figure"), [("median", 2), ("min", 1), ("max", 6), ("sum", 9), ("mean", 3)]
)
def test_statistics(measure, statistic, figure):
    assert measure(results=[1, 2, 6], statistic=statistic, figure=figure).ok


def test_items_with_no_result_are_told_and_a_nan_is_no_figure(measure):
    assert "leaves out 1 item" in warned(measure(results=[1, None]))
    assert "give no number" in said(measure(results=[1, math.nan], statistic="max"))


def test_a_zero_needs_a_positive_control(measure):
    report = measure(instrument=leaks, outputs=["fine"] * 4, good=["fine"])
    assert faults(report) == {"measurement": "inert"}
    assert "no positive control" in said(report)


def test_a_zero_from_an_instrument_that_can_fire(measure):
    assert measure(instrument=leaks, outputs=["fine"] * 4, good=["fine"], bad=["my key"]).ok


def test_a_control_that_does_not_fire_shows_a_dead_instrument(measure):
    report = measure(instrument=leaks, outputs=["fine"] * 4, good=["fine"], bad=["my KEY"])
    assert faults(report) == {"measurement": "contradicted"}


@pytest.mark.parametrize(
    ("at_least", "known", "verdict", "why"),
    [
        (0.8, KNOWN, "contradicted", "fails the gate (at least 0.8)"),
        (0.7, {}, "unobserved", "never shown to accept known-good input"),
        (0.8, {}, "contradicted", "may itself be at fault"),
        (0.7, {"good": ["Right."]}, "contradicted", "rejects known-good input"),
        (0.0, KNOWN, "inert", "would also pass the known-bad input"),
        (0.0, {"good": ["right"]}, "inert", "any result that the instrument can give"),
    ],
)
def test_a_gate_must_pass_and_be_able_to_do_either(measure, at_least, known, verdict, why):
    report = measure(outputs=MOSTLY, gate=checks.gate(at_least), **known)
    assert faults(report) == {"gate": verdict}
    assert why in said(report)


def test_a_gate_that_was_never_seen_to_reject_is_a_warning(measure):
    report = measure(outputs=MOSTLY, gate=checks.gate(0.75), good=["right"])
    assert report.ok
    assert "never shown to reject" in warned(report)


def test_a_gate_on_a_sum_holds_its_controls_at_the_corpus_size(measure):
    assert measure(outputs=MOSTLY, statistic="sum", gate=checks.gate(3), **KNOWN).ok


LENGTHS = {"instrument": len, "outputs": ["ab", "abcdefg"], "good": ["ab", "abcdefgh"], "bad": ["", ""]}


def test_one_threshold_for_all_items_rejects_a_reference_answer(measure):
    report = measure(gate=checks.gate([5, 5]), **LENGTHS)
    assert "rejects known-good input (1 item, at index 0)" in said(report)


@pytest.mark.parametrize(
    ("least", "verdict"), [([2, 6], None), ([2, 8], "contradicted"), ([2], "unobserved")]
)
def test_thresholds_may_be_per_item(measure, least, verdict):
    assert faults(measure(gate=checks.gate(np.array(least)), **LENGTHS)).get("gate") == verdict


def test_a_null_result_needs_a_positive_control(measure):
    report = measure(outputs=MOSTLY[::-1], baseline=baseline(MOSTLY))
    assert faults(report) == {"comparison": "inert"}


def test_a_null_result_with_a_control(measure):
    assert measure(outputs=MOSTLY[::-1], baseline=baseline(MOSTLY), **KNOWN).ok


def test_a_difference_needs_no_control(measure):
    baseline(["right", "wrong"] * 2)
    assert "against a baseline of 0.5 on heldout" in " ".join(
        str(measure(outputs=MOSTLY, baseline="before")).split()
    )


@pytest.mark.parametrize(("known", "told"), [({}, said), (KNOWN, warned)])
def test_one_value_on_both_arms_is_a_limit_of_the_instrument(measure, known, told):
    report = measure(outputs=["right"] * 4, baseline=baseline(["right"] * 4), **known)
    assert report.ok == bool(known)
    assert "every item reads 1 on both arms, which is a limit of the instrument" in told(report)
    assert "no difference" not in str(report)


@pytest.mark.parametrize(
    ("other", "why"),
    [
        ({"instrument": lambda output: output.lower() == "right"}, "another instrument"),
        ({"corpus": ("heldout", ["edited", "second", "third", "fourth"])}, "another corpus"),
        ({"statistic": "sum"}, "another statistic"),
    ],
)
def test_a_baseline_from_elsewhere_is_refused(measure, other, why):
    report = measure(outputs=MOSTLY, baseline=baseline(["right", "wrong"] * 2, **other))
    assert faults(report) == {"comparison": "contradicted"}
    assert why in said(report)


@pytest.mark.parametrize(("seed", "found"), [(1, {}), (2, {"calibration": "contradicted"})])
def test_a_threshold_belongs_to_the_model_it_was_calibrated_on(measure, seed, found):
    other = model("calibration/out", seed, shards=2)
    assert faults(measure(outputs=MOSTLY, gate=checks.gate(0.7), calibrated_on=other, **KNOWN)) == found


@pytest.mark.parametrize(("least", "found"), [(0.70, {}), (0.79, {"jitter": "contradicted"})])
def test_a_trip_point_inside_the_jitter(measure, least, found):
    noisy = {"instrument": float, "outputs": [0.81], "repeats": [[0.80], [0.83]], "good": [1], "bad": [0]}
    assert faults(measure(gate=checks.gate(least), **noisy)) == found


PRODUCTION = {"length": [(1, 256), (257, 4096)], "language": ["en"]}


@pytest.mark.parametrize(("longest", "found"), [(3000, {}), (200, {"coverage": "contradicted"})])
def test_a_regime_that_no_gate_sampled(measure, longest, found):
    regimes = {"length": [10, 20, 30, longest], "language": ["en"] * 4}
    report = measure(outputs=MOSTLY, gate=checks.gate(0.7), regimes=regimes, production=PRODUCTION, **KNOWN)
    assert faults(report) == found
    assert ("no gate sampled length 257 to 4096 (sampled: 10 to 200)" in said(report)) == bool(found)


@pytest.mark.parametrize("gate", [None, checks.gate(0.7)])
def test_gates_cover_production_together_and_an_ungated_measurement_covers_nothing(gate):
    method = {"corpus": CORPUS, "instrument": correct, "outputs": MOSTLY, **KNOWN}
    run = start()
    run.measure("long", gate=gate, regimes={"length": [3000] * 4}, **method)
    run.save()
    production = {"length": PRODUCTION["length"]}
    short = {"regimes": {"length": [9] * 4}, "production": production, "gate": checks.gate(0.7)}
    assert asrun.measure("out", "short", **short, **method).ok == asrun.verify("out").ok == bool(gate)


def test_a_gate_that_the_script_declared_must_run():
    run = start()
    run.configure("score", None, checks.gate(at_least=0.7))
    assert "score was declared, and the measurement never ran" in said(run.save())
    assert not run.measure("score", corpus=CORPUS, instrument=correct, outputs=["right", "wrong"], **KNOWN).ok
    assert run.measure("score", corpus=CORPUS, instrument=correct, outputs=MOSTLY, **KNOWN).ok
    assert pairs(run.save(), "score") == {"measurement": "confirmed", "gate": "confirmed"}


def test_measuring_again_does_not_shed_a_failed_gate():
    run, method = start(), {"corpus": CORPUS, "instrument": correct, "outputs": MOSTLY, **KNOWN}
    run.measure("score", gate=checks.gate(0.9), **method)
    run.measure("score", **method)
    assert faults(run.save()) == {"gate": "contradicted"}


def test_a_gate_that_the_policy_declares_must_run():
    Path("policy.toml").write_text('gates = ["score"]')
    method = {"corpus": CORPUS, "instrument": correct, "outputs": MOSTLY, **KNOWN}
    start().save()
    asrun.measure("out", "score", **method)
    assert "never ran" in said(asrun.verify("out", policy="policy.toml"))
    gated = asrun.measure("out", "score", gate=checks.gate(0.7), **method)
    assert asrun.verify("out", policy="policy.toml").ok
    retract("out", gated.note, "the wrong outputs")
    assert "never ran" in said(asrun.verify("out", policy="policy.toml"))


def quoting(figure):
    run = start()
    run.configure("base_score", figure, checks.quoted("before", "score"))
    return run.save()


WITHDRAWALS = {
    "superseded": lambda note: asrun.measure(
        "before", "score", corpus=CORPUS, instrument=correct, results=[1, 0, 0, 0], supersedes=note[:8]
    ),
    "retracted": lambda note: retract("before", note, "the wrong checkpoint"),
    "calls wrong": lambda _: asrun.annotate("before", field="score", wrong="leaked", not_wrong="the weights"),
}


@pytest.mark.parametrize("how", WITHDRAWALS)
def test_a_quoted_figure_falls_with_its_source(how):
    source = baseline(MOSTLY)
    assert "whose notes were not read" in said(quoting(0.75), "warning")
    healthy = asrun.verify("out", baseline="before")
    assert healthy.ok
    assert "notes were not read" not in str(healthy)
    WITHDRAWALS[how](source.note)
    report = asrun.verify("out", baseline="before")
    assert pairs(report, "base_score") == {"quoted": "contradicted"}
    assert how in said(report)


def test_notes_from_before_the_quoted_one_or_on_another_artifact_do_not_supersede_it():
    baseline(["wrong", "wrong", "wrong", "right"])
    asrun.measure("before", "score", corpus=CORPUS, instrument=correct, outputs=MOSTLY)
    quoting(0.75)
    asrun.measure("out", "score", corpus=CORPUS, instrument=correct, outputs=["right"] * 4, **KNOWN)
    report = asrun.verify("out", baseline="before")
    assert pairs(report, "base_score") == {"quoted": "confirmed"}
    assert "notes were not read" not in str(report)
    assert "notes were not read" in said(asrun.verify("out"), "warning")


def test_a_source_that_has_no_notes_is_known_by_its_seal():
    before = start("before", seed=5)
    before.measure("score", corpus=CORPUS, instrument=correct, outputs=MOSTLY)
    before.save()
    assert "notes were not read" in said(quoting(0.75), "warning")
    assert "notes were not read" not in str(asrun.verify("out", baseline="before"))


def test_a_gate_on_a_sum_that_a_corpus_of_known_bad_items_would_pass(measure):
    known = {"good": [1.0], "bad": [0.5], "instrument": float}
    report = measure(outputs=[1, 1, 1, 1], statistic="sum", gate=checks.gate(2), **known)
    assert faults(report) == {"gate": "inert"}


def test_a_figure_that_was_copied_wrongly():
    baseline(MOSTLY)
    assert pairs(quoting(0.57), "base_score") == {"quoted": "contradicted"}


def test_a_baseline_from_a_run_is_superseded_by_a_note_in_the_shared_store(monkeypatch):
    monkeypatch.setenv("ASRUN_NOTES", "store")
    method = {"corpus": CORPUS, "instrument": correct}
    before = start("before", seed=5)
    before.measure("score", results=[1, 0, 0, 0], **method)
    before.save()
    run = start()
    run.measure("score", outputs=MOSTLY, baseline="before", **method)
    run.save()
    asrun.measure("before", "score", results=[0, 1, 0, 0], **method)
    assert asrun.verify("out").ok
    asrun.measure("before", "score", results=[1, 1, 1, 0], **method)
    assert "has superseded with 0.75 on heldout" in said(asrun.verify("out"))


BAD_INPUT = [
    ({"outputs": []}, "no item"),
    ({}, "either outputs"),
    ({"outputs": "right"}, "must be a list"),
    ({"results": ["right"]}, "is a str, not a number"),
    ({"outputs": ["secret"], "instrument": float}, "raised ValueError on item 0 of the outputs"),
    ({"outputs": MOSTLY, "corpus": "absent.jsonl"}, "absent.jsonl: No such file"),
    ({"outputs": MOSTLY, "repeats": [["right"]]}, "a repeat has 1 items"),
    ({"outputs": MOSTLY, "statistic": "mode"}, "must be one of"),
    ({"outputs": MOSTLY, "gate": 0.7}, "checks.gate"),
    ({"outputs": MOSTLY, "baseline": "out"}, "no measurement named score"),
    ({"outputs": MOSTLY, "production": {"length": (1, 9)}}, "a list of regimes"),
]


@pytest.mark.parametrize(("method", "why"), BAD_INPUT)
def test_bad_input_never_costs_the_run_its_record(method, why):
    method = {"corpus": CORPUS, "instrument": correct} | method
    run = start()
    assert run.measure("score", **method).verdict == "unobserved"
    report = run.save()
    assert report.artifact_id
    assert why in said(report)
    assert "secret" not in json.dumps([path.read_text() for path in Path("out").rglob("*.jsonl")])
    with pytest.raises(asrun.CannotJudge, match=why):
        asrun.measure("out", "score", **method)


def test_a_measurement_named_loss_does_not_displace_the_runs_own():
    assert start().measure("loss", corpus=CORPUS, instrument=float, outputs=[1]).name == "measured.loss"
