from pathlib import Path

import pytest

import asrun
from asrun import checks
from asrun_verify.values.plain_data import plain_data

HIDDEN = "Zq9-HIDDEN-7"
NAMES = """
    wandb.key clientSecret mlflow_token anthropic_key acme_key acmeToken secrets.hf db.pass APIKEY hftoken
    aws_secret_access_key aws_access_key_id headers.X-Api-Key auth.user sentry_dsn slack_webhook_url api_keys
"""
VALUES = [
    [f"WANDB_API_KEY={HIDDEN}"],
    ["--hub_token", HIDDEN],
    [["Authorization", f"Basic {HIDDEN}"]],
    [{"name": "HF_TOKEN", "value": HIDDEN}],
    [{"wandb": {"key": HIDDEN}}],
    f"--lr 1 --hub_token {HIDDEN} --seed 2",
    f"--wandb.key='{HIDDEN} too'",
    f'{{"clientSecret": "{HIDDEN}"}}',
    f"Authorization: Basic {HIDDEN}",
    f"Server=db;Password={HIDDEN};Port=1",
    f"--extra=api_key={HIDDEN}",
    f"postgres://me:a/b@{HIDDEN}@db.invalid/runs",
    f"https://{HIDDEN}@example.invalid/a.git",
    f"https://example.invalid/rows?split=a&access_token={HIDDEN}",
    f"https://hooks.slack.com/services/{HIDDEN}",
    "file:///home/HIDDEN/mlruns",
    "sqlite:////Users/HIDDEN/runs.db",
    "ssh://node/home/HIDDEN/runs",
    "file:///C:/Users/HIDDEN/runs",
    "https://example.invalid/?dir=%2Fhome%2FHIDDEN%2Fruns",
]
READABLE = {
    "max_new_tokens": 64,
    "eos_token": "<|im_end|>",
    "pad_token": "endoftext0123",
    "think_token": "<think>",
    "eos_token_id": 2,
    "tokenizer": "org/model-7b",
    "token_budget": 512,
    "additional_special_tokens": ["<a>", "<b>"],
    "text_key": "body_v2_2024",
    "judge_key": "final_answer",
    "metric": {"key": "eval/loss"},
    "use_auth_token": True,
    "secret_bits": 48,
    "author": "someone",
    "targets": ["key", "value"],
    "first_pass": "greedy",
    "flags": "--max_new_tokens 64 --eos_token </s> pad_token=[PAD]",
    "data": "data/home/train",
    "url": "https://example.invalid:8080/home/page@main",
    "note": "there is no token: it was left out",
}


def published():
    return "".join(path.read_text() for path in Path("out/provenance").rglob("*.json*"))


@pytest.mark.parametrize("name", NAMES.split())
def test_a_credential_is_known_by_its_name(name):
    nested = HIDDEN
    for key in reversed(name.split(".")):
        nested = {key: nested}
    assert "HIDDEN" not in repr(
        [plain_data(HIDDEN, name), plain_data(nested), plain_data(f"--{name} {HIDDEN}")]
    )


@pytest.mark.parametrize("value", VALUES)
def test_a_credential_or_a_home_inside_a_value(value):
    assert "HIDDEN" not in repr(plain_data(value, "extra"))


@pytest.mark.parametrize(("name", "value"), READABLE.items())
def test_the_words_of_training_stay_readable(name, value):
    assert plain_data(value, name) == value


def test_no_route_into_the_record_carries_one(run, monkeypatch):
    monkeypatch.setenv("ACME_API_KEY", HIDDEN)
    config = {"copied": HIDDEN, "weights": {"/home/HIDDEN/rows": 1}, "secrets": {"hf": "HIDDEN"}}
    run.configure_all(config)
    run.configure("tracker", 1, asrun.waive("see https://me:HIDDEN@example.invalid and /home/HIDDEN/notes"))
    run.configure("rows", 2, checks.count())
    run.resolved("tracker", {"wandb": {"key": "HIDDEN"}})
    asrun.observe("rows", 2)
    asrun.observe("other", Path("/home/HIDDEN/absent"))
    assert "manifest-altered" not in [finding.code for finding in run.save().findings]
    assert "HIDDEN" not in published()


def test_a_hidden_value_contradicts_nothing(run):
    Path("out/report.json").write_text('{"used": "abc"}')
    run.configure("password", "abc", checks.json_value("report.json", "/used"))
    assert {field.name: field.verdict for field in run.save().fields}["password"] == "unobserved"
