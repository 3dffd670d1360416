"""The targets of PEFT's other methods, and the revision of an adapter's base."""

import pytest

torch = pytest.importorskip("torch")

import hashlib
from pathlib import Path

import lab
import peft
import transformers

from runs import errors, pairs, verdicts, warnings

TARGETS = ["q_proj", "v_proj"]
METHODS = {
    "IA3": {"feedforward_modules": ["self_attn.v_proj"]},
    "LoHa": {"r": 2},
    "LoKr": {"r": 2},
    "OFT": {"oft_block_size": 4},
    "Vera": {"r": 4},
    "AdaLora": {"total_step": 2},
}


def train(net):
    lab.loop(net.train(), lab.loader(lab.rows(8)), epochs=1)


def adapted(method, **options):
    options = METHODS.get(method, {}) | options
    if (
        method == "IA3"
    ):  # It wants the names of the feed-forward modules among the targets, letter for letter.
        options["target_modules"] = [*options["target_modules"], *options["feedforward_modules"]]
    return peft.get_peft_model(lab.model(), getattr(peft, f"{method}Config")(**options))


@pytest.mark.parametrize(
    ("method", "options"),
    [
        *((method, {"target_modules": TARGETS}) for method in METHODS),
        ("LoHa", {"target_modules": r".*\.0\.mlp\.(up|down)_proj"}),
        ("LoHa", {"target_modules": "all-linear"}),
        ("LoKr", {"target_modules": TARGETS, "layers_to_transform": [1], "layers_pattern": "layers"}),
        ("LNTuning", {"target_modules": ["input_layernorm"]}),
    ],
)
def test_the_targets_of_another_method_are_confirmed(bench, method, options):
    report = lab.record(lambda: train(adapted(method, **options)))

    wanted = [f"adapter.{key}" for key in [*options, *["feedforward_modules"] * (method == "IA3")]]
    assert {name: verdicts(report)[name] for name in wanted} == dict.fromkeys(wanted, "confirmed")
    assert errors(report) == []
    assert "recorder-failed" not in [each.code for each in report.findings]


@pytest.mark.parametrize("method", ["IA3", "AdaLora"])
def test_a_target_of_another_method_that_matches_nothing(bench, method):
    report = lab.record(lambda: train(adapted(method, target_modules=["q_proj", "value"])))
    assert errors(report) == [("adapter_targets", "adapter.target_modules")]


def test_another_method_on_more_modules_than_configured(bench):
    report = lab.record(
        lambda: train(adapted("LoHa", target_modules=TARGETS)), {"target_modules": ["q_proj"]}
    )
    assert ("adapter_targets", "target_modules") in errors(report)


def test_a_prompt_method(bench):
    def script():
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        train(peft.get_peft_model(lab.model(), config))

    report = lab.record(script)
    assert (errors(report), verdicts(report)["adapter.num_virtual_tokens"]) == ([], "confirmed")


@pytest.mark.parametrize("kind", ["MLP", "LSTM"])
def test_the_width_of_a_prompts_encoder(bench, kind):
    def script():
        options = {"encoder_hidden_size": 8, "encoder_reparameterization_type": kind}
        config = peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=3, **options)
        train(peft.get_peft_model(lab.model(), config))

    report = lab.record(script)
    assert (errors(report), verdicts(report)["adapter.encoder_hidden_size"]) == ([], "confirmed")


STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
ON_EXPERTS = {
    "all linear layers": {"target_modules": "all-linear"},
    "ranks of their own": {"target_modules": TARGETS, "target_parameters": STACKS}
    | {"rank_pattern": {"experts.gate_up_proj": 1}, "alpha_pattern": {"experts.gate_up_proj": 2}},
}


