"""The verifier's formulas and readers against the libraries that they stand in for."""

import dataclasses
import inspect

import pytest

torch = pytest.importorskip("torch")

import peft
import transformers
import trl
from safetensors.torch import save_file
from transformers.optimization import TYPE_TO_SCHEDULER_FUNCTION, get_scheduler

from asrun_verify.artifacts import lora
from asrun_verify.artifacts.weights import saved_weights, stored
from asrun_verify.readers.tensors.elements import rounded, whole
from asrun_verify.settings.defaults import ARGUMENTS, is_default_argument
from asrun_verify.settings.naming.aliases import setting_of
from asrun_verify.settings.rewrites import is_rewrite
from asrun_verify.storage.locations import open_tree
from asrun_verify.storage.parsed_files import Files
from asrun_verify.topics.learning_rate.fit import fits
from asrun_verify.topics.learning_rate.series import RateSeries, SchedulerFacts
from asrun_verify.values.plain_data import plain_data
from asrun_verify.values.schedules import FOLLOW_A_METRIC, SCHEDULES, Schedule
from offline.finished import RUNS, audit, pair, verdicts

OPTIONS = [
    *((name, {}) for name in SCHEDULES if "min_lr" not in name and "stable" not in name),
    ("cosine", {"num_cycles": 1.5}),
    ("cosine_with_restarts", {"num_cycles": 3}),
    ("polynomial", {"power": 2.0, "lr_end": 1e-5}),
    ("cosine_with_min_lr", {"min_lr": 1e-4}),
    ("cosine_with_min_lr", {"min_lr_rate": 0.2}),
    ("cosine_warmup_with_min_lr", {"min_lr_rate": 0.2}),
    ("cosine_warmup_with_min_lr", {"min_lr": 1e-4, "warmup_lr_rate": 0.1}),
    ("warmup_stable_decay", {"num_decay_steps": 10}),
    ("warmup_stable_decay", {"num_decay_steps": 9, "decay_type": "1-sqrt", "warmup_type": "cosine"}),
    ("warmup_stable_decay", {"num_decay_steps": 9, "num_stable_steps": 5, "min_lr_ratio": 0.1}),
]


def test_every_schedule_of_transformers_is_known():
    assert {name.value for name in TYPE_TO_SCHEDULER_FUNCTION} <= {*SCHEDULES, *FOLLOW_A_METRIC}


@pytest.mark.parametrize("warmup", [0, 7])
@pytest.mark.parametrize(("name", "options"), OPTIONS)
def test_the_formulas_give_the_real_rates(name, options, warmup):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 1e-3)
    scheduler, rates = get_scheduler(name, optimizer, warmup, 40, options), []
    for _ in range(40):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    plan = Schedule(name, 1e-3, warmup, 40, tuple(options.items()))
    assert [plan.rate(done) for done in range(40)] == pytest.approx(rates, rel=1e-9, abs=1e-18)
    series = RateSeries(range(1, 41), rates, scheduler=SchedulerFacts(40, lag=1, may_skip=False))
    assert fits(series, plan)
    assert not fits(series, plan._replace(peak=1.01e-3))


@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_tensors_read_as_torch_reads_them(tmp_path, dtype, file):
    values = (torch.randn(40, 50) * torch.logspace(-3, 1, 50)).to(getattr(torch, dtype))
    tensors = {"good": values, "bad": torch.tensor([1, torch.nan]).to(values.dtype)}
    (save_file if file.endswith("safetensors") else torch.save)(tensors, tmp_path / file)
    files = Files(open_tree(tmp_path))
    with files.tree.open(file) as stream:
        assert (whole(stream, stored(files, "", "model")["good"].tensor) == values.float().numpy()).all()
    assert {name: scan.finite for name, scan in saved_weights(files).items()} == {
        "good": True,
        "bad": False,
    }


