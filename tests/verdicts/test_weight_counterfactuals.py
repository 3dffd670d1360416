"""The counterfactuals of the checks on weights, adapters and exports, on evidence that is made by hand."""

import math
import shutil

import msgspec
import numpy as np
import pytest

from asrun_schema.evidence import Site, Stamp
from asrun_schema.manifest import Field, Source, Waived
from asrun_schema.probe_evidence.adapter import Adapter, FrozenState
from asrun_schema.probe_evidence.chain import Merge
from asrun_schema.probe_evidence.weights import Parameter, Weights
from asrun_verify.context.sources import LaunchContext
from asrun_verify.judging.judge import judge_pair
from asrun_verify.record.evidence import LaunchRecord, Seen
from asrun_verify.topics.exports.gguf_sampled import Sample, SampledGgufTensors, Samples
from asrun_verify.topics.exports.merge import SampledMergeEqual
from asrun_verify.topics.lora.live_layers import AdapterLayers
from asrun_verify.topics.lora.live_targets import AdapterTargets
from asrun_verify.topics.lora.options import LoraRank, Ranks
from asrun_verify.topics.weights.frozen import Frozen
from asrun_verify.topics.weights.frozen_layers import FrozenLayers
from asrun_verify.topics.weights.trainable import TrainableLayers
from offline.finished import RUNS, audit, copy, edit_tensors, pair, without_checkpoints


def judged(check, settings, *evidence):
    """Judge the first of the user-set settings against what the probes are said to have seen."""
    record = LaunchRecord([], world_size=0)  # No process wrote it, and so none is missing.
    for one in evidence:
        site, stamp = Site(0, one.name, "probe", "the model"), Stamp("process", 1, 0.0)
        record.seen[one.name] = [Seen(msgspec.to_builtins(one), site, stamp, None, 1)]
    fields = [
        Field(name, value, "captured", Source("config.yaml"), Waived("judged here"), name)
        for name, value in settings.items()
    ]
    return judge_pair(check, fields[0], LaunchContext(fields, None, record))


def passed_faults(check, request, evidence):
    assert check.judge(request, evidence).agrees
    failures = check.failures(request, evidence)
    return [fault.name for fault in failures if check.judge(fault.request, fault.evidence).agrees]


def parameter(name, role="togn", moved=1.0, shape=(4, 4), dtype="float32"):
    return Parameter(name, list(shape), dtype, role, moved, "before", "after" if moved else "before", True)


def model(*tensors):
    return Weights(5, [*tensors, parameter("head.weight")], "digest"), FrozenState([], [], False)


@pytest.mark.parametrize(
    ("role", "dtype", "verdict"),
    [("", "bfloat16", "confirmed"), ("togn", "float32", "confirmed"), ("togn", "bfloat16", "inert")],
    ids=["frozen", "at a learning rate of 0", "trained, with its updates rounded away"],
)
def test_a_norm_that_stayed(role, dtype, verdict):
    norm = parameter("norm.0.weight", role, 0.0, [4], dtype)
    evidence = model(norm, parameter("norm.1.weight", role, 0.0, [4], dtype))
    assert judged(Frozen("norm"), {"freeze_norm": True}, *evidence).verdict == verdict
    assert judged(FrozenLayers(), {"freeze_layers": 2}, *evidence).verdict == verdict


def test_each_part_in_a_list_must_show_its_freeze():
    evidence = model(
        parameter("stem.weight", "", 0.0), parameter("norm.weight", "togn", 0.0, [4], "bfloat16")
    )
    assert judged(Frozen(""), {"freeze": ["stem"]}, *evidence).verdict == "confirmed"
    assert judged(Frozen(""), {"freeze": ["stem", "norm"]}, *evidence).verdict == "inert"


def test_a_part_that_was_left_to_train():
    evidence = model(parameter("stem.weight"))
    assert judged(Frozen("stem"), {"freeze_stem": False}, *evidence).verdict == "confirmed"
    assert judged(Frozen("tower"), {"freeze_tower": False}, *evidence).observed == "nothing frozen"


@pytest.mark.parametrize(
    ("number", "moved", "verdict"),
    [
        (1, [0, 1], "confirmed"),
        (1, [1, 1], "contradicted"),
        (2, [1, 1], "unobserved"),
        (3, [1, 1], "unobserved"),
    ],
)
def test_a_number_of_layers_to_train(number, moved, verdict):
    layers = [parameter(f"layers.{index}.weight", moved=share) for index, share in enumerate(moved)]
    assert judged(TrainableLayers(), {"layers": number}, *model(*layers)).verdict == verdict


def adapter(unadapted=("layers.0.k_proj",), **facts):
    layer = {"r": 4, "scaling": 2.0, "enabled": True, "dora": False, "transposed": False, "b_zero": True}
    return Adapter({"model.layers.0.q_proj": layer | facts}, [], list(unadapted))


