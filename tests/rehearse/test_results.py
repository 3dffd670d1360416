import json
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")

from rehearsing import command, rehearse

from runs import MANIFEST, call, manifest

FAULTY = "decoder.py --with=own_checkpoint --gradient_checkpointing"
HEALTHY = "decoder.py --gradient_checkpointing"


def record(words):
    return call(".", *MANIFEST, "run", "--dir=out", "--", *command(words))


def verified(*options):
    report = json.loads(manifest("verify", "out", "--format=json", *options).stdout)
    return report, {field["name"]: field["verdict"] for field in report["fields"]}


def files():
    return {
        path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and ".asrun" not in path.parts
    }


def test_an_error_before_the_launch_enters_its_record_and_no_file_is_changed():
    command(FAULTY)
    before = files()
    rehearse(FAULTY).require(broken="same_recomputed")
    assert files() == before
    record(FAULTY)
    report, verdicts = verified()
    assert (report["status"], verdicts["gradient_checkpointing"]) == ("fail", "contradicted")


@pytest.mark.slow
def test_a_setting_for_memory_only_ran_until_a_rehearsal_has_tested_it():
    record(HEALTHY)
    assert "\n  ran          gradient_checkpointing\n" in manifest("verify", "out").stdout
    rehearse(HEALTHY).require("same_recomputed")
    assert len(list(Path("out.notes").rglob("*.json"))) == 1
    text = manifest("verify", "out").stdout
    assert "\n  confirmed    gradient_checkpointing\n" in text
    assert "  ran  " not in text


@pytest.mark.slow
def test_an_error_after_the_run_becomes_one_note_that_fails_it():
    record(FAULTY)
    assert verified()[0]["status"] == "pass"
    for _ in range(2):
        rehearse(FAULTY).require(broken="same_recomputed")
    assert len(list(Path("out.notes").rglob("*.json"))) == 1
    assert verified()[1]["gradient_checkpointing"] == "contradicted"


@pytest.mark.slow
def test_results_do_not_count_once_the_code_has_changed():
    rehearse(FAULTY).require(broken="same_recomputed")
    script = Path("decoder.py")
    script.write_text(script.read_text().replace('has("own_checkpoint")', "False"))
    record(FAULTY)
    report, _ = verified()
    assert (report["status"], report["rehearsed"]) == ("pass", [])


def test_a_policy_can_accept_what_is_meant():
    entry = 'code = "labels_shifted"\nfield = "loss"\nreason = "a draft model"'
    Path("pyproject.toml").write_text(f"[[tool.asrun.acknowledge]]\n{entry}\n")
    found = rehearse("decoder.py --with=shifted_twice")
    assert (found.status, found.having("broken")) == (0, {"labels_shifted"})


@pytest.mark.parametrize(
    ("source", "cause"), [("raise KeyError('lr')", "KeyError: 'lr'"), ("print(1)", "took no optimizer step")]
)
def test_a_command_that_does_not_train_cannot_be_judged(source, cause):
    Path("train.py").write_text(source)
    done = manifest("rehearse", "--", sys.executable, "train.py")
    assert done.exit_code == 2
    assert cause in " ".join(done.output.split())
