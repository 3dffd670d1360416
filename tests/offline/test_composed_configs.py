"""Configs are read as their programs compose them, and a program's own dump is no config."""

import json

import pytest

from asrun_verify.errors import CannotJudge
from asrun_verify.fields.from_config import load_config, read_config
from asrun_verify.settings.naming.aliases import setting_of, settings_of
from asrun_verify.settings.naming.waivers import waiver_of
from offline.finished import ask, audit, blamed, copy, verdicts


@pytest.fixture
def config(tmp_path):
    def write(name, text):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("a = 5 * 8\nb = a // 2\nb += 1\nc = -1e-3", {"a": 40, "b": 21, "c": -1e-3}),
        (
            "optim = dict(lr=0.1, betas=(0.9, 0.99))\noptim['lr'] = 0.2",
            {"optim.lr": 0.2, "optim.betas": [0.9, 0.99]},
        ),
        ("class Train:\n    lr: float = 0.1\n    a, b = 1, 2", {"Train.lr": 0.1, "Train.a": 1, "Train.b": 2}),
        ("def get_config():\n    c = ConfigDict()\n    c.net.depth = 2**3\n    return c", {"net.depth": 8}),
        ("import time\nname = str(time.time())", {"name": "${str(time.time())}"}),
        ("lr = 0.1\nif big:\n    lr = 0.2", {"lr": "${set again at line 2}"}),
        ("a = 9**9**9\nb = 'x' * 10**10", {"a": "${9 ** 9 ** 9}", "b": "${'x' * 10 ** 10}"}),
    ],
)
def test_a_python_config(config, text, values):
    assert load_config(config("c.py", text))[0] == values


def test_a_python_config_is_never_run(config, tmp_path):
    load_config(config("c.py", f"a = open({str(tmp_path / 'ran')!r}, 'w')"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("text", "cause"),
    [("a = (", "invalid Python at line 1"), ("a = [1]\n" + "a = [a, a]\n" * 60, "it expands")],
)
def test_a_python_config_that_cannot_be_read(config, text, cause):
    with pytest.raises(CannotJudge, match=cause):
        load_config(config("c.py", text))


def test_interpolations(config):
    text = "n: 2\na:\n  b: ${n}\n  c: ${.b}\n  d: run-${..n}\n  e: ${now:%H}\nloop: ${loop}"
    assert load_config(config("c.yaml", text))[0] == {
        "n": 2,
        "a.b": 2,
        "a.c": 2,
        "a.d": "run-2",
        "a.e": "${now:%H}",
        "loop": "${loop}",
    }


@pytest.mark.parametrize(
    ("template", "heir", "kept"),
    [
        ("hparams", "training", "training.lr"),
        ("train", "evaluation", "train.lr"),
        ("common", "critic", "common.lr"),
    ],
)
def test_only_the_training_s_section_replaces_an_anchor_s_key(config, template, heir, kept):
    fields = read_config(config("c.yaml", f"{template}: &t\n  lr: 0.1\n{heir}:\n  <<: *t\n  lr: 0.2"))
    assert [field.name for field in fields if field.setting] == [kept]


def test_of_a_dump_only_what_was_changed_is_typed(config):
    fields = read_config(
        config("c.yaml", "learning_rate: 0.1\nseed: 42\n" + "".join(f"k{i}:\n" for i in range(60)))
    )
    assert [field.name for field in fields if field.origin == "captured"] == ["learning_rate"]


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("optimizer.class_path", "optim"),
        ("optimizer.init_args.eps", "adam_epsilon"),
        ("SOLVER.WEIGHT_DECAY", "weight_decay"),
        ("SOLVER.STEPS", None),
        ("logging.steps", None),
        ("model.momentum", None),
        ("model.init_args.momentum", None),
        ("train_dataloader.drop_last", "dataloader_drop_last"),
        ("train_dataloader.seed", None),
        ("val_dataloader.drop_last", None),
    ],
)
def test_a_key_s_section_decides_its_setting(name, setting):
    assert setting_of(name) == setting


def test_a_json_config_s_comments_are_waived():
    assert [bool(waiver_of(name, "a remark")) for name in ("_comment", "model._notes", "_noise")] == [
        True,
        True,
        False,
    ]


def test_an_encoder_s_momentum_beside_the_optimizer_s():
    settings = settings_of({"momentum": 0.999, "optimizer.momentum": 0.9})
    assert settings == {"momentum": None, "optimizer.momentum": "momentum"}


@pytest.mark.parametrize("unset", [0, 60], ids=["written by hand", "dumped"])
def test_a_dump_in_a_finished_directory_is_no_claim(tmp_path, unset):
    run = copy("full", tmp_path)
    arguments = {"learning_rate": 1e-3, "seed": 7, "own": 1} | {f"k{i}": None for i in range(unset)}
    (run / "args.json").write_text(json.dumps(arguments))
    report = audit(run)
    assert (blamed(report), "own" in verdicts(report)) == ((set(), False) if unset else ({"seed"}, True))


def test_two_files_of_frameworks_that_differ_fail_nothing(tmp_path):
    run = copy("full", tmp_path)
    ask(run, seed=7)
    (run / "hparams.yaml").write_text("seed: 8")
    assert audit(run).ok
