"""Where requests come from: the user's config, the model card, Lightning's files."""

import json

import pytest
from msgspec.json import encode

import asrun
from asrun_verify.settings.naming.aliases import settings_of
from asrun_verify.settings.rewrites import is_rewrite
from offline.finished import ask, audit, blamed, copy, errors, messages, verdicts, without_checkpoints

AXOLOTL = """
learning_rate: 1e-3
lr_scheduler: cosine
warmup_ratio: 0.16
micro_batch_size: 4
batch_size: 8
num_epochs: 2
optimizer: adamw_torch_fused
bf16: auto
max_steps:
save_steps: 500
"""
CARD = """
The following hyperparameters were used during training:
- learning_rate: 0.001
- train_batch_size: 4
- gradient_accumulation_steps: 2
- total_train_batch_size: 8
- optimizer: Use OptimizerNames.ADAMW_TORCH_FUSED with betas=(0.9,0.95) and epsilon=1e-08
- lr_scheduler_type: cosine
- lr_scheduler_warmup_steps: 4
- num_epochs: 2

### Training results

| Training Loss | Epoch | Step | Validation Loss |
|:-------------:|:-----:|:----:|:---------------:|
| No log        | 1.0   | 12   | 3.4             |
| 3.3           | 2.0   | 24   | 3.2             |
"""
TOKEN = "hf_" + "aB3dE5gH7j" * 3


@pytest.fixture
def full(tmp_path):
    return copy("full", tmp_path)


