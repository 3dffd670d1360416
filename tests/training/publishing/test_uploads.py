"""A model that the command uploads verifies on the Hub as its local folder does."""

import pytest

pytest.importorskip("transformers")

import os
import sys
import textwrap
from pathlib import Path

import lab
import local_hub

import asrun
from runs import MANIFEST, call, errors, verdicts

pytestmark = pytest.mark.slow
PREAMBLE = """
import subprocess, sys
sys.path[:0] = {paths!r}
import huggingface_hub, lab, torch
lab.BASE = {base!r}
"""


@pytest.fixture
def hub(bench):
    with local_hub.serving(bench / "hub") as server:
        yield server


def run(hub, source, status=0):
    paths = [str(folder) for folder in Path(__file__).parents[1:3]]
    Path("train.py").write_text(PREAMBLE.format(paths=paths, base=str(lab.BASE)) + textwrap.dedent(source))
    env = {"HF_ENDPOINT": hub.url, "HF_TOKEN": "stand-in", "HF_HUB_DISABLE_XET": "1", "HF_HUB_OFFLINE": "0"}
    env |= {"HF_HOME": str(Path("home").resolve()), "HF_HUB_DISABLE_TELEMETRY": "1"}
    return call(Path.cwd(), *MANIFEST, "run", sys.executable, "train.py", env=env, status=status).stderr


@pytest.mark.parametrize("rate", [1e-3, 0.05], ids=["healthy", "another rate"])
def test_trainer_pushes_at_each_save_and_at_the_end(hub, rate):
    run(
        hub,
        f"""
        net = lab.model()
        parts = {{"optimizers": (torch.optim.AdamW(net.parameters(), lr={rate}, weight_decay=0), None)}}
        pushing = dict(push_to_hub=True, hub_model_id="team/model", hub_strategy="checkpoint")
        trainer = lab.trainer(net, parts=parts, save_strategy="steps", save_steps=4, **pushing)
        trainer.train()
        trainer.push_to_hub()
        """,
    )
    local, copy = asrun.verify("out"), asrun.verify("hub/team/model")
    assert (copy.mode, copy.status) == ("recorded", "pass" if rate == 1e-3 else "fail")
    assert (errors(copy), verdicts(copy)) == (errors(local), verdicts(local))
    assert [finding.code for finding in copy.findings if finding.code.startswith("file-")] == []


def test_every_way_to_upload_and_a_file_that_is_changed_afterwards(hub):
    said = run(
        hub,
        """
        lab.tokenizer().push_to_hub("team/pushed")
        net = lab.loop()
        net.push_to_hub("team/pushed")
        huggingface_hub.upload_folder(repo_id="team/folder", folder_path="out", path_in_repo="v1")
        huggingface_hub.HfApi().upload_folder(
            repo_id="team/filtered", folder_path="out", allow_patterns=["*.safetensors", "config.json"]
        )
        weights = {"path_or_fileobj": "out/model.safetensors", "path_in_repo": "model.safetensors"}
        huggingface_hub.upload_file(repo_id="team/file", **weights)
        upload = "import huggingface_hub as hub; hub.upload_folder(repo_id='team/child', folder_path='out')"
        subprocess.run([sys.executable, "-c", upload], check=True)
        huggingface_hub.upload_file(repo_id="team/notes", path_or_fileobj=b"text", path_in_repo="notes.txt")
        lab.model().push_to_hub("team/base")
        huggingface_hub.upload_folder(repo_id="team/code", folder_path=".", allow_patterns=["*.py", ".*"])
        """,
    )
    local = asrun.verify("out")
    for name in ("pushed", "folder/v1", "filtered", "file", "child"):
        copy = asrun.verify(f"hub/team/{name}")
        assert (name, copy.mode, errors(copy), verdicts(copy)["weights"]) == (
            name,
            "recorded",
            [],
            "confirmed",
        )
    assert asrun.verify("hub/team/folder/v1").artifact_id == local.artifact_id
    assert errors(asrun.verify("hub/team/base")) == [("saved_is_live", "weights")]
    assert not Path("hub/team/notes/provenance").exists()
    assert sorted(os.listdir("hub/team/code")) == [".gitattributes", "train.py"]
    assert "the record was added to team/pushed" in said

    Path("hub/team/pushed/config.json").write_text("{}")
    assert ("file-changed", "config.json") in errors(asrun.verify("hub/team/pushed"))


def test_a_model_that_is_only_pushed_fails_no_empty_output_directory(hub):
    said = run(hub, "trainer = lab.trainer()\ntrainer.train()\ntrainer.model.push_to_hub('team/model')")
    assert ("FAIL" in said, os.listdir("out")) == (False, [])
    assert asrun.verify("hub/team/model").ok


def test_the_upload_of_a_training_that_dies_never_passes(hub):
    run(hub, "lab.loop().push_to_hub('team/model')\nraise MemoryError", status=1)
    assert ("unsealed", "provenance/manifest.json") in errors(asrun.verify("hub/team/model"))


def test_a_hub_that_refuses_the_record_costs_only_that(hub):
    hub.refuses_records = True
    said = run(hub, "lab.loop().push_to_hub('team/model')")
    assert "the record could not be added to team/model" in said
    assert asrun.verify("out").ok
    assert Path("hub/team/model/model.safetensors").exists()


def test_what_a_repository_had_before_is_sealed_and_judged_by_its_content(hub):
    import peft

    for name in ("tokenizer", "adapter", "base"):
        lab.tokenizer().save_pretrained(f"hub/team/{name}")
    Path("hub/team/tokenizer/provenance/first").mkdir(parents=True)
    Path("hub/team/tokenizer/provenance/first/rows.jsonl").write_text("{}")
    other = peft.get_peft_model(lab.model(), peft.LoraConfig(init_lora_weights=False))
    other.save_pretrained("hub/team/adapter")
    lab.model().save_pretrained("hub/team/base")
    run(
        hub,
        """
        net = lab.loop()
        net.push_to_hub("team/tokenizer")
        net.push_to_hub("team/adapter")
        torch.save(net.state_dict(), "best.pt")
        huggingface_hub.upload_file(repo_id="team/base", path_or_fileobj="best.pt", path_in_repo="best.pt")
        """,
    )
    copy = asrun.verify("hub/team/tokenizer")
    assert (copy.status, verdicts(copy)["weights"]) == ("pass", "confirmed")
    assert [finding.code for finding in copy.findings if finding.code.startswith("file-")] == []
    for name in ("adapter", "base"):
        assert ("saved_is_live", "weights") in errors(asrun.verify(f"hub/team/{name}"))

    Path("hub/team/tokenizer/tokenizer.json").write_text("{}")
    assert ("file-changed", "tokenizer.json") in errors(asrun.verify("hub/team/tokenizer"))


def test_a_hub_that_lists_no_files_still_gets_the_record(hub):
    hub.refuses_lists = True
    said = run(hub, "lab.loop().push_to_hub('team/model')")
    assert "the seal covers only what this command uploaded to team/model" in said
    assert asrun.verify("hub/team/model").ok
