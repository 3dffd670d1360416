"""LoRA's settings against an adapter's tensors."""

import numpy as np
import pytest

from asrun_verify.artifacts import lora
from asrun_verify.errors import Unobserved
from offline.finished import (
    RUNS,
    audit,
    copy,
    edit_json,
    edit_tensors,
    errors,
    verdicts,
    without_checkpoints,
)


@pytest.fixture
def run(tmp_path):
    return without_checkpoints(copy("lora", tmp_path))


def test_a_healthy_adapter():
    for report in (audit(RUNS / "lora"), audit(RUNS / "lora", base=RUNS / "base")):
        names = ("weights", "lora.r", "lora.rank_pattern", "lora.target_modules", "lora.modules_to_save")
        assert report.ok
        assert {verdicts(report)[name] for name in names} == {"confirmed"}


@pytest.mark.parametrize(
    ("key", "value", "check"),
    [
        ("target_modules", ["q_proj", "v_proj", "fc1"], "lora_targets"),
        ("r", 4, "lora_rank"),
        ("rank_pattern", {"v_proj": 16}, "lora_rank"),
        ("layers_to_transform", [0], "lora_layers"),
        ("layers_to_transform", [0, 1, 2], "lora_layers"),
        ("modules_to_save", ["lm_head", "embed_tokens"], "lora_saved_modules"),
        ("use_dora", True, "lora_magnitudes"),
    ],
)
def test_a_setting_that_the_tensors_do_not_bear_out(run, key, value, check):
    edit_json(run / "adapter_config.json", **{key: value})
    assert errors(audit(run)) == {(f"lora.{key}", check)}


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("target_modules", r".*\.(q|v)_proj"),
        ("target_modules", "all-linear"),
        ("layers_to_transform", [1, 0]),
    ],
)
def test_other_spellings_of_the_same_adapter(run, key, value):
    edit_json(run / "adapter_config.json", **{key: value})
    assert verdicts(audit(run))[f"lora.{key}"] == "confirmed"


def test_dora_has_magnitudes(run):
    name = "base_model.model.model.layers.0.self_attn.q_proj.lora_magnitude_vector"
    edit_tensors(run / "adapter_model.safetensors", lambda ts: ts | {name: np.ones(16, "f4")})
    edit_json(run / "adapter_config.json", use_dora=True)
    assert verdicts(audit(run))["lora.use_dora"] == "confirmed"


def test_the_heads_that_peft_guesses_at_are_no_request(run):
    edit_json(run / "adapter_config.json", modules_to_save=["classifier", "score"])
    report = audit(run)
    assert report.ok
    assert verdicts(report)["lora.modules_to_save"] == "unobserved"


def zeroed(word):
    return lambda ts: {name: t * 0 if word in name and "lora_B" in name else t for name, t in ts.items()}


def renamed(old, new):
    return lambda ts: {name.replace(old, new): t for name, t in ts.items()}


def dropped(word):
    return lambda ts: {name: t for name, t in ts.items() if word not in name}


LOADABLE, TARGETS = ("weights", "adapter_loadable"), ("lora.target_modules", "lora_targets")


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (zeroed(""), {("weights", "adapter_trained")}),
        (zeroed("layers.1."), {("weights", "adapter_trained")}),
        (zeroed("q_proj"), set()),
        (dropped("lora_"), {LOADABLE, TARGETS}),
        (dropped("1.self_attn.v_proj"), {TARGETS}),
        (dropped("1.self_attn.v_proj.lora_B"), {LOADABLE}),
        (renamed("base_model.model.model", "base_model.model._orig_mod.model"), {LOADABLE}),
        (renamed("base_model.model.model", "base_model.model.base_model.model.model"), {LOADABLE}),
        (renamed("lora_A.", "lora_A.default."), {LOADABLE}),
    ],
)
def test_an_adapter_that_would_not_do_its_work(run, change, expected):
    edit_tensors(run / "adapter_model.safetensors", change)
    assert errors(audit(run)) == expected


def test_a_whole_missing_layer_shows_against_the_base_or_the_checkpoint(tmp_path):
    run = copy("lora", tmp_path)
    edit_tensors(run / "adapter_model.safetensors", dropped("layers.1."))
    assert errors(audit(run)) == {("weights", "last_checkpoint")}
    assert errors(audit(without_checkpoints(run))) == set()
    assert errors(audit(run, base=RUNS / "base")) == {TARGETS}


def test_an_adapter_for_another_architecture(run):
    edit_tensors(run / "adapter_model.safetensors", renamed("self_attn", "attention"))
    assert errors(audit(run, base=RUNS / "base")) == {LOADABLE}


def test_an_initialisation_away_from_zero_confirms_nothing(run):
    edit_json(run / "adapter_config.json", init_lora_weights="pissa")
    assert verdicts(audit(run))["weights"] == "unobserved"


def test_a_pattern_that_could_take_for_ever_is_refused():
    with pytest.raises(Unobserved, match="bounded time"):
        lora.matches("(a|aa)+[bc]", "a" * 60)
    with pytest.raises(Unobserved, match="bounded time"):
        lora.matches("((a{999}){999}){999}", "a")
    assert lora.matches(
        r".*?(?:text|model).*?\.\d{1,}\..*?(?:attn|mlp).*?\..*?.*?(?:q|v)_proj", "model.3.attn.q_proj"
    )


def test_an_adapter_without_its_config(run):
    (run / "adapter_config.json").unlink()
    assert errors(audit(run)) == {LOADABLE}
