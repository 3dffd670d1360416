import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import asrun
from shipped.saved_runs import codes, manifest, recorded, snapshot, verdicts

SAID = ["--field", "rows", "--wrong", "two rows were dropped"]


@pytest.fixture
def out(tmp_path):
    return recorded(tmp_path / "out")


def correct(path, *more):
    result = manifest("annotate", path, *SAID, "--not-wrong", "the mask", *more)
    assert result.exit_code == 0, result.output
    return result.stdout.strip()


def states(path, *more):
    return [
        entry["state"]
        for entry in json.loads(manifest("notes", path, "--format=json", *more).stdout)["notes"]
    ]


def file_of(out, note):
    return next(out.parent.rglob(f"{note}.json"))


def test_a_correction_carries_its_author_value_and_evidence(out):
    correct(out, "--right", "rows=6", "--evidence", "counted again", "--author", "release-job")
    report = asrun.verify(out)
    assert (codes(report), verdicts(report)["rows"]) == (["correction"], "contradicted")
    listing = " ".join(manifest("notes", out).stdout.split())
    for part in ("release-job", "rows = 6", "evidence: counted again", "not wrong: the mask"):
        assert part in listing


def test_annotating_and_signing_leave_a_read_only_directory_identical(out, make_keys):
    for path in [*out.rglob("*"), out]:
        path.chmod(0o555)
    before, (private, _) = snapshot(out), make_keys()
    correct(out, "--key", private)
    assert manifest("sign", out, "--key", private, "--signature", out.parent / "out.sig").exit_code == 0
    assert manifest("sign", out, "--key", private, "--signature", out / "model.sig").exit_code == 2
    assert manifest("annotate", out, *SAID, "--not-wrong", "n", "--notes", out / "notes").exit_code == 2
    assert snapshot(out) == before


def test_the_confirmed_fields_are_offered_as_not_affected(out):
    refused = manifest("annotate", out, *SAID)
    assert refused.exit_code == 2
    assert "confirmed by the verifier: loss_mask, attention" in refused.output
    assert manifest("annotate", out, *SAID, "--not-wrong-confirmed").exit_code == 0
    (entry,) = asrun.verify(out).notes
    assert "loss_mask" in entry.note.statement.not_wrong
    assert "rows" not in entry.note.statement.not_wrong


def test_a_store_finds_notes_after_a_copy_and_hides_none_beside_the_artifact(out, tmp_path, monkeypatch):
    correct(out)
    monkeypatch.setenv("ASRUN_NOTES", str(tmp_path / "store"))
    assert "notes-absent" in codes(asrun.verify(out), "warning")
    correct(out, "--author", "second")
    assert len(asrun.verify(out).notes) == 2
    copy = asrun.verify(shutil.copytree(out, tmp_path / "copy"))
    assert (len(copy.notes), codes(copy)) == (1, ["correction"])


def test_a_single_file_keeps_its_note_when_renamed(tmp_path):
    (file := tmp_path / "rows.csv").write_text("a\n1\n")
    correct(file, "--notes", tmp_path / "store")
    assert states(file.rename(tmp_path / "other.csv"), "--notes", tmp_path / "store") == ["standing"]
    file.write_text("a\n2\n")
    assert states(file.rename(tmp_path / "third.csv"), "--notes", tmp_path / "store") == []


def test_history_stays_visible(out):
    first = correct(out)
    second = correct(out, "--supersedes", first[:8])
    assert states(out) == ["superseded", "standing"]
    assert manifest("annotate", out, "--retract", second, "--reason", "miscounted").exit_code == 0
    assert states(out) == ["standing", "retracted", "standing"]
    manifest("annotate", out, "--retract", first, "--reason", "miscounted")
    assert asrun.verify(out).status == "pass"


def test_a_retraction_mends_no_failure_of_the_run_itself(tmp_path):
    out = recorded(tmp_path / "out", rows_seen=6)
    manifest("annotate", out, "--retract", correct(out), "--reason", "r")
    assert codes(asrun.verify(out)) == ["count"]


@pytest.mark.parametrize("damage", [lambda file: file.unlink(), lambda file: file.write_text("{}")])
def test_an_edited_or_removed_note_is_detected(out, damage):
    first = correct(out)
    manifest("annotate", out, "--retract", first, "--reason", "r")
    damage(file_of(out, first))
    assert codes(asrun.verify(out)) == ["note-damaged"]
    assert manifest("notes", out).exit_code == 1


def test_a_cut_off_tail_needs_an_expected_id(out):
    file_of(out, last := correct(out)).unlink()
    assert asrun.verify(out).ok
    assert codes(asrun.verify(out, expect_note=last)) == ["note-damaged"]


def test_line_ends_rewritten_by_git_are_no_edit(out):
    file = file_of(out, correct(out))
    file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    assert codes(asrun.verify(out)) == ["correction"]


def test_writers_at_once_lose_nothing(out):
    with ThreadPoolExecutor(8) as pool:
        ids = set(pool.map(lambda n: asrun.annotate(out, field=f"f{n}", wrong="w", not_wrong="n"), range(16)))
    report = asrun.verify(out)
    assert ({entry.id for entry in report.notes}, codes(report)) == (ids, ["correction"] * 16)


def test_only_a_trusted_key_withdraws_a_note(out, make_keys):
    (private, public), (stranger, _) = make_keys(), make_keys("stranger")
    note = correct(out, "--key", private)
    manifest("annotate", out, "--retract", note, "--reason", "r", "--key", stranger)
    report = asrun.verify(out, notes_key=public)
    assert ([entry.signed for entry in report.notes], codes(report)) == ([True, False], ["correction"])
    manifest("annotate", out, "--retract", note, "--reason", "r", "--key", private)
    assert asrun.verify(out, notes_key=public).ok


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--retract", "0" * 12, "--reason", "r"], "no notes"),
        (["--retract", "zz", "--reason", "r"], "not a note's id"),
        (["--retract", "0" * 12], "go together"),
        ([*SAID, "--not-wrong", " "], "what is not"),
        ([*SAID, "--not-wrong", "n", "--right", "other=1"], "does not call wrong"),
    ],
)
def test_bad_usage_writes_nothing(out, args, cause):
    result = manifest("annotate", out, *args)
    assert (result.exit_code, cause in result.output) == (2, True)
    assert not out.with_name("out.notes").exists()
