"""Files as people have them, damaged files, and the limits of the readers."""

import contextlib
import io
import json
import os
import pickle
import shutil
import subprocess
import sys
import zipfile

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.json import encode

from asrun.commands import main
from asrun_verify.errors import Unreadable
from asrun_verify.readers.tensors import pickles
from asrun_verify.readers.tensors.torch_files import read_saved
from offline.finished import RUNS, ask, audit, copy, edit_json, errors, messages, verdicts

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12\n"


@pytest.fixture
def full(tmp_path):
    return copy("full", tmp_path, "été 2 (final)")


def read(data):
    return read_saved(io.BytesIO(data), len(data)).value


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_json_from_another_editor(full, encoding):
    for path in full.rglob("*.json"):
        path.write_text(path.read_text(), encoding, newline="\r\n")
    assert verdicts(audit(full)) == verdicts(audit(RUNS / "full"))


def test_a_hub_cache_snapshot(tmp_path):
    snapshot, blobs = copy("full", tmp_path, "snapshots/0a1b"), tmp_path / "blobs"
    blobs.mkdir()
    for index, path in enumerate(sorted(snapshot.rglob("*.*"))):
        path.symlink_to(os.path.relpath(path.rename(blobs / str(index)), path.parent))
    assert verdicts(audit(snapshot)) == verdicts(audit(RUNS / "full"))


@pytest.mark.parametrize("damage", ["pointer", "truncated", "empty"])
@pytest.mark.parametrize(
    ("path", "lost", "kept"),
    [
        ("checkpoint-24/optimizer.pt", "weight_decay", "learning_rate"),
        ("trainer_state.json", "per_device_train_batch_size", "lr_scheduler_type"),
    ],
)
def test_an_unreadable_file_costs_only_its_own_checks(full, damage, path, lost, kept):
    data = (full / path).read_bytes()
    (full / path).write_bytes({"pointer": POINTER.encode(), "truncated": data[:999], "empty": b""}[damage])
    report = audit(full)
    assert (report.status, verdicts(report)[lost], verdicts(report)[kept]) == (
        "pass",
        "unobserved",
        "confirmed",
    )
    (message,) = messages(report, "file-unreadable")
    assert path in message
    assert ("git lfs pull" in message) == (damage == "pointer")


def test_nothing_but_pointers_is_no_pass(full):
    for path in full.rglob("*.*"):
        path.write_text(POINTER)
    assert audit(full).status == "error"


def test_a_pickle_is_never_run(full, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    ask(full, label_names=Payload())
    assert audit(full).ok
    assert not (tmp_path / "ran").exists()


@pytest.mark.also_with_torch
def test_no_training_library_is_imported():
    code = "import sys, asrun; assert asrun.verify(sys.argv[1]).ok; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, RUNS / "full"], check=True)


plain_data = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**70), 2**70) | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=20,
)


@given(plain_data, st.integers(0, 5))
@settings(deadline=None)
def test_plain_data_reads_as_python_reads_it(value, protocol):
    assert read(pickle.dumps([value, value], max(protocol, 1))) == [value, value]


@given(st.lists(st.tuples(st.integers(0, 4000), st.integers(0, 255)), min_size=1, max_size=4), st.booleans())
@settings(deadline=None)
def test_damage_is_unreadable_or_data_and_never_a_crash(edits, inside):
    path = RUNS / "lightning/last.ckpt"
    with zipfile.ZipFile(path) as archive:
        data = bytearray(archive.read(archive.namelist()[0]) if inside else path.read_bytes())
    for position, byte in edits:
        data[position % len(data)] = byte
    with contextlib.suppress(Unreadable):
        assert "Call(" not in repr(read(bytes(data)))


def test_the_limits_on_a_pickle(monkeypatch):
    wide, deep = [], []
    for _ in range(40):
        wide, deep = [wide, wide], [[deep]]
    monkeypatch.setattr(pickles, "MOST_VALUES", 1000)
    monkeypatch.setattr(pickles, "MOST_OPERATIONS", 1000)
    for value, cause in ((wide, "expands"), (deep, "nested"), ([0] * 2000, "operations"), (2**9999, "bits")):
        with pytest.raises(Unreadable, match=cause):
            read(pickle.dumps(value))


def test_a_zip_that_inflates_past_the_limit():
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("a/data.pkl", bytes(pickles.LARGEST_PICKLE + 1))
    with pytest.raises(Unreadable, match="over the limit"):
        read(data.getvalue())


@pytest.mark.parametrize("odd", [None, "text", -1, 1e308, float("nan"), [], [[1]], {"a": {}}, True, 10**30])
def test_values_of_the_wrong_kind_never_crash_the_verifier(tmp_path, odd):
    run = copy("lora", tmp_path)
    for name in ("adapter_config.json", "trainer_state.json"):
        edit_json(
            run / name,
            **{key: odd for key in json_keys(run / name) if key not in ("peft_type", "log_history")},
        )
    ask(run, **dict.fromkeys(verdicts(audit(RUNS / "full")), odd), max_steps=odd, lr_scheduler_kwargs=odd)
    assert verdicts(audit(run))["loss"] == "confirmed"


def json_keys(path):
    return list(json.loads(path.read_text()))


def adopt(*arguments):
    return CliRunner().invoke(main, ["adopt", *map(str, arguments)])


def test_an_adopted_directory_shows_later_changes(full):
    before = sorted(full.rglob("*"))
    assert adopt(full).exit_code == 0
    assert sorted(full.rglob("*")) == before
    report = audit(full)
    assert (report.status, report.mode) == ("pass", "reconstructed")
    (note,) = report.notes
    assert "learning_rate" in [one.name for one in note.note.statement.manifest.fields]
    shutil.rmtree(full / "checkpoint-24")
    assert audit(full).ok
    shutil.copy(RUNS / "base/model.safetensors", full)
    assert errors(audit(full)) == {(None, "file-changed")}


def test_adopting_with_a_config_into_another_store(full, tmp_path):
    (tmp_path / "run.yaml").write_text("lr: 1e-3\nhub_token: aB3dE5gH7jK9mN1pQ3")
    assert adopt(full, "--notes", tmp_path / "notes", "--config", tmp_path / "run.yaml").exit_code == 0
    (note,) = (path.read_text() for path in (tmp_path / "notes").rglob("*.json"))
    assert '"reconstructed"' in note
    assert '"lr"' in note
    assert "aB3dE5" not in note


def test_what_cannot_be_adopted(tmp_path):
    for directory, cause in ((tmp_path, "holds no file"), (RUNS.parent / "healthy", "manifest of its own")):
        result = adopt(directory)
        assert result.exit_code == 2
        assert cause in result.output


def test_half_a_surrogate_pair_still_gives_a_report(tmp_path):
    run = copy("lora", tmp_path)
    edit_json(run / "adapter_config.json", init_lora_weights="\ud800")
    (run / "run.yaml").write_text('seed: 42\nlr: 0.01\n"\\ud800": 1')
    assert json.loads(encode(audit(run)))["status"] == "pass"


@pytest.mark.parametrize("exists", [True, False])
def test_the_link_that_wandb_leaves_to_its_own_log(full, tmp_path, exists):
    (logs := full / "wandb/run-1/logs").mkdir(parents=True)
    if exists:
        (tmp_path / "core.log").write_text("started")
    for link in (logs / "debug-core.log", full / "notes.txt"):
        link.symlink_to(tmp_path / "core.log")
    assert [each.split()[0] for each in messages(audit(full), "file-unreadable")] == ["notes.txt"]
