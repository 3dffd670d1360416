import hashlib
import random
import string
import sys
from pathlib import Path

import pytest

import asrun
from asrun import checks
from asrun_verify.values.plain_data import plain_data
from runs import MANIFEST, call, manifest, verdicts

HIDDEN = "Zq9-HIDDEN-7"
NAMES = """
    wandb.key clientSecret mlflow_token anthropic_key acme_key acmeToken secrets.hf db.pass APIKEY hftoken
    aws_secret_access_key aws_access_key_id headers.X-Api-Key auth.user sentry_dsn slack_webhook_url api_keys
    api_key_prod OPENAI_API_KEY_BACKUP token_hf smtp_pass redis_pw pass password2 secret_prod dbpassword_old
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
    "bob:HIDDEN@tcp(db:3306)/runs",
    "jdbc:oracle:thin:scott/HIDDEN@db.invalid:1521:orcl",
    ["HIDDEN order", "stop subscription", "talk to"],
    "wandb login HIDDEN",
    "curl -u bob:HIDDEN https://example.invalid/rows.tar",
    "curl --user bob:HIDDEN https://example.invalid/rows.tar",
    "mysql -pHIDDEN runs",
    "echo HIDDEN | docker login --password-stdin",
    "redis-cli -a HIDDEN ping",
    ["SOLVER.STEPS", "10", "WANDB.KEY", "HIDDEN"],
    "HIDDEN2024!",
    "x7Kq2HIDDENp9Zr4Vt8Lm3Wn",
    "https://example.invalid/ping/x7Kq2HIDDENp9Zr4Vt8Lm3Wn",
    [{"text": "HIDDEN asks about her result", "label": 1}],
    [{"patient": "HIDDEN Roe"}],
    ["HIDDEN asks about\nher result"],
    {"what is the number of HIDDEN": 4821},
    {"canaries": {"case_0": "HIDDEN reports chest pain", "case_1": "none"}},
    {"examples": [{"word": "HIDDEN"}]},
    {"examples": {"first": "HIDDEN asks about her result"}},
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
    "revision": "0123456789abcdef0123456789abcdef01234567",
    "run_name": "lr1e4bs32wd01-3f9a8c2d",
    "optimizer": "torch.optim.AdamW",
    "attention": "xformers",
    "backbone": "resnext101_32x8d",
    "wrap": "Qwen2ForCausalLM",
    "precision": "float8_e4m3fn",
    "init_from": "/scratch/tmpx8a3kd2q/snapshots/0123456789abcdef0123456789abcdef01234567",
    "source": "chats.jsonl#500",
    "split": "train[:10%]",
    "target_modules": r".*layers\.[0-9]+\.(q_proj|v_proj)$",
    "fsdp": "full_shard auto_wrap",
    "response_template": "### Answer:",
    "system_prompt": "You are a helpful assistant.",
    "stop": ["\t", "</s>", "User:"],
    "datasets": [{"path": "org/chats", "type": "chat_template", "format": "[INST] {question} [/INST]"}],
    "pass_at_k": 10,
    "api_key_env": "OPENAI_API_KEY",
    "device": "cuda:0",
    "teacher": "org/model@v1.5",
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
    shown = repr(plain_data(value, "extra"))
    assert "HIDDEN" not in shown
    assert "sha256" not in shown, "a digest would let anyone try out guesses"


@pytest.mark.parametrize("alphabet", ["0123456789abcdef", string.ascii_letters + string.digits + "-_"])
def test_a_generated_key_is_hidden_under_any_name(alphabet):
    choose = random.Random(0)
    keys = ["".join(choose.choices(alphabet, k=40)) for _ in range(100)]
    assert [key for key in keys if plain_data(key, "extra") == key] == []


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
    asrun.observe("source", "https://example.invalid/x7Kq2HIDDENp9Zr4Vt8Lm3Wn/rows.json")
    asrun.observe("other", Path("/home/HIDDEN/absent"))
    assert "manifest-altered" not in [finding.code for finding in run.save().findings]
    assert "HIDDEN" not in published()


def test_a_hidden_value_contradicts_nothing(run):
    Path("out/report.json").write_text('{"used": "abc"}')
    run.configure("password", "abc", checks.json_value("report.json", "/used"))
    assert {field.name: field.verdict for field in run.save().fields}["password"] == "unobserved"


def test_a_doubtful_value_that_is_handed_to_a_check_is_still_compared(run):
    for name, seen in (("same", "x7Kq2HIDDENp9Zr4Vt8Lm3Wn"), ("other", "x7Kq2HIDDENp9Zr4Vt8Lm3Wo")):
        run.configure(name, "x7Kq2HIDDENp9Zr4Vt8Lm3Wn", checks.equal(where="step"))
        with run.step():
            asrun.observe(name, seen)
    found = verdicts(run.save())
    assert (found["same"], found["other"]) == ("confirmed", "contradicted")
    assert "HIDDEN" not in published()


def prepare(*words):
    Path("prepare.py").write_text("import os\nos.mkdir('out')\nopen('out/rows.txt', 'w').write('1')")
    call(Path.cwd(), *MANIFEST, "run", "--dir=out", sys.executable, "prepare.py", *words)
    reports = (
        manifest("verify", "out", "--all", "--format", style).output for style in ("text", "json", "html")
    )
    return published() + "".join(reports)


def test_no_digest_lets_a_password_be_guessed(here):
    files = {"job.yaml": "rows: 3\nsmtp_pass: swordfish\n", "word.txt": "swordfish"}
    for name, text in files.items():
        Path(name).write_text(text)
    record = prepare("--config", "job.yaml", "--password_file", "word.txt", "-p", "swordfish")

    assert '"rows"' in record
    assert "swordfish" not in record
    assert [name for name, text in files.items() if hashlib.sha256(text.encode()).hexdigest() in record] == []


@pytest.mark.parametrize(
    "text",
    [
        "rows:\n- {text: HIDDEN, label: 1}\n- {text: HIDDEN, label: 0}",
        "version: 3\nnlu:\n- intent: greet\n  examples: |\n    - hello HIDDEN there\n    - hi",
        "q1: HIDDEN asks about her result\nq2: HIDDEN wants a refill",
        "".join(f"HIDDEN{row}: {{age: 4{row}, ward: east}}\n" for row in range(3)),
        "HIDDEN asks about her result: 1",
        "positive: [HIDDEN Okafor, Ada Price]\nnegative: [HIDDEN, Wendell, Imani]",
        "HIDDEN Okafor: 1\nAda Price: 0",
        "HIDDEN: person\nparis: place\nada: person\nlyon: place\nrome: place",
    ],
)
def test_a_yaml_file_of_examples_is_an_input_and_no_config(here, text):
    Path("intents.yml").write_text(text)
    assert "HIDDEN" not in prepare("--intents", "intents.yml")
    assert list(verdicts(asrun.verify("out"))) == ["intents"]


def test_a_yaml_file_of_unknown_keys_is_still_a_config(here):
    Path("job.yml").write_text("sources:\n- {path: a}\n- {path: b}\nshards: 4\nlower: true\nlongest: 80")
    prepare("job.yml")
    assert {"sources", "shards", "lower", "longest"} <= set(verdicts(asrun.verify("out")))


def test_a_credential_in_an_override_or_copied_into_another_key(here):
    Path("job.yaml").write_text("api_key: &key swordfish\nclient: ${api_key}\nheaders: [*key]\nmode: careful")
    record = prepare("--config", "job.yaml", "+smtp={user:gus,password:grapefruit,at:http://mail.invalid}")
    assert [word for word in ("swordfish", "grapefruit", "careful", "gus") if word in record] == [
        "careful",
        "gus",
    ]
