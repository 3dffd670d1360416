"""What an experiment may not be taken for: another environment's, a label, or another script's error."""

from pathlib import Path

import msgspec
import pytest

import asrun
from asrun.ablate import printed
from asrun.ablate.changes import ValueChange
from asrun.ablate.messages import Key
from asrun.ablate.other_scripts import readers_of
from asrun.recorder.environment import Dependence, differences, snapshot
from asrun_schema.manifest import Field, Source, Unpaired


@pytest.mark.parametrize(
    ("name", "value", "dependence", "differs"),
    [
        ("AUGMENT", "0", Dependence(own={"AUGMENT"}), True),
        ("AUGMENT", None, Dependence(of_libraries={"AUGMENT"}), True),
        ("AUGMENT", None, Dependence(on_all=True), True),
        ("MIXUP", "1", Dependence(own={"MIXUP"}), True),
        ("MIXUP", "1", Dependence(own={"AUGMENT"}), False),
        ("SLURM_JOB_ID", "7", Dependence(of_libraries={"SLURM_JOB_ID"}, on_all=True), False),
        ("SLURM_JOB_ID", "7", Dependence(own={"SLURM_JOB_ID"}), True),
        ("CUDA_VISIBLE_DEVICES", "3", Dependence(), False),
        ("CUDA_VISIBLE_DEVICES", "0,1", Dependence(), True),
    ],
)
def test_which_variables_count(monkeypatch, name, value, dependence, differs):
    monkeypatch.setenv("AUGMENT", "yes-please")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    then = snapshot()
    assert not any(word in msgspec.json.encode(then).decode() for word in ("AUGMENT", "yes-please"))
    assert differences(then, dependence) == []
    monkeypatch.delenv(name) if value is None else monkeypatch.setenv(name, value)
    assert bool(differences(then, dependence)) == differs


@pytest.mark.parametrize(
    ("usual", "changed", "text"),
    [
        ("adding 50% jitter", "adding 25% jitter", "repeats"),
        ("keeping 1,001 rows", "keeping 1,501 rows", "repeats"),
        ("step 3 loss 0.731 extra 0.412", "step 3 loss 0.731 extra 0.206", "repeats"),
        ("step 3 loss 0.731", "step 3 loss 0.702", "differs"),
        ("step 3 loss 0.731", "step 3 loss 0.7", "differs"),
    ],
)
def test_a_number_that_follows_the_key_only_repeats_it(usual, changed, text):
    key = Key(Field("noise", 0.5, "captured", Source("here"), Unpaired()), 0.5)
    assert printed.Printed([{usual}]).compare([{changed}], [ValueChange(key, 0.25, "")]).text == text


@pytest.mark.parametrize(
    ("own", "other", "is_read"),
    [
        ("", "rows = config['sample']['rows']", True),
        ("", "print(config.sample.get('rows'))", True),
        ("", "draw(**config['sample'])", True),
        ("class Sample:\n    rows: int", "config.sample.rows", True),
        ("config.data.rows", "config.sample.rows", True),
        ("config.sample.rows", "config.sample.rows", False),
        ("", "# config.sample.rows", False),
        ("", "config.sample.columns, table.rows()", False),
        ("", "parser.add_argument('--rows'); args.rows, args.sample", False),
    ],
)
def test_a_key_that_another_script_reads(here, own, other, is_read):
    Path("tools").mkdir()
    Path("train.py").write_text(own)
    Path("tools/draw.py").write_text(other)
    assert readers_of(["sample.rows"], ["train.py"]) == ({"sample.rows": "tools/draw.py"} if is_read else {})


SCRIPT = """
import os, sys, yaml
config = yaml.safe_load(open(sys.argv[2]))
if config["use_mixup"]:
    print("training with mixup")
if config["spicy"]:
    print("a bold choice")
print(f"adding {config['noise']:.0%} jitter")
net = train(config["weight"] if os.getenv("weighted") else 1.0)
os.makedirs("out", exist_ok=True)
torch.save(net.state_dict(), "out/model.pt")
"""


def unread_keys():
    findings = [each for each in asrun.verify("out").findings if each.code == "unread"]
    return [name for each in findings for name in each.fields or [each.field]]


@pytest.mark.slow
def test_experiments_from_the_command_to_the_report(here, monkeypatch):
    pytest.importorskip("torch")
    from trying import ablate, record, verdicts, write

    write(here, SCRIPT)
    Path("job.yaml").write_text("{weight: 2.0, noise: 0.5, use_mixup: true, spicy: true, grid: 4}")
    Path("sample.py").write_text("print(config['grid'])")
    monkeypatch.setenv("weighted", "1")
    assert verdicts(ablate(here, "train.py --config job.yaml", status=1)) == {
        "weight": "confirmed",
        "noise": "contradicted",
        "use_mixup": "contradicted",
        "spicy": "unobserved",
        "grid": "unobserved",
    }

    monkeypatch.setenv("UNRELATED", "1")
    assert ["acts", "weight"] in map(
        str.split, record(here, "train.py --config job.yaml").stderr.splitlines()
    )
    assert unread_keys() == []

    monkeypatch.delenv("weighted")
    assert "the environment differs in weighted" in record(here, "train.py --config job.yaml").stderr
    assert "grid" in unread_keys()  # No experiment counts now, so nothing has found the other script.

    monkeypatch.setenv("weighted", "1")
    assert "so it is left alone" in ablate(here, "train.py --config job.yaml", "--key=weight")["said"]
    assert not Path("out.notes").exists()
