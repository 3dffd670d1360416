from pathlib import Path

from runs import errors, unconfirmed

ENVIRONMENT = "axolotl"
TRAIN = "axolotl train"
CHATS = {"path": "data/chats.jsonl", "type": "chat_template", "roles_to_train": ["assistant"]}
JOB = {
    "base_model": "base",
    "chat_template": "chatml",
    "datasets": [CHATS],
    "train_on_inputs": False,
    "dataset_prepared_path": "cache/prepared",
    "val_set_size": 0.2,
    "sequence_len": 128,
    "sample_packing": True,
    "eval_sample_packing": False,
    "adapter": "lora",
    "lora_r": 4,
    "lora_alpha": 8,
    "lora_target_linear": True,
    "attn_implementation": "sdpa",
    "micro_batch_size": 1,
    "gradient_accumulation_steps": 1,
    "max_steps": 4,
    "learning_rate": 0.001,
    "warmup_steps": 0,
    "dataset_num_proc": 1,
    "bf16": False,
    "output_dir": "out",
} | {f"lora_{part}_kernel": False for part in ("mlp", "qkv", "o", "embedding")}
KEYS = "chat_template datasets datasets.roles_to_train train_on_inputs dataset_prepared_path val_set_size"


def test_a_healthy_job_with_and_without_its_record(project):
    report = project.run(TRAIN, JOB)
    keys = [*KEYS.split(), "sample_packing", "adapter", "attn_implementation", "weights"]
    assert (report.status, unconfirmed(report, keys)) == ("pass", {})
    assert project.finished().status == project.finished(config="job.yaml").status == "pass"


def test_data_that_was_edited_after_it_was_prepared_and_a_misspelt_key(project):
    project.run("axolotl preprocess", JOB, recorded=False)
    data = Path("data/chats.jsonl")
    data.write_text(data.read_text().replace("lives there", "has moved in"))

    blamed = {name for _, name in errors(project.run(TRAIN, JOB | {"lora_droput": 0.1}))}
    assert blamed == {"dataset_prepared_path", "lora_droput"}


def test_each_save_finds_the_same_names_as_without_asrun(project):
    unrecorded = project.names_at_each_save(TRAIN, JOB, recorded=False)
    assert len(unrecorded) >= 4
    assert project.names_at_each_save(TRAIN, JOB, recorded=True) == unrecorded


def test_template_mask_and_attention_can_each_fail(project):
    assert project.blamed_for_faults(TRAIN, JOB | {"sample_packing": False}) >= {
        "chat_template",
        "train_on_inputs",
        "attn_implementation",
    }
