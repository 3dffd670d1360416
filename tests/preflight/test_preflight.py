"""`manifest preflight`."""

import json
import shutil
from pathlib import Path

import pytest

import asrun
from small_runs import commit, manifest, model, start

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

LIBRARY = """
import pathlib
pathlib.Path("imported.flag").touch()
def train(epochs=1, warmup_steps=0, extras=None): ...
class Base:
    def load_adapter(self): return 1
class Served(Base): ...
"""
CONFIG = "run_name: first\ntrainer:\n  epochs: 2\n  warmup_steps: 5\n  extras: {a: 1}\n"
POLICY = """
require = ["trainer.epochs"]
[pair]
"trainer.epochs" = {check = "count"}
"trainer.warmup_steps" = {check = "count"}
[waive]
"trainer.extras.*" = "unused"
[preflight.arguments]
section = "trainer"
call = "library:train"
[preflight.capability]
of = "library:Served"
needs = "load_adapter"
[preflight.memory]
limit = "1 TiB"
of = "host"
baseline = "pilot"
[preflight.merge]
adapter = "pilot"
base = "base"
"""


@pytest.fixture(autouse=True)
def project(in_an_empty_folder):
    files = {"library.py": LIBRARY, "config.yaml": CONFIG, "policy.toml": POLICY, ".gitignore": "*.flag\n"}
    for name, text in files.items():
        Path(name).write_text(text)
    run = start("pilot")
    run.configure("base_model", model("base"), asrun.waive("not under test"))
    run.save()
    model("sibling", seed=2)
    commit()


def edit(name, old, new):
    Path(name).write_text(Path(name).read_text().replace(old, new))
    commit()


def preflight(*options):
    result = manifest(
        "preflight", "--config", "config.yaml", "--policy", "policy.toml", *options, "--format", "json"
    )
    report = json.loads(result.stdout)
    return result.exit_code, [(f["code"], f["field"]) for f in report["findings"] if f["severity"] == "error"]


def test_a_healthy_launch_gets_a_checklist():
    result = manifest("preflight", "--config", "config.yaml", "--policy", "policy.toml", "--strict")
    assert result.exit_code == 0, result.output
    confirmed = [
        line.split()[1].rstrip(":") for line in result.output.splitlines() if line.startswith("confirmed")
    ]
    assert confirmed == ["code.commit", "trainer", "Served", "memory.host", "merge.pilot", "config.yaml"]
    assert "of 4 keys, 2 paired, 2 waived, 0 with no pair" in result.output


@pytest.mark.parametrize(
    ("file", "old", "new", "error"),
    [
        ("library.py", "warmup_steps=0, ", "", ("signature", "trainer")),
        ("library.py", "extras=None", "**extras", ("inert", "trainer")),
        ("library.py", "Served(Base)", "Served", ("capability", "Served")),
        ("policy.toml", "1 TiB", "1 MiB", ("memory_fit", "memory.host")),
        ("policy.toml", 'base = "base"', 'base = "sibling"', ("base_of", "merge.pilot")),
        ("policy.toml", '["trainer.epochs"]', '["trainer.extras.a"]', ("pairing_audit", "config.yaml")),
    ],
)
def test_each_fault_fails_its_own_line(file, old, new, error):
    edit(file, old, new)
    assert preflight() == (1, [error])


def test_a_dirty_tree_fails_unless_a_reason_is_given():
    Path("patch.py").write_text("")
    assert preflight() == (1, [("clean_tree", "code.commit")])
    Path("policy.toml").write_text(
        POLICY.replace("[preflight.arg", '[preflight]\nallow_dirty = "a trial"\n[preflight.arg')
    )
    assert preflight() == (0, [])


def test_no_checkout_is_not_a_clean_one():
    Path(".git").rename("was-git")
    assert preflight() == (1, [("unobserved", "code.commit")])


def test_a_key_with_no_pair_is_a_warning_until_strict():
    edit("config.yaml", "run_name", "mystery")
    assert preflight() == (0, [])
    assert preflight("--strict") == (1, [("unpaired", "mystery")])


def test_with_nothing_to_check_there_is_no_pass():
    Path("bare.yaml").write_text("mystery: 1")
    commit()
    assert manifest("preflight", "--config", "bare.yaml").exit_code == 2