@pytest.mark.parametrize(
    ("settings", "facts", "verdict"),
    [
        ({"lora_alpha": 8}, {}, "confirmed"),
        ({"lora_alpha": 8}, {"scaling": 3.0}, "contradicted"),
        # At rank 4, twice the alpha gives the scaling that rsLoRA would.
        ({"lora_alpha": 8}, {"scaling": 4.0}, "unobserved"),
        ({"lora_alpha": 8, "use_rslora": True}, {"scaling": 4.0}, "confirmed"),
        ({"use_rslora": True, "lora_alpha": 8}, {"scaling": 4.0}, "confirmed"),
        ({"use_rslora": True, "lora_alpha": 8}, {}, "contradicted"),
        ({"use_rslora": True, "lora_alpha": 2}, {"r": 1}, "inert"),
        ({"exclude_modules": ["k_proj"]}, {}, "confirmed"),
        ({"exclude_modules": ["k_prog"]}, {}, "inert"),
        ({"layers_pattern": "model.layers"}, {}, "confirmed"),
        ({"layers_pattern": "model.blocks"}, {}, "contradicted"),
        ({"layers_pattern": "(blocks|h)"}, {}, "inert"),
        ({"layers_to_transform": [0]}, {}, "confirmed"),
        ({"init_lora_weights": "gaussian"}, {}, "confirmed"),
        ({"init_lora_weights": "pissa"}, {"b_zero": False}, "confirmed"),
        ({"fan_in_fan_out": True}, {}, "unobserved"),
    ],
)
def test_an_option_of_the_live_adapter(settings, facts, verdict):
    settings = {f"lora.{name}": value for name, value in settings.items()}
    assert judged(AdapterLayers(), settings, adapter(**facts)).verdict == verdict


def test_all_linear_is_confirmed_only_if_no_linear_layer_was_left_out():
    settings = {"lora.target_modules": "all-linear"}
    assert judged(AdapterTargets(), settings, adapter(unadapted=["lm_head"])).verdict == "confirmed"
    partial = judged(AdapterTargets(), settings, adapter())
    assert (partial.verdict, partial.warning) == ("unobserved", "1 of 2 linear layers are not adapted")


def test_a_bare_file_whose_convolutions_have_half_the_rank():
    assert passed_faults(LoraRank(), 8, Ranks({"attention": 8, "convolution": 4}, None, is_bare=True)) == []


def test_a_skipped_merge_shows_only_if_the_adapter_changes_something():
    assert passed_faults(SampledMergeEqual(), None, Merge(9, 2, 2, [])) == []
    assert passed_faults(SampledMergeEqual(), None, Merge(9, 2, 0, [])) == ["a merge that was skipped"]
    assert judged(SampledMergeEqual(), {"weights": None}, Merge(9, 2, 0, [])).verdict == "unobserved"


@pytest.mark.parametrize(
    ("kind", "size", "passed"),
    [("F16", 0.001, []), ("Q4_K", 0.02, []), ("Q4_K", 0.001, ["another model's values"])],
)
def test_values_that_are_too_small_for_a_coarse_type_to_tell_apart(kind, size, passed):
    name, head = "blk.0.attn_q.weight", [size, -size] * 16
    assert passed_faults(SampledGgufTensors(), None, Samples([Sample(name, kind, head, head)], 1)) == passed


def best_run(tmp_path, best, last):
    """Give the run that kept its best checkpoint other weights."""
    run = copy("best", tmp_path)
    edit_tensors(run / "checkpoint-5/model.safetensors", lambda _: best)
    edit_tensors(run / "checkpoint-20/model.safetensors", lambda _: last)
    shutil.copy(run / "checkpoint-5/model.safetensors", run)
    return run


def best_verdict(run):
    return pair(audit(run), "load_best_model_at_end", "best_checkpoint").verdict


def test_checkpoints_that_differ_in_one_element(tmp_path):
    best = np.zeros(1 << 14, "f4")
    last = best.copy()
    last[1 << 12] = 1
    run = best_run(tmp_path, {"embedding": best}, {"embedding": last})
    assert best_verdict(run) == "confirmed"
    shutil.copy(run / "checkpoint-20/model.safetensors", run)
    assert best_verdict(run) == "contradicted"


def test_a_large_model_of_which_one_tensor_trained(tmp_path):
    best = {f"tensor{index:03}": np.zeros(2, "f4") for index in range(500)}
    run = best_run(tmp_path, best, best | {"tensor001": np.ones(2, "f4")})
    assert best_verdict(run) == "confirmed"
    shutil.copy(run / "checkpoint-20/model.safetensors", run)
    assert best_verdict(run) == "contradicted"


def test_a_mask_of_infinities_is_no_movement(tmp_path):
    base = copy("base", tmp_path, "base")
    mask = np.triu(np.full((8, 8), -math.inf, "f4"), 1)
    edit_tensors(base / "model.safetensors", lambda tensors: tensors | {"attn.mask": mask})
    untrained = shutil.copytree(base, tmp_path / "out")
    assert pair(audit(untrained, base=base), "weights", "weights_moved").verdict == "contradicted"


def test_a_model_that_diverged_does_not_show_its_base(tmp_path):
    run = without_checkpoints(copy("full", tmp_path))
    edit_tensors(run / "model.safetensors", lambda tensors: {n: t * np.nan for n, t in tensors.items()})
    assert pair(audit(run, base=RUNS / "base"), "base_model", "near_base").verdict == "inert"


def test_a_base_that_was_loaded_in_16_bits_and_saved_in_32_did_not_move(tmp_path):
    run = copy("base", tmp_path)
    edit_tensors(
        run / "model.safetensors", lambda ts: {n: t.astype("f2").astype("f4") for n, t in ts.items()}
    )
    assert pair(audit(run, base=RUNS / "base"), "weights", "weights_moved").verdict == "contradicted"