def test_rounding_is_torchs():
    values = torch.randn(10_000)
    assert (rounded(values.numpy(), "BF16") == values.bfloat16().float().numpy()).all()


def base(**options):
    return transformers.AutoModelForCausalLM.from_pretrained(RUNS / "base", **options)


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj", "mlp.up_proj"], "layers_to_transform": [1]},
        {"target_modules": r".*\.0\..*_proj", "exclude_modules": ["o_proj"]},
        {"target_modules": ["embed_tokens", "gate_proj", "k_proj"], "modules_to_save": ["self_attn"]},
    ],
)
def test_the_modules_that_are_selected_are_pefts(settings):
    model = base()
    modules = [name for name, _ in model.named_modules()]
    adapted = peft.get_peft_model(model, peft.LoraConfig(**settings))
    assert lora.selected(modules, settings) == adapted.targeted_module_names


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": "all-linear", "use_rslora": True, "alpha_pattern": {"q_proj": 3}},
        {"target_modules": ["embed_tokens", "v_proj"], "bias": "lora_only"},
        {"target_modules": ["q_proj"], "use_dora": True},
    ],
)
def test_real_adapters_and_merges_raise_no_alarm(tmp_path, dtype, settings):
    adapted = peft.get_peft_model(base(dtype=dtype), peft.LoraConfig(r=4, **settings))
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name or "lora_embedding" in name:
            parameter.data.normal_(std=0.01)
    adapted.save_pretrained(tmp_path / "adapter")
    adapted.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert verdicts(audit(tmp_path / "adapter", base=RUNS / "base"))["lora.target_modules"] == "confirmed"
    report = audit(tmp_path / "merged", base=RUNS / "base", adapter=tmp_path / "adapter")
    assert report.ok
    assert pair(report, "weights", "merged_adapter").verdict == "confirmed"


@pytest.mark.parametrize("kind", [transformers.TrainingArguments, trl.SFTConfig, trl.DPOConfig])
def test_what_is_left_alone_is_default(kind):
    values = vars(kind("out", use_cpu=True))
    left = {name: plain_data(values[name]) for name in ARGUMENTS.keys() & values.keys() - {"use_cpu"}}
    assert {
        name for name, value in left.items() if not is_default_argument(kind.__name__, name, value)
    } == set()


TYPED = {
    "output_dir": "~/out",
    "use_cpu": True,
    "eval_strategy": "steps",
    "eval_steps": 0,
    "load_best_model_at_end": True,
    "logging_steps": 5.0,
    "report_to": "none",
    "debug": "",
    "torch_compile_mode": "default",
    "include_num_input_tokens_seen": True,
    "gradient_checkpointing": True,
    "lr_scheduler_kwargs": '{"num_cycles": "2"}',
    "accelerator_config": {"even_batches": False},
    "optim": "adamw_8bit",
}


@pytest.mark.parametrize(
    ("kind", "typed", "prefix"),
    [
        (transformers.TrainingArguments, TYPED, ""),
        (trl.SFTConfig, TYPED | {"pad_to_multiple_of": "8", "loss_type": "chunked_nll"}, ""),
        (trl.DPOConfig, TYPED | {"loss_type": "ipo"}, ""),
        (peft.LoraConfig, {"target_modules": ["v", "q"], "exclude_modules": ["b", "a"]}, "lora."),
    ],
)
def test_what_a_constructor_makes_of_its_arguments_is_a_rewriting(kind, typed, prefix):
    fields = [one for one in dataclasses.fields(kind) if one.init]
    defaults = {one.name: one.default for one in fields if one.default is not dataclasses.MISSING}
    typed = {name: value for name, value in typed.items() if name in inspect.signature(kind).parameters}
    made = vars(kind(**typed))
    changed = {
        name: (value, made[name])
        for name, value in (defaults | typed).items()
        if name in made
        and not is_rewrite(setting_of(prefix + name) or name, plain_data(value), plain_data(made[name]))
    }
    assert changed == {}
