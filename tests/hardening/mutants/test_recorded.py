"""Behaviour of the verdict logic and the general checks that surviving mutants showed to be untested."""

import hashlib
import json
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import asrun
from asrun import checks
from asrun.recorder import journal
from asrun_schema.evidence import Request
from asrun_schema.manifest import Field, Source, Unpaired
from runs import pairs, verdicts


@pytest.mark.parametrize(("limit", "verdict"), [(0, "waived"), (-1, "waived"), (5, "unobserved")])
def test_a_captured_value_that_asks_for_nothing_needs_no_evidence(run, limit, verdict):
    assert verdicts(asrun.save("out", config={"max_steps": limit}, strict=True))["max_steps"] == verdict


def test_a_field_keeps_the_pairs_of_every_launch(here):
    for first, used in [(0, 0.2), (1, 0.1)]:
        run = asrun.start("out")
        run.configure("lr", 0.1, checks.close())
        run.resume(first)
        with run.step():
            asrun.observe("lr", used)
        report = run.save()
    (field,) = (field for field in report.fields if field.name == "lr")
    assert field.verdict == "contradicted"
    assert [pair.verdict for pair in field.pairs if pair.check == "close"] == ["contradicted", "confirmed"]


def test_the_digest_of_a_file_that_is_sealed_in_chunks(run):
    save_file({"a": np.ones(4, "f4"), "b": np.ones(4, "f4")}, "out/model.safetensors")
    digest = hashlib.sha256(Path("out/model.safetensors").read_bytes()).hexdigest()
    run.configure("shipped", digest, checks.file_digest("model.safetensors"))
    run.save()
    assert verdicts(asrun.verify("out"))["shipped"] == "confirmed"


def test_a_table_that_cannot_be_read_is_no_recount(run):
    Path("out/notes.jsonl").write_text("not JSON")
    run.configure("loss_mask", True, checks.loss_token_delta())
    asrun.observe("loss_mask", {"without": 10, "with": 4})
    (pair,) = next(field.pairs for field in run.save().fields if field.name == "loss_mask")
    assert (pair.verdict, pair.warning, "notes.jsonl" in pair.source) == ("confirmed", None, False)


@pytest.mark.parametrize(
    ("name", "other", "expected"),
    [("rows", 3, "confirmed"), ("rows", 4, "contradicted"), ("seed", 4, None), ("local_rank", 4, None)],
)
def test_what_ranks_may_differ_in(here, monkeypatch, name, other, expected):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    run = asrun.start("out")
    run.configure(name, 3, asrun.waive("only the guard matters"))
    monkeypatch.setenv("RANK", "1")
    second = journal.Journal(journal.current().spool_folder)
    second.write(Request(Field(name, other, "declared", Source("here"), Unpaired())))
    second.end()
    second.close()
    assert pairs(run.save(), name).get("ranks_asked") == expected


@pytest.mark.parametrize(
    ("tokens", "slow", "verdict"),
    [
        (None, 8.9, "confirmed"),
        (None, 9.1, "contradicted"),
        (64, 2.9, "confirmed"),
        (64, 3.1, "contradicted"),
    ],
)
def test_how_much_slower_a_partial_fallback_is(run, tokens, slow, verdict):
    run.configure("attention", "sdpa", checks.step_time(p50_below=10.0))
    for seconds in [1.0] * 31 + [slow] * 10:
        journal.current().end_step(seconds, tokens)
    assert verdicts(run.save())["attention"] == verdict


def test_a_scheduler_delay_in_fast_steps_is_no_fallback(run):
    run.configure("attention", "sdpa", checks.step_time(p50_below=0.001))
    for seconds in [0.0001] * 31 + [0.004] * 10:
        journal.current().end_step(seconds, 64)
    assert verdicts(run.save())["attention"] == "confirmed"


def test_a_declared_value_that_asks_for_nothing_is_not_waived(run):
    run.configure_all({"max_steps": -1})
    assert verdicts(run.save())["max_steps"] == "unobserved"


def test_an_earlier_launch_keeps_its_guards_and_drops_its_checks_on_artifacts(here):
    for first in (0, 3):
        run = asrun.start("out")
        run.configure("attention", "sdpa", checks.step_time())
        run.configure("rows", 3, checks.json_value("report.json", "/rows"))
        run.resume(first)
        for _ in range(3):
            journal.current().end_step(1.0, 64)
        Path("out").mkdir(exist_ok=True)
        Path("out/report.json").write_text('{"rows": 3}')
        report = run.save()
    counts = {field.name: (field.verdict, len(field.pairs)) for field in report.fields}
    assert (counts["attention"], counts["rows"]) == (("unpaired", 2), ("confirmed", 1))


def test_a_field_takes_the_contradiction_of_the_one_it_rests_on(run):
    run.configure("rows", 3, checks.count())
    run.configure("examples", 3, checks.same_as("rows"))
    asrun.observe("rows", 4)
    assert verdicts(run.save())["examples"] == "contradicted"


@pytest.mark.parametrize(
    ("low", "seen", "verdict"),
    [
        (6, 10, "confirmed"),
        (4, 10, "inert"),
        (-15, -10, "confirmed"),
        (-25, -10, "inert"),
        (-1, 0, "confirmed"),
    ],
)
def test_a_lower_bound_must_shut_out_half_of_what_was_seen(run, low, seen, verdict):
    run.configure("margin", "wide", checks.bounds(low=low))
    asrun.observe("margin", seen)
    assert verdicts(run.save())["margin"] == verdict


def test_a_count_allows_for_rounding(run):
    run.configure("share", 0.3, checks.count())
    for part in (0.1, 0.2):
        asrun.observe("share", part)
    assert verdicts(run.save())["share"] == "confirmed"


def mask_pair(run, labels, reported=None, data=None, in_step=False):
    Path("out/rows").mkdir()
    Path("out/rows/train.jsonl").write_text(json.dumps({"labels": labels}) + "\n")
    run.configure("loss_mask", True, checks.loss_token_delta(data=data))
    if reported:
        with run.step() if in_step else nullcontext():
            asrun.observe("loss_mask", dict(zip(("without", "with"), reported, strict=True)))
    (pair,) = next(field.pairs for field in run.save().fields if field.name == "loss_mask")
    return pair.verdict, pair.observed, bool(pair.warning)


LABELS = [7, -100, -100, 7, 7]


@pytest.mark.parametrize(
    ("labels", "options", "verdict", "seen", "warns"),
    [
        (LABELS, {}, "confirmed", "2 of 4", False),
        ([-100, -100, 7], {}, "confirmed", "1 of 2", False),
        (LABELS, {"reported": (4, 2)}, "confirmed", "2 of 4", False),
        (LABELS, {"reported": (5, 3)}, "confirmed", "3 of 5", False),
        (LABELS, {"reported": (4, 1)}, "contradicted", "examples hold 2 of 4", False),
        (LABELS, {"reported": (40, 10)}, "confirmed", "10 of 40", True),
        (LABELS, {"reported": (4, 1), "in_step": True}, "confirmed", "1 of 4", False),
        ([7] * 5, {"reported": (40, 10)}, "contradicted", "4 of 4", True),
        (LABELS, {"data": "rows/"}, "confirmed", "2 of 4", False),
        (LABELS, {"data": "row", "reported": (4, 2)}, "unobserved", "no encoded examples under row", False),
    ],
)
def test_reported_loss_tokens_against_the_encoded_rows(run, labels, options, verdict, seen, warns):
    found, observed, warned = mask_pair(run, labels, **options)
    assert (found, seen in observed, warned) == (verdict, True, warns)
