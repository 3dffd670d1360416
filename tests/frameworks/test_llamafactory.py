import json
from pathlib import Path

import pytest

from runs import errors, unconfirmed, verdicts, warnings

ENVIRONMENT = "llamafactory"
TRAIN = "llamafactory-cli train"
JOB = {
    "model_name_or_path": "base",
    "stage": "sft",
    "do_train": True,
    "finetuning_type": "lora",
    "lora_target": "all",
    "dataset": "chats",
    "dataset_dir": "data",
    "template": "chatml",
    "mask_history": True,
    "max_samples": 32,
    "val_size": 0.25,
    "tokenized_path": "cache/tokens",
    "flash_attn": "sdpa",
    "output_dir": "out",
    "max_steps": 4,
    "per_device_train_batch_size": 4,
    "learning_rate": 0.001,
    "logging_steps": 1,
    "report_to": "none",
}
FREEZE = JOB | {
    "finetuning_type": "freeze",
    "freeze_trainable_layers": 1,
    "freeze_trainable_modules": "mlp",
    "overwrite_cache": True,
}
del FREEZE["lora_target"], FREEZE["tokenized_path"]
OVERRIDES = """
import sys, yaml
from llamafactory.train.tuner import run_exp
own = {"freeze_trainable_layers": 2, "freeze_trainable_modules": "all", "max_samples": 36, "stage": "sft"}
run_exp(yaml.safe_load(open(sys.argv[1])) | own)
"""


@pytest.fixture(autouse=True)
def dataset(project):
    tags = {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"}
    entry = {"file_name": "chats.jsonl", "formatting": "sharegpt", "columns": {"messages": "messages"}}
    Path("data/dataset_info.json").write_text(json.dumps({"chats": entry | {"tags": tags}}))


def test_a_healthy_job_cold_and_warm_and_with_no_record(project):
    cold = project.run(TRAIN, JOB)
    assert (cold.status, unconfirmed(cold, JOB.keys() - {"report_to", "output_dir"})) == ("pass", {})

    warm = project.run(TRAIN, JOB)
    assert "template_ships" not in {each.code for each in warnings(warm)}
    keys = ["template", "mask_history", "tokenized_path", "dataset", "weights"]
    assert (warm.status, unconfirmed(warm, keys)) == ("pass", {})

    assert project.finished().status == project.finished(config="job.yaml").status == "pass"


def test_prepared_data_hides_the_keys_that_changed(project):
    project.run(TRAIN, JOB | {"max_steps": 1}, recorded=False)

    found = errors(project.run(TRAIN, JOB | {"template": "alpaca"}))
    assert {("template_fed", "template"), ("prepared_fresh", "tokenized_path")} <= set(found)

    changed = {"mask_history": False, "val_size": 0.5, "flash_attn": "fa2"}
    assert {name for _, name in errors(project.run(TRAIN, JOB | changed))} == {*changed, "tokenized_path"}


def test_a_template_that_the_shipped_tokenizer_does_not_render(project):
    report = project.run(TRAIN, JOB | {"template": "llama2"})
    assert ("template_ships", "template") in errors(report)


def test_a_template_that_differs_only_in_its_default_system_prompt(project):
    project.run(TRAIN, JOB | {"max_steps": 1}, recorded=False)

    report = project.run(TRAIN, JOB | {"template": "qwen"})
    assert verdicts(report)["template"] == "unobserved"
    assert ("prepared_fresh", "tokenized_path") in errors(report)
    assert "template_ships" in {each.code for each in warnings(report)}


def test_the_layers_and_modules_that_are_tuned(project):
    keys = ["finetuning_type", "freeze_trainable_layers", "freeze_trainable_modules", "max_samples"]
    report = project.run(TRAIN, FREEZE)
    assert (report.status, unconfirmed(report, [*keys, "overwrite_cache"])) == ("pass", {})

    Path("train.py").write_text(OVERRIDES)
    report = project.run("python train.py", FREEZE | {"stage": "dpo"})
    assert ("objective", "stage") in errors(report)
    assert [verdicts(report)[key] for key in keys] == ["confirmed", *["contradicted"] * 3]


def test_each_save_finds_the_same_names_as_without_asrun(project):
    unrecorded = project.names_at_each_save(TRAIN, JOB, recorded=False)
    assert len(unrecorded) >= 4
    assert project.names_at_each_save(TRAIN, JOB, recorded=True) == unrecorded


def test_template_mask_and_attention_can_each_fail(project):
    assert project.blamed_for_faults(TRAIN, JOB | {"train_on_prompt": False, "mask_history": False}) >= {
        "chat_template",
        "train_on_prompt",
        "flash_attn",
    }