@pytest.mark.skipif(transformers.__version__ < "5", reason="its experts are separate modules")
@pytest.mark.parametrize("broken", [False, True])
@pytest.mark.parametrize("way", ON_EXPERTS)
def test_the_rank_of_fused_experts(bench, way, broken):
    def script():
        sizes = {"hidden_size": 16, "moe_intermediate_size": 8, "num_experts": 2, "num_experts_per_tok": 2}
        heads = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
        net = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(vocab_size=32, **sizes, **heads))
        config = peft.LoraConfig(r=2, lora_alpha=4, **ON_EXPERTS[way])
        if broken:
            vars(config)["r"] = 3
        train(peft.get_peft_model(net, config))

    report = lab.record(script)

    assert {name for _, name in errors(report)} == ({"lora.r"} if broken else set())
    wanted = [f"lora.{key}" for key in ("r", "lora_alpha", *ON_EXPERTS[way])]
    assert broken or {name: verdicts(report)[name] for name in wanted} == dict.fromkeys(wanted, "confirmed")


@pytest.mark.parametrize("start", ["pissa", "olora", "orthogonal"])
def test_an_initialisation_that_was_asked_for_is_no_warning(bench, start):
    report = lab.record(lambda: train(adapted("Lora", r=2, target_modules=TARGETS, init_lora_weights=start)))
    assert [each.message for each in warnings(report) if each.field or each.verdict] == []
    assert (errors(report), verdicts(report)["lora.init_lora_weights"]) == ([], "confirmed")


def test_a_pattern_that_is_too_long_to_record_is_read_from_the_saved_adapter(bench):
    pattern = r".*\.(q_proj|" + "|".join(f"other_proj_{number}" for number in range(40)) + ")"
    report = lab.record(lambda: train(adapted("Lora", r=2, target_modules=pattern)))
    assert (errors(report), verdicts(report)["lora.target_modules"]) == ([], "confirmed")


def commit_of(branch):
    return hashlib.sha1(branch.encode()).hexdigest()


def publish(branches):
    """Fill a cache of the Hub. Each branch has the weights that its number gives."""
    repository = Path("hub/models--example--tiny")
    (repository / "refs").mkdir(parents=True)
    for branch, number in branches.items():
        net = lab.model()
        net.lm_head.weight.data += number
        net.save_pretrained(repository / "snapshots" / commit_of(branch))
        (repository / "refs" / branch).write_text(commit_of(branch))


DIFFERENT, ALIKE, PINNED = {"main": 0, "v2": 1}, {"main": 1, "v2": 1}, commit_of("v2")


@pytest.mark.parametrize(
    ("branches", "loaded", "named", "field", "verdict"),
    [
        (DIFFERENT, "v2", None, "revision", "contradicted"),
        (DIFFERENT, PINNED, None, "revision", "contradicted"),
        ({"v2": 1}, "v2", None, "revision", "contradicted"),
        (DIFFERENT, None, "v2", "lora.revision", "contradicted"),
        (DIFFERENT, "v2", PINNED, "revision", "confirmed"),
        (ALIKE, "v2", None, "revision", "confirmed"),
        ({"v2": 1}, PINNED, None, "revision", "unobserved"),
    ],
    ids=[
        "branch",
        "commit",
        "main unknown",
        "only named",
        "named",
        "the same weights",
        "perhaps main's head",
    ],
)
def test_an_adapter_names_the_revision_that_it_was_trained_on(bench, branches, loaded, named, field, verdict):
    def script():
        options = {"cache_dir": "hub", "local_files_only": True} | ({"revision": loaded} if loaded else {})
        net = transformers.AutoModelForCausalLM.from_pretrained("example/tiny", **options)
        train(peft.get_peft_model(net, peft.LoraConfig(r=2, target_modules=TARGETS, revision=named)))

    assert lab.forked(publish, branches) == [0]
    report = lab.record(script)

    assert pairs(report, field)["adapter_revision"] == verdicts(report)[field] == verdict
    assert {name for _, name in errors(report)} == ({field} if verdict == "contradicted" else set())


def test_a_revision_that_never_reaches_the_load(bench):
    def script():
        options = {"cache_dir": "hub", "local_files_only": True}
        train(transformers.AutoModelForCausalLM.from_pretrained("example/tiny", **options))

    assert lab.forked(publish, DIFFERENT) == [0]
    assert errors(lab.record(script, {"model_revision": "v2"})) == [("revision_loaded", "model_revision")]
