import json
import shutil
from pathlib import Path

import pytest

from runs import ROOT
from shipped.saved_runs import manifest, recorded


def diff(a, b):
    result = manifest("diff", a, b, "--format", "json")
    found = json.loads(result.stdout)
    leads = [[case["field"] for case in found[key]] for key in ("no_consequence", "unexplained")]
    assert result.exit_code == any(leads)
    return leads, found


@pytest.mark.parametrize(
    ("second", "no_consequence", "unexplained"),
    [
        ({}, [], []),
        ({"mask": "b"}, ["loss_mask"], []),
        ({"mask": "b", "kept": 300}, [], []),
        ({"kept": 300}, [], ["loss_mask"]),
        ({"seconds": 2.0}, [], ["step times"]),
        ({"seconds": 2.0, "learning_rate": 0.1}, [], ["step times"]),
        ({"seconds": 2.0, "gradient_checkpointing": True}, [], []),
        ({"seconds": 2.0, "attention": "eager"}, [], []),
        ({"seconds": 0.15}, [], []),
        ({"rows_seen": 6}, [], ["rows"]),
    ],
)
def test_the_two_cases_that_matter(tmp_path, second, no_consequence, unexplained):
    leads, _ = diff(recorded(tmp_path / "a"), recorded(tmp_path / "b", seed=1, **second))
    assert leads == [no_consequence, unexplained]


def test_the_text_leads_with_them(tmp_path):
    a, b = recorded(tmp_path / "a", depth=1), recorded(tmp_path / "b", mask="b", seconds=2.0, depth=2)
    text = manifest("diff", a, b).stdout
    assert text.startswith("no effect      loss_mask")
    assert text.index("20× for batches of the same size") < text.index("depth: 1 → 2")


def test_real_runs_lead_with_their_fault():
    fixtures = Path(__file__).parents[2] / "fixtures"
    for fault, field in {"mask": "loss_mask", "template": "chat_template", "attention": "attention"}.items():
        no_consequence, unexplained = diff(fixtures / "healthy", fixtures / f"fault-{fault}")[0]
        assert not no_consequence and field in unexplained


def logged(folder, asked, used):
    """A directory with no manifest: a config, and the log of a linear schedule."""
    rows = [{"step": n + 1, "learning_rate": used * (1 - n / 10), "loss": 3 - n / 10} for n in range(10)]
    folder.mkdir()
    (folder / "trainer_state.json").write_text(
        json.dumps({"global_step": 10, "max_steps": 10, "log_history": rows})
    )
    (folder / "config.yaml").write_text(f"learning_rate: {asked}\nlr_scheduler_type: linear\nmax_steps: 10\n")
    return folder


@pytest.mark.parametrize(
    ("asked", "used", "expected"),
    [
        (0.002, 0.002, [[], []]),
        (0.002, 0.001, [["learning_rate"], []]),
        (0.001, 0.002, [[], ["learning_rate"]]),
    ],
)
def test_reconstructed_directories_are_compared_too(tmp_path, asked, used, expected):
    leads, found = diff(logged(tmp_path / "a", 0.001, 0.001), logged(tmp_path / "b", asked, used))
    assert (leads, found["b"]["mode"]) == (expected, "reconstructed")


def test_a_directory_that_is_not_there_is_not_compared(tmp_path):
    assert manifest("diff", recorded(tmp_path / "a"), tmp_path / "b").exit_code == 2


def test_another_schedule_explains_a_warmup_that_now_happens(tmp_path):
    for name in ("constant", "constant_with_warmup"):
        run = shutil.copytree(Path(__file__).parents[2] / "fixtures/finished/full", tmp_path / name)
        (run / "training_args.bin").unlink()
        (run / "config.yaml").write_text(f"warmup_steps: 4\nlr_scheduler_type: {name}\n")
        for state in run.rglob("trainer_state.json"):
            log = json.loads(state.read_text())
            for row in (row for row in log["log_history"] if "learning_rate" in row):
                row["learning_rate"] = 0.001 * (1 if name == "constant" else min(1, (row["step"] - 1) / 4))
            state.write_text(json.dumps(log))
    leads, found = diff(tmp_path / "constant", tmp_path / "constant_with_warmup")
    assert {"name": "warmup_steps", "a": "contradicted", "b": "confirmed"} in found["verdicts"]
    assert leads == [[], []]


def test_the_counts_of_a_resumed_launch_are_not_held_against_those_of_a_whole_run():
    _, found = diff(ROOT / "fixtures/format-1-probes/plain-loop", ROOT / "fixtures/format-1-weights/resumed")
    assert {"name": "first step of the last launch", "a": "1", "b": "7"} in found["context"]
    assert {"train_data", "loss"}.isdisjoint(change["name"] for change in found["observed"])
