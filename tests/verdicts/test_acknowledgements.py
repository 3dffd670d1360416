"""A finding that a team means, accepted once for all of its runs."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

import asrun
from asrun import checks
from runs import errors, manifest, verdicts
from shipped.saved_runs import recorded

ROWS = '[[acknowledge]]\ncode = "count"\nfield = "rows"\nreason = "the last shard is short"\n'


@pytest.fixture
def short(here):
    return recorded(here / "out", rows_seen=7)


def under(policy, out="out", name="policy.toml", **options):
    Path(name).write_text(policy)
    return asrun.verify(out, policy=name, **options)


def said(report, code):
    return [(finding.severity, finding.message) for finding in report.findings if finding.code == code]


def test_it_holds_for_every_run_and_for_no_other_finding(short, here):
    for out in (short, recorded(here / "next", seed=1, rows_seen=6)):
        report = under(ROWS, out)
        assert (report.status, verdicts(report)["rows"], report.coverage.contradicted) == (
            "pass",
            "contradicted",
            1,
        )
        assert [(f.severity, f.acknowledged) for f in report.findings] == [
            ("note", "the last shard is short")
        ]
    other = under(ROWS, recorded(here / "unmasked", rows_seen=7, kept=1494))
    assert errors(other) == [("loss_token_delta", "loss_mask")]


@pytest.mark.parametrize("style", ["text", "markdown", "junit", "sarif", "html"])
def test_every_format_shows_what_was_acknowledged(short, style):
    Path("policy.toml").write_text(ROWS)
    result = manifest("verify", short, "--policy", "policy.toml", "--format", style)
    assert result.exit_code == 0
    assert "the last shard is short" in " ".join(result.stdout.split())
    if style == "sarif":
        assert json.loads(result.stdout)["runs"][0]["results"][0]["suppressions"]
    if style == "junit":
        assert ElementTree.fromstring(result.stdout).get("failures") == "0"


@pytest.mark.parametrize(
    ("name", "before"),
    [
        ("pyproject.toml", '[project]\nname = "x"\n[tool.asrun]\nrequire = ["absent"]\n'),
        ("policy.toml", 'require = ["absent"]\n'),
        ("policy.yaml", "require: [absent]\n"),
    ],
)
def test_the_printed_lines_can_be_pasted_and_need_a_reason(here, name, before):
    odd = 'a "long" name, ' * 9
    run = asrun.start("out")
    run.configure(odd, 3, checks.count())
    asrun.observe(odd, 2)
    run.save()
    printed = str(under(before, name=name)).partition("to accept")[2].partition("\n\n")[0].splitlines()[1:]
    pasted = "\n".join(line[15:] for line in printed)
    assert "needs a reason" in under(before + pasted, name=name).findings[0].message
    report = under(before + pasted.replace('""', '"meant"'), name=name)
    assert [(f.code, f.field) for f in report.findings if f.acknowledged] == [
        ("count", odd),
        ("required-field", "absent"),
    ]


def test_one_that_matches_nothing_is_told(short, here):
    [(severity, _)] = said(under(ROWS, recorded(here / "whole")), "acknowledgement-unused")
    assert severity == "note"
    two = ROWS.replace('"rows"', '"rows1"') + ROWS.replace('"rows"', '"rows2"')
    assert len(said(under(two), "acknowledgement-unused")) == 2
    typo = under(ROWS.replace('"count"', '"counts"'))
    [(severity, message)] = said(typo, "acknowledgement-unused")
    assert (typo.status, severity) == ("fail", "warning")
    assert message.endswith("it has count on rows")
    assert not said(under(ROWS + f'artifact_id = "{"0" * 64}"'), "acknowledgement-unused")


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ('code = "count", field = "rows"', "needs a reason"),
        ('code = "count", reason = "all of them"', "field or path"),
        ('code = "unsealed", path = "*", reason = "jobs get killed"', "cannot be acknowledged for every run"),
    ],
)
def test_one_that_is_unexplained_or_too_wide_is_refused(short, entry, cause):
    report = under(f"acknowledge = [{{{entry}}}]")
    assert report.status == "error"
    assert cause in report.findings[0].message


@pytest.mark.parametrize("strict", [False, True])
def test_one_setting_is_taken_out_of_a_gathered_warning(here, strict):
    Path("config.yaml").write_text("mix: 0.3\nspread: 2\n")
    (here / "out").mkdir()
    policy = 'acknowledge = [{code = "unpaired", field = "mix", reason = "tested elsewhere"}]'
    report = under(policy, config="config.yaml", strict=strict)
    unpaired = [(f.severity, f.fields or [f.field]) for f in report.findings if f.code == "unpaired"]
    assert unpaired == [("error" if strict else "warning", ["spread"]), ("note", ["mix"])]
    assert not said(report, "acknowledgement-unused")


def test_files_are_acknowledged_by_a_pattern(here):
    out = recorded(here / "out")
    for name in ("eval_1.json", "eval_2.json", "stray.json"):
        (out / name).write_text("{}")
    report = under('acknowledge = [{code = "file-added", path = "eval_*", reason = "written later"}]')
    assert [(f.severity, f.paths or [f.path]) for f in report.findings] == [
        ("warning", ["stray.json"]),
        ("note", ["eval_1.json", "eval_2.json"]),
    ]


def test_an_accepted_setting_needs_no_attention_and_keeps_its_verdict(short):
    assert "settings needs attention (1 contradicted" in str(under(ROWS)).partition("none of your")[2]
    assert "none of your" not in str(asrun.verify(short))