@pytest.mark.parametrize(
    ("old", "new", "why"),
    [
        ("1 TiB", "lots", "not a size"),
        ('section = "trainer"', 'section = "trainr"', "no key under 'trainr'"),
        ("needs =", "need =", "preflight.capability.0.need"),
        ('base = "base"', 'base = "gone"', "no such directory"),
    ],
)
def test_a_bad_policy_cannot_be_judged(old, new, why):
    edit("policy.toml", old, new)
    result = manifest("preflight", "--config", "config.yaml", "--policy", "policy.toml")
    assert result.exit_code == 2
    assert why in result.stderr
    assert preflight() == (2, [("cannot-judge", None)])


def test_the_verifier_imports_nothing_that_the_policy_names():
    asrun.verify("pilot", policy="policy.toml")
    assert not Path("imported.flag").exists()
    preflight()
    assert Path("imported.flag").exists()


def test_the_pair_that_the_audit_counted_is_the_one_that_the_run_gets():
    Path("lr.toml").write_text('pair.lr = {check = "close", where = "step"}')
    run = start(config={"lr": 0.1}, policy="lr.toml")
    with run.step():
        asrun.observe("lr", 0.1)
    assert run.save().ok


def test_two_merges_of_one_adapter_are_judged_apart():
    edit(
        "policy.toml",
        "[preflight.merge]",
        '[[preflight.merge]]\nadapter = "pilot"\nbase = "sibling"\n[[preflight.merge]]',
    )
    assert preflight() == (1, [("base_of", "merge.pilot")])


def test_the_audit_counts_the_pairs_that_manifest_run_would_make():
    edit("config.yaml", "run_name: first", "learning_rate: 0.1\nprompts: library.py\nhead_dropout: 0.1")
    assert preflight("--strict") == (0, [])


def test_a_finding_that_is_acknowledged_for_every_run_holds_up_no_launch():
    edit("library.py", "Served(Base)", "Served")
    assert preflight() == (1, [("capability", "Served")])
    entry = 'acknowledge = [{code = "capability", field = "Served", reason = "added at run time"}]\n'
    edit("policy.toml", "require", entry + "require")
    assert preflight() == (0, [])


def test_outside_a_checkout_the_advice_is_one_that_works():
    shutil.rmtree(".git")
    printed = manifest("preflight", "--config", "config.yaml").stdout
    advice = [line.strip() for line in printed.partition("a reason in the policy:\n")[2].splitlines()[:2]]
    Path("pyproject.toml").write_text("\n".join(advice))
    assert "Launch from a git checkout" in printed
    assert manifest("preflight", "--config", "config.yaml").exit_code == 0


@pytest.mark.parametrize(
    ("config", "unpaired"),
    [
        ("model_name_or_path: a, stage: sft, template: chatml, dataset: b, max_samples: 9", []),
        ("base_model: a, datasets: [{path: b}], lora_target_linear: true, lora_mlp_kernel: true", []),
        ("model: a, tuner_type: lora, template: chatml, dataset: b, model_type: llama, use_hf: true", []),
        ("model_name_or_path: a, dataset_name: b, epsilon: 0.2", []),
        ("stage: warm, template: short", ["stage", "template"]),
    ],
    ids=["LLaMA-Factory", "axolotl", "ms-swift", "TRL", "a script of one's own"],
)
def test_a_frameworks_keys_are_paired_as_its_run_pairs_them(config, unpaired):
    Path("job.yaml").write_text(f"{{{config}, learning_rate: 0.1, my_knob: 3}}")
    report = json.loads(manifest("preflight", "--config", "job.yaml", "--format", "json").stdout)
    assert [each["name"] for each in report["fields"] if each["verdict"] == "unpaired"] == [
        *unpaired,
        "my_knob",
    ]


def test_the_advice_fits_a_missing_package_and_a_typo():
    edit("library.py", "import pathlib", "import pathlib, a_missing_package")
    edit("config.yaml", "run_name", "learning_rte: 0.1\nlabel: 3\nrun_name")
    text = manifest("preflight", "--config", "config.yaml", "--policy", "policy.toml", "--strict").output
    assert text.count("Check the name in the policy") == 2
    assert text.count("Did you mean") == text.count("Did you mean learning_rate for learning_rte?") == 1
