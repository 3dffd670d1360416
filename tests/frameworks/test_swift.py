from pathlib import Path

import yaml

from runs import errors, unconfirmed

ENVIRONMENT = "swift"
JOB = {
    "model": "base",
    "model_type": "llama",
    "template": "chatml",
    "loss_scale": "last_round",
    "tuner_type": "lora",
    "dataset": "data/chats.jsonl",
    "split_dataset_ratio": 0.2,
    "attn_impl": "sdpa",
    "torch_dtype": "float32",
    "lora_rank": 4,
    "learning_rate": 0.001,
    "max_steps": 4,
    "per_device_train_batch_size": 4,
    "logging_steps": 1,
    "dataloader_num_workers": 0,
    "use_hf": True,
    "check_model": False,
    "report_to": "none",
    "add_version": False,
    "output_dir": "out",
}
KEYS = "model template loss_scale tuner_type dataset split_dataset_ratio attn_impl lora_rank weights"


def test_a_healthy_job_with_and_without_its_record(project):
    report = project.run("swift sft", JOB)
    assert (report.status, unconfirmed(report, KEYS.split())) == ("pass", {})
    assert report.other_folders == []
    assert project.finished().status == project.finished(config="job.yaml").status == "pass"

    Path("other.yaml").write_text(yaml.safe_dump(JOB | {"lora_rank": 16}))
    assert {name for _, name in errors(project.finished(config="other.yaml"))} == {"lora_rank"}


def test_each_save_finds_the_same_names_as_without_asrun(project):
    unrecorded = project.names_at_each_save("swift sft", JOB, recorded=False)
    assert len(unrecorded) >= 4
    assert project.names_at_each_save("swift sft", JOB, recorded=True) == unrecorded


def test_template_mask_and_attention_can_each_fail(project):
    assert project.blamed_for_faults("swift sft", JOB) >= {"loss_scale", "attn_impl"}
    assert "template" in project.blamed_for_faults("swift sft", JOB, "format")  # It saves no tokenizer.
