"""How much was checked: every format says the same, and names every setting that the user typed."""

import json
import shutil

import pytest

import asrun
from asrun_schema.manifest import Field, Paired, Source
from asrun_verify.checks.base import Check
from asrun_verify.context.sources import LaunchContext
from asrun_verify.errors import NeverReached, Unobserved
from asrun_verify.judging import findings, judge
from asrun_verify.topics.generic.combined import AnyOf
from offline.finished import RUNS, copy, edit_json, without_checkpoints
from runs import ROOT, manifest

FORMATS = ["text", "markdown", "junit", "sarif", "html"]


def printed(*words):
    return " ".join(manifest("verify", *words).stdout.split()).lower()


def test_coverage_counts_the_typed_settings_by_verdict():
    report = json.loads(manifest("verify", ROOT / "fixtures/fault-template", "--format", "json").stdout)
    counts = {name: count for name, count in report["coverage"].items() if count}
    assert counts == {"typed": 5, "confirmed": 3, "contradicted": 1, "waived": 1}
    assert report["coverage"]["self-comparing"] == 0


@pytest.mark.parametrize("style", FORMATS)
def test_every_format_says_how_much_was_checked_and_what_was_not(tmp_path, style):
    run = without_checkpoints(copy("full", tmp_path))
    (run / "model.safetensors").unlink()
    rows = json.loads((run / "trainer_state.json").read_text())["log_history"]
    edit_json(run / "trainer_state.json", global_step=12, epoch=1.0, log_history=rows[:12])
    report = asrun.verify(run)
    for words in ([run], [tmp_path, "--recursive", "--jobs", "1"]):
        text = printed(*words, "--format", style)
        assert "7 of your 12 settings need attention" in text
        assert f"{report.coverage.confirmed} confirmed" in text
        assert "no weights were checked" in text
        assert "the log stops at step 12 of 24" in text


def test_a_whole_run_has_no_such_remarks():
    assert asrun.verify(RUNS / "lora").not_checked == {}
    assert list(asrun.verify(RUNS / "full").not_checked) == ["weights"]
    assert asrun.verify(RUNS / "full", base=RUNS / "base").not_checked == {}


@pytest.mark.parametrize("style", FORMATS)
def test_no_typed_key_is_hidden(tmp_path, style):
    names = [f"knob_{letter * 2}" for letter in "abcdefghijklmnopqrstuvwxyz"]
    (tmp_path / "config.json").write_text(json.dumps(dict.fromkeys(names, 3)))
    text = printed(RUNS / "lora", "--config", tmp_path / "config.json", "--format", style)
    assert [name for name in names if name not in text] == []


@pytest.mark.parametrize(
    "name", ["fault-attention", "fault-mask", "fault-template", "format-1-probes/wrong-rate"]
)
def test_deleting_the_record_of_a_faulty_run_gives_no_pass(tmp_path, name):
    out = shutil.copytree(
        ROOT / "fixtures" / name, tmp_path / "out", ignore=shutil.ignore_patterns("provenance")
    )
    report = asrun.verify(out)
    assert (report.status, report.findings[0].code) == ("error", "nothing-checkable")
    assert "only dtype" in report.findings[0].message


def test_a_falling_loss_alone_gives_no_pass(tmp_path):
    shutil.copy(RUNS / "full/trainer_state.json", tmp_path)
    assert "only loss" in asrun.verify(tmp_path).findings[0].message


def test_repeated_warnings_become_one_that_keeps_every_path(tmp_path):
    out = shutil.copytree(ROOT / "fixtures/healthy", tmp_path / "out")
    names = [f"sample_{number:02}.txt" for number in range(15)]
    for name in names:
        (out / name).touch()
    [finding] = asrun.verify(out).findings
    assert (finding.code, finding.severity, finding.paths) == ("file-added", "warning", names)


class Limit(Check[None], frozen=True):
    """`case` says how the launch went."""

    id = "acme.limit"
    case: str

    def gather(self, sources):
        sources.gap = "no evidence from rank 1" if self.case == "a rank is missing" else None
        raise Unobserved("no batch was seen") if self.case == "unseen" else NeverReached("none was that long")


@pytest.mark.parametrize(
    ("pairs", "origin", "is_error"),
    [
        ([["short"]], "captured", False),
        ([["unseen", "short"]], "captured", False),
        ([["short"], ["unseen"]], "captured", True),
        ([["a rank is missing"]], "captured", True),
        ([["short"]], "declared", True),
    ],
)
def test_strict_lets_a_limit_pass_only_if_it_was_seen_not_to_be_reached(monkeypatch, pairs, origin, is_error):
    """Each pair is a list of alternatives."""
    real = judge.resolve
    monkeypatch.setattr(
        judge, "resolve", lambda ref: Limit(**ref.params) if ref.id == Limit.id else real(ref)
    )
    refs = [AnyOf([Limit(case).ref() for case in cases]).ref() for cases in pairs]
    asked = Field("limit", 8, origin, Source("--limit"), Paired(refs))
    field = judge.judge_field(asked, LaunchContext([asked], None))
    assert field.verdict == "unobserved"
    assert [finding.code for finding in findings.of_fields([field], strict=True)] == ["unobserved"] * is_error


def test_the_summary_leads_with_what_needs_attention():
    lines = manifest("verify", ROOT / "fixtures/fault-mask").stdout.splitlines()
    counts = "1 contradicted, 2 confirmed, 1 seen to run, 1 waived"
    at = lines.index(f"settings       1 of your 5 settings needs attention ({counts})")
    assert lines[at + 1] == "  contradicted loss_mask"
    assert lines[at + 3] == "  ran          attention"
    assert "none of your 5 settings needs attention" in printed(ROOT / "fixtures/healthy")


def test_a_word_with_no_flag_is_named_by_its_value():
    assert "confirmed merged (argument 1), outtype" in printed(ROOT / "fixtures/format-1-chains/gguf")


def test_a_chain_names_the_checks_that_it_could_not_repeat_only_on_request():
    gguf = ROOT / "fixtures/format-1-chains/gguf"
    assert "checks of the files in adapter, merged" in printed(gguf)
    assert ("saved_is_live" in printed(gguf), "saved_is_live" in printed(gguf, "--all")) == (False, True)


@pytest.mark.parametrize(
    "command", ["verify --format html", "verify --format markdown", "export --format model-card"]
)
def test_a_derived_model_shows_the_settings_of_its_training(command):
    text = manifest(*command.split(), ROOT / "fixtures/format-1-chains/gguf").stdout
    assert "lora.target_modules" in text.partition("The training of")[2]