def confirmed(report):
    return {name for name, verdict in verdicts(report).items() if verdict == "confirmed"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_fields_have_the_names_that_the_user_typed(full, encoding):
    (full / "run.yml").write_text(AXOLOTL, encoding, newline="\r\n")
    report = audit(full)
    assert report.ok
    assert {"lr_scheduler", "warmup_ratio", "micro_batch_size", "num_epochs", "optimizer"} <= confirmed(
        report
    )
    assert "lr_scheduler_type" not in verdicts(report)


@pytest.mark.parametrize(
    ("old", "new"), [("1e-3", "2e-5"), ("save_steps: 500", "save_steps: 5"), ("torch_fused", "torch")]
)
def test_a_key_that_never_reached_the_trainer(full, old, new):
    (full / "run.yml").write_text(AXOLOTL.replace(old, new))
    name = next(line.partition(":")[0] for line in AXOLOTL.split("\n") if old in line)
    report = audit(full)
    assert blamed(report) == {name}
    assert (name, "resolved_value") in errors(report)


def test_the_given_config_outranks_the_directorys_own(full, tmp_path):
    (full / "run.yml").write_text(AXOLOTL.replace("1e-3", "2e-5"))
    (tmp_path / "given.json").write_text(json.dumps({"train": {"lr": "1e-3", "batch_size": 8, "seed": 1}}))
    report = audit(full, config=tmp_path / "given.json")
    assert blamed(report) == {"train.seed"}
    assert {"train.lr", "train.batch_size"} <= confirmed(report)


def test_of_several_configs_the_runs_own_is_found(full):
    (full / "a.yaml").write_text(AXOLOTL.replace("1e-3", "2e-5"))
    (full / "b.yaml").write_text(AXOLOTL)
    report = audit(full)
    assert report.ok
    assert "b.yaml was taken" in messages(report, "several-configs")[0]


def test_hydra_with_interpolations(full):
    (full / ".hydra").mkdir()
    config = "rate: 0.002\noptimizer:\n  lr: ${rate}\n  name: AdamW\n  wd: ${oc.env:WD}\ndata:\n  seed: 1"
    (full / ".hydra/config.yaml").write_text(config)
    report = audit(full)
    assert blamed(report) == {"optimizer.lr"}
    assert {"optimizer.name", "weight_decay"} <= confirmed(report)


def test_the_card_stands_in_for_the_arguments(full):
    for path in full.rglob("training_args.bin"):
        path.unlink()
    (full / "README.md").write_text(CARD)
    assert {"learning_rate", "lr_scheduler_warmup_steps", "adam_beta2", "optimizer"} <= confirmed(audit(full))
    (full / "README.md").write_text(CARD.replace("0.001", "0.002"))
    assert blamed(audit(full)) == {"learning_rate"}


def test_a_card_alone(tmp_path):
    (tmp_path / "README.md").write_text(CARD)
    assert confirmed(audit(tmp_path)) == {"loss", "num_epochs"}
    (tmp_path / "README.md").write_text(CARD.replace("3.3", "0.0").replace("3.2", "nan"))
    assert blamed(audit(tmp_path)) == {"loss"}


@pytest.mark.parametrize(
    ("old", "new", "name", "verdict"),
    [
        ("", "", "num_epochs", "confirmed"),
        ("num_epochs: 2", "num_epochs: 5", "num_epochs", "unobserved"),
        ("num_epochs: 2", "num_epochs: 1", "num_epochs", "unobserved"),
        ("num_epochs: 2", "training_steps: 24", "training_steps", "confirmed"),
        ("num_epochs: 2", "training_steps: 30", "training_steps", "unobserved"),
        (
            "steps: 4\n- num_epochs: 2",
            "steps: 50\n- num_epochs: 4",
            "lr_scheduler_warmup_steps",
            "contradicted",
        ),
        (
            "steps: 4\n- num_epochs: 2",
            "steps: 48\n- num_epochs: 4",
            "lr_scheduler_warmup_steps",
            "unobserved",
        ),
    ],
)
def test_a_cards_table_gives_the_runs_length(tmp_path, old, new, name, verdict):
    (tmp_path / "README.md").write_text(CARD.replace(old, new))
    assert verdicts(audit(tmp_path))[name] == verdict


@pytest.mark.parametrize(("loss", "warned"), [("nan", 1), ("0.3", 0)])
def test_a_card_whose_only_figure_is_its_final_loss(tmp_path, loss, warned):
    listed = CARD.partition("###")[0].replace("num_epochs: 2", "training_steps: 1")
    results = f"It achieves the following results on the evaluation set:\n- Loss: {loss}\n"
    (tmp_path / "README.md").write_text(results + listed.replace("warmup_steps: 4", "warmup_steps: 0"))
    report = audit(tmp_path)
    assert (report.status, verdicts(report)["loss"]) == ("error", "unobserved")
    assert len(messages(report, "loss_signal")) == warned


@pytest.mark.parametrize(
    ("line", "wrong"), [("- lr_scheduler_warmup_steps: 4\n", set()), ("", {"warmup_ratio"})]
)
def test_a_card_that_lists_no_warmup_had_none(tmp_path, line, wrong):
    (tmp_path / "run.yml").write_text("learning_rate: 1e-3\nwarmup_ratio: 0.15")
    (tmp_path / "README.md").write_text(CARD.replace("- lr_scheduler_warmup_steps: 4\n", line))
    assert blamed(audit(tmp_path)) == wrong


@pytest.mark.parametrize(("last", "status"), [("**0.2**", "pass"), ("nan", "fail")])
def test_a_card_of_sentence_transformers(tmp_path, last, status):
    card = f"""#### Non-Default Hyperparameters

- `num_train_epochs`: 2
- `fp16`: True

### Training Logs
| Epoch | Step | Training Loss | cosine_accuracy |
|:-:|:-:|:-:|:-:|
| -1 | -1 | - | 0.5 |
| 1.0 | 10 | 0.9 | - |
| **2.0** | **20** | {last} | **0.9** |
"""
    (tmp_path / "README.md").write_text(card)
    report = audit(tmp_path)
    assert (report.status, verdicts(report)["num_train_epochs"]) == (status, "confirmed")


@pytest.mark.parametrize(
    ("config", "verdict"),
    [
        ("per_device_train_batch_size: 4", "confirmed"),
        ("per_device_train_batch_size: 2", "confirmed"),
        ("per_device_train_batch_size: 8", "contradicted"),
        ("per_device_train_batch_size: 8\nauto_find_batch_size: true", None),
        ("batch_size: 8", None),
    ],
)
def test_the_batch_size_in_the_state_stands_in_for_the_arguments(full, config, verdict):
    for path in full.rglob("training_args.bin"):
        path.unlink()
    (full / "run.yml").write_text(f"learning_rate: 1e-3\n{config}")
    asked = next(one for one in audit(full).fields if one.name == config.partition(":")[0])
    assert {one.check: one.verdict for one in asked.pairs}.get("trainers_batch") == verdict
    assert asked.verdict == ("contradicted" if verdict == "contradicted" else "unobserved")


def test_axolotls_config_in_the_card(full):
    config = AXOLOTL.replace("num_epochs: 2", "seed: 7")
    (full / "README.md").write_text(f"<summary>See axolotl config</summary>\n\n```yaml\n{config}\n```\n")
    assert blamed(audit(full)) == {"seed"}


def test_llama_factorys_log_stands_in_for_the_state(full):
    state = json.loads((without_checkpoints(full) / "trainer_state.json").read_text())
    (full / "trainer_state.json").unlink()
    rows = [
        {"current_steps": row["step"], "total_steps": 24, "lr": row["learning_rate"], "loss": row["loss"]}
        for row in state["log_history"][:-1]
    ]
    (full / "trainer_log.jsonl").write_text("\n".join(map(json.dumps, rows[:7] + rows)))
    assert {"learning_rate", "lr_scheduler_type", "warmup_steps"} <= confirmed(audit(full))


def test_lightning(tmp_path):
    run = copy("lightning", tmp_path)
    assert confirmed(audit(run)) == {"lr", "weight_decay", "momentum", "max_epochs", "loss"}
    hparams = run / "lightning_logs/version_0/hparams.yaml"
    hparams.write_text("lr: 0.1\nmomentum: 0.9\nmax_epochs: 2\nhook: !!python/name:os.system ''")
    assert errors(audit(run)) == {
        ("lr", "rate_curve"),
        ("lr", "optimizer_rate"),
        ("max_epochs", "epochs_done"),
    }
    hparams.unlink()
    assert "lr" in confirmed(audit(run))


def test_a_table_as_a_spreadsheet_saves_it(tmp_path):
    run = copy("lightning", tmp_path)
    (run / "last.ckpt").unlink()
    expected, table = verdicts(audit(run)), run / "lightning_logs/version_0/metrics.csv"
    table.write_text("My run\n\n" + table.read_text().upper().replace(",", ";").replace(".", ","), "utf-16")
    assert verdicts(audit(run)) == expected
    assert expected["lr"] == "confirmed"


@pytest.mark.parametrize("place", ["training_args.bin", "run.yaml", "README.md"])
def test_a_credential_is_reported_and_never_printed(full, place):
    if place.endswith(".bin"):
        ask(without_checkpoints(full), hub_token=TOKEN, model_init_kwargs={"token": TOKEN})
    else:
        (full / place).write_text(f"{AXOLOTL}\nsome_key: {TOKEN}")
    report = audit(full)
    assert [(f.code, f.path) for f in report.findings if f.severity == "error"] == [("credential", place)]
    assert TOKEN[3:] not in str(report) + encode(report).decode()


@pytest.mark.parametrize("value", ["<HUB_TOKEN>", "hf_" + "x" * 34, "${HF_TOKEN}"])
def test_a_placeholder_is_no_credential(full, value):
    ask(full, hub_token=value)
    assert not messages(audit(full), "credential")


@pytest.mark.parametrize(
    ("setting", "asked", "resolved", "expected"),
    [
        ("learning_rate", "5e-5", 5e-5, True),
        ("learning_rate", 5e-5, 5e-4, False),
        ("save_strategy", False, "no", True),
        ("save_strategy", "epoch", "steps", False),
        ("max_steps", -1, 100, True),
        ("max_steps", 50, -1, False),
        ("dtype", "bf16", "torch.bfloat16", True),
        ("dtype", "bfloat16", "float16", False),
        ("bf16", True, False, False),
        ("loss_type", "sigmoid", ["sigmoid"], True),
        ("optim", "adamw_8bit", "adamw_bnb_8bit", True),
        ("optim", "adamw_8bit", "adamw_torch", False),
        ("gradient_checkpointing", "unsloth", True, True),
        ("gradient_checkpointing", True, False, False),
        ("gradient_checkpointing_kwargs", {"a": 1}, {"a": 1, "use_reentrant": False}, True),
        ("lr_scheduler_kwargs", {"min_lr": 1e-6}, {}, False),
        ("lora.target_modules", "all-linear", ["q_proj"], True),
        ("lora.target_modules", "v_proj,q_proj", ["q_proj", "v_proj"], True),
        ("lora.target_modules", ["q_proj", "k_proj"], ["q_proj"], False),
        ("lora.modules_to_save", ["pooler"], ["pooler", "classifier", "score"], True),
        ("lora.modules_to_save", ["pooler"], None, False),
    ],
)
def test_rewritings(setting, asked, resolved, expected):
    assert is_rewrite(setting, asked, resolved) is expected


def test_an_exact_name_outranks_a_loose_or_empty_one():
    values = {"batch_size": 64, "micro_batch_size": 4, "lr": None, "learning_rate": 1e-4, "eval.seed": 1}
    assert [name for name, setting in settings_of(values).items() if setting] == [
        "micro_batch_size",
        "learning_rate",
    ]


@pytest.mark.parametrize(("decay", "expected"), [(0.1, set()), (0.2, {"optim.weight_decay"})])
def test_the_same_checks_stand_behind_save(here, full, decay, expected):
    report = asrun.save(full, config={"optim": {"lr": "1e-3", "weight_decay": decay}, "warmup_ratio": 0.16})
    assert (report.mode, blamed(report)) == ("recorded", expected)
    assert {"optim.lr", "warmup_ratio", "lr_scheduler_type"} <= confirmed(report)
