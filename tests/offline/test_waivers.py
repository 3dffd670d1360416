"""A name never waives a key by itself: the value and the section must bear it out."""

from pathlib import Path

import pytest

import asrun
from asrun.recorder.setting_request import SettingRequest, request
from asrun_schema.manifest import Paired, Source, Unpaired, Waived
from asrun_verify.settings.naming.aliases import setting_of
from offline.finished import audit, copy, verdicts

HEALTHY = [
    ("output_dir", "out"),
    ("model.output_dir", Path("out")),
    ("output", "runs/first"),
    ("train.output", "model.pt"),
    ("paths.checkpoint_dir", "ckpt"),
    ("callbacks.model_checkpoint.dirpath", "ckpt"),
    ("run_name", "x"),
    ("run_name", 7),
    ("project", "tagger"),
    ("logging.tags", ["baseline", "small"]),
    ("checkpoint.filename", "mlp-{epoch}"),
    ("log_file", "train.log"),
    ("task_name", "train"),
    ("report_to", []),
    ("report_to", "none"),
    ("wandb.project", "tagger"),
    ("wandb_log_freq", 10),
    ("comet_project_name", "tagger"),
    ("logger", False),
    ("debug", False),
    ("debug", "underflow_overflow"),
    ("verbose", 2),
    ("log_level", "WARNING"),
    ("log_interval", 10),
    ("save_strategy", False),
    ("save_steps", 0.25),
    ("checkpointing_steps", "epoch"),
    ("save_top_k", -1),
    ("trainer.enable_checkpointing", False),
    ("data.pin_memory", True),
    ("hub_model_id", "me/tagger"),
    ("token", "hf_" + "aB3d" * 9),
    ("hydra.run.dir", "job"),
    ("model.optimizer._partial_", True),
    ("defaults", ["_self_", {"optimizer": "sgd"}]),
    ("local_rank", -1),
]
MEANS_SOMETHING_ELSE = [
    ("model.output", 10),
    ("output", 10),
    ("output", "softmax"),
    ("model.output", "out"),
    ("outf", 64),
    ("teacher.checkpoint_dir", "runs/large"),
    ("data.dirpath", "corpus"),
    ("debug", True),
    ("project", 128),
    ("model.project", "linear"),
    ("experiment", 3),
    ("tags", 17),
    ("tags", ["news", "sport"]),
    ("experiment", "no_augmentation"),
    ("data.tags", ["O", "PER"]),
    ("notes", 88),
    ("task_name", "mrpc"),
    ("batch_norm.track", True),
    ("comet_weight", 0.5),
    ("comet_model", "wmt22"),
    ("wandb.config.width", 64),
    ("hub_size", 64),
    ("model.hub_model_id", "them/base"),
    ("token", 5),
    ("token", "char"),
    ("peft_type", "PREFIX_TUNING"),
    ("log_interval", [0.001, 10]),
    ("model.enable_checkpointing", True),
    ("hydra.heads", 4),
    ("defaults", 3),
    ("model.local_rank", 4),
]


def recorded_pairing(name, value):
    return SettingRequest(name, value, Source("config.yaml"), setting_of(name)).field().pairing


@pytest.mark.parametrize(("name", "value"), HEALTHY)
def test_a_value_that_bears_the_name_out_is_waived(name, value):
    assert isinstance(recorded_pairing(name, value), Waived)


@pytest.mark.parametrize(("name", "value"), MEANS_SOMETHING_ELSE)
def test_a_name_alone_waives_nothing(name, value):
    assert not isinstance(recorded_pairing(name, value), Waived)


def test_an_output_that_may_be_a_folder_must_be_seen_written():
    pairing = recorded_pairing("output", "first")
    assert isinstance(pairing, Paired)
    assert [ref.id for ref in pairing.checks] == ["file_read"]


def test_a_library_vouches_only_for_the_names_that_it_defines():
    assert isinstance(request("adapter.peft_type", "IA3", "IA3Config").field().pairing, Waived)
    assert isinstance(request("output", 10, "MyTrainingArguments").field().pairing, Unpaired)


def test_the_config_of_a_finished_directory(tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text("output_dir: out\nrun_name: x\ndebug: true\nmodel:\n  output: 10\n")
    found = verdicts(audit(copy("lora", tmp_path), config=config))
    assert [found[name] for name in ("output_dir", "run_name")] == ["waived", "waived"]
    assert [found[name] for name in ("debug", "model.output")] == ["unpaired", "unpaired"]


def test_the_config_that_is_saved_with_a_run(run):
    found = verdicts(asrun.save("out", config={"output_dir": "out", "model": {"output": 10}}))
    assert (found["output_dir"], found["model.output"]) == ("waived", "unpaired")
