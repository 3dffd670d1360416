import pytest

torch = pytest.importorskip("torch")

import copy
import os

import lab
import peft
import transformers
from safetensors.torch import load_file, save_file
from twins import after, twin

from runs import errors, pairs, verdicts


def lora(**options):
    return peft.LoraConfig(
        **{"r": 4, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"} | options
    )


@twin({"weights": "trained_set"})
def test_a_parameter_that_the_optimizer_lacks(broken):
    net = lab.model().train()
    net.lm_head.requires_grad_(broken)
    lab.loop(net, optimizer=torch.optim.AdamW(net.model.parameters()))


@twin({"weights": "trained_set"})
def test_a_freeze_that_does_nothing(broken):
    net = lab.model()
    net.model.layers[0].requires_grad = False
    net.model.layers[0].requires_grad_(broken)
    lab.finish(lab.trainer(net))


@twin({"weights": "trained_set"})
def test_updates_that_round_away_in_bfloat16(broken):
    lab.finish(lab.trainer(lab.model(dtype=torch.bfloat16), learning_rate=1e-6 if broken else 1e-3))


@twin({"freeze_embeddings": "frozen"}, {"freeze_embeddings": True})
def test_a_key_that_asks_for_a_freeze(broken):
    net = lab.model().train()
    net.model.embed_tokens.requires_grad_(broken)
    lab.loop(net)


@twin({"weights": "saved_is_live"})
def test_saving_the_base_instead_of_the_trained_model(broken):
    net = lab.loop(save=False)
    (lab.model() if broken else net).save_pretrained("out")


@twin({"weights": "saved_is_live"})
def test_a_trained_head_that_the_adapter_leaves_out(broken):
    net = peft.get_peft_model(lab.model(), lora(modules_to_save=None if broken else ["lm_head"]))
    net.base_model.model.lm_head.weight.requires_grad_(True)
    lab.finish(lab.trainer(net))


@twin({"weights": "saved_is_live"})
def test_torch_save_of_a_stale_state_dict(broken):
    net = lab.model().train()
    stale = {name: tensor.clone() for name, tensor in net.state_dict().items()}
    lab.loop(net, save=False)
    (lab.Path("out")).mkdir(exist_ok=True)
    torch.save({"model": stale if broken else net.state_dict()}, "out/model.pt")


@pytest.mark.parametrize(
    ("export", "verdict"), [("merge_and_unload", "confirmed"), ("unload", "contradicted")]
)
def test_a_merge_is_no_fault_and_a_dropped_adapter_is(bench, export, verdict):
    def script():
        net = lab.loop(peft.get_peft_model(lab.model(), lora()).train(), save=False)
        getattr(net, export)().save_pretrained("out")

    report = lab.record(script)
    assert pairs(report, "weights")["saved_is_live"] == verdict
    assert verdicts(report)["lora.r"] == "confirmed"


@pytest.mark.parametrize(("export", "is_lost"), [("merge_and_unload", False), ("unload", True)])
def test_a_tuner_that_merges_by_exchanging_layers(bench, export, is_lost):
    def script():
        config = peft.LNTuningConfig(target_modules=["input_layernorm"])
        net = lab.loop(peft.get_peft_model(lab.model(), config).train(), save=False)
        getattr(net, export)().save_pretrained("out")

    assert errors(lab.record(script)) == [("saved_is_live", "weights")] * is_lost


def rename_keys(broken):
    lab.Path("copy").mkdir()
    lab.Path("copy/config.json").write_bytes((lab.BASE / "config.json").read_bytes())
    tensors = {
        "_orig_mod." * (broken and "layers" in k) + k: v
        for k, v in load_file(lab.BASE / "model.safetensors").items()
    }
    save_file(tensors, "copy/model.safetensors", {"format": "pt"})


@twin({"base_model": "base_loaded"})
@after(rename_keys)
def test_a_base_whose_names_do_not_match_stays_random(broken):
    lab.finish(lab.trainer(transformers.AutoModelForCausalLM.from_pretrained("copy")))


def add_tokens(net):
    net.resize_token_embeddings(net.config.vocab_size + 3, mean_resizing=False)


def edit_one_element(net):
    net.get_input_embeddings().weight.data.view(-1)[1] += 1


def add_tokens_and_lose_the_old(net):
    add_tokens(net)
    torch.nn.init.normal_(net.get_input_embeddings().weight, std=0.02)


@pytest.mark.parametrize(
    ("change", "verdict", "warns"),
    [
        (add_tokens, "confirmed", False),
        (edit_one_element, "unobserved", False),
        (add_tokens_and_lose_the_old, "confirmed", True),
    ],
)
def test_a_loaded_base_is_compared_in_every_element(bench, change, verdict, warns):
    def script():
        change(net := lab.model())
        lab.loop(net, epochs=1)

    report = lab.record(script, {"model_name_or_path": str(lab.BASE)})
    assert pairs(report, "model_name_or_path")["base_loaded"] == verdict
    assert any("changed before the first step" in each.message for each in report.findings) == warns


@twin({"lora.lora_alpha": "adapter_layers"})
def test_an_alpha_that_is_set_too_late(broken):
    config = lora(lora_alpha=8 if broken else 32, use_rslora=True, init_lora_weights="gaussian")
    net = peft.get_peft_model(lab.model(), config)
    config.lora_alpha = 32
    lab.finish(lab.trainer(net))


@twin({"lora.target_modules": "adapter_targets"})
def test_a_target_that_matches_nothing(broken):
    net = peft.get_peft_model(lab.model(), lora(target_modules=["q_proj", "fc1" if broken else "up_proj"]))
    lab.loop(net.train(), save=False).merge_and_unload().save_pretrained("out")


def test_loras_other_settings_are_confirmed(bench):
    options = {
        "rank_pattern": {"v_proj": 2},
        "alpha_pattern": {"v_proj": 3},
        "layers_to_transform": [1],
        "layers_pattern": "layers",
        "exclude_modules": ["k_proj"],
        "use_dora": True,
        "lora_dropout": 0.1,
        "modules_to_save": ["lm_head"],
        "trainable_token_indices": [5, 6],
    }
    found = verdicts(
        lab.record(lambda: lab.finish(lab.trainer(peft.get_peft_model(lab.model(), lora(**options)))))
    )
    assert {name: found[f"lora.{name}"] for name in options} == dict.fromkeys(options, "confirmed")


class NeverLoads(transformers.Trainer):
    def _load_best_model(self):
        pass


@twin(
    {"load_best_model_at_end": "best_weights"}, also=["weights", "greater_is_better", "metric_for_best_model"]
)
def test_the_best_model_at_the_end(broken):
    every = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    kind = NeverLoads if broken else transformers.Trainer
    lab.finish(lab.trainer(kind=kind, parts={"eval_dataset": lab.rows(8, seed=1)}, **every, **best))


def test_a_language_model_under_fully_shard(bench):
    def script():
        from torch.distributed.fsdp import fully_shard

        torch.distributed.init_process_group("gloo")
        net = fully_shard(lab.model().train(), mesh=torch.distributed.init_device_mesh("cpu", (2,)))
        data = lab.rows()
        clip = lambda: torch.nn.utils.clip_grad_norm_(net.parameters(), 0.1)  # noqa: E731
        lab.loop(
            net,
            lab.loader(data, sampler=torch.utils.data.DistributedSampler(data)),
            epochs=1,
            before_step=clip,
            save=False,
        )
        whole = {name: shard.full_tensor() for name, shard in net.state_dict().items()}
        if torch.distributed.get_rank() == 0:
            os.makedirs("out", exist_ok=True)
            torch.save(whole, "out/model.pt")

    report = lab.record(script, {"lr": 1e-3, "max_grad_norm": 0.1}, ranks=2)
    assert report.ok
    assert (verdicts(report)["weights"], verdicts(report)["max_grad_norm"]) == ("confirmed", "confirmed")


@twin({"weights": "trained_set"})
def test_a_layer_that_is_frozen_midway_and_keeps_its_gradient(broken):
    net = lab.model().train()
    optimizer = torch.optim.AdamW(net.parameters())
    for step, batch in enumerate(lab.loader(lab.rows(64))):
        net.lm_head.requires_grad_(step < 5)
        optimizer.zero_grad(set_to_none=not broken)
        net(**batch).loss.backward()
        optimizer.step()
    lab.save(net)


@twin({"model_name_or_path": "base_loaded"}, {"model_name_or_path": "copy"})
@after(lambda _: rename_keys(False))
def test_a_base_that_is_loaded_by_hand_under_the_wrong_prefix(broken):
    net = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained("copy"))
    (net.model if broken else net).load_state_dict(load_file("copy/model.safetensors"), strict=False)
    lab.finish(lab.trainer(net))


@pytest.mark.parametrize(
    ("switch", "verdict"),
    [
        ({"random_init": True}, "unobserved"),
        ({"model": {"pretrained": False}}, "unobserved"),
        ({"random_init": False}, "contradicted"),
    ],
)
def test_a_base_that_only_gives_the_architecture(bench, switch, verdict):
    def script():
        config = transformers.AutoConfig.from_pretrained(lab.BASE)
        lab.finish(lab.trainer(transformers.AutoModelForCausalLM.from_config(config)))

    report = lab.record(script, {"model_id": str(lab.BASE)} | switch)
    assert (verdicts(report)["model_id"], report.ok) == (verdict, verdict == "unobserved")


@twin({"weights": "state_copied"})
def test_a_best_state_that_is_kept_without_a_copy(broken):
    net = lab.model().train()
    optimizer = torch.optim.AdamW(net.parameters())
    lab.loop(net, optimizer=optimizer, epochs=1, save=False)
    best = net.state_dict() if broken else copy.deepcopy(net.state_dict())
    unused = net.state_dict()
    lab.loop(net, optimizer=optimizer, epochs=1, save=False)
    net.load_state_dict(net.state_dict())
    net.load_state_dict(best)
    del unused
    net.save_pretrained("out")


@twin({"weights": "saved_is_live"})
def test_a_trained_scalar_in_a_saved_state_dict(broken):
    net = torch.nn.Linear(2, 1)
    net.scale = torch.nn.Parameter(torch.tensor(2.0))
    optimizer = torch.optim.Adam(net.parameters(), 0.1)
    for _ in range(4):
        optimizer.zero_grad()
        (loss := (net.scale * net(torch.randn(4, 2))).square().mean()).backward()
        optimizer.step()
    state = {name: value for name, value in net.state_dict().items() if value.ndim or not broken}
    os.makedirs("out", exist_ok=True)
    torch.save({"model": state, "loss": loss.detach()}, "out/model.pt")


def test_an_adapter_that_is_loaded_to_be_trained_further(bench):
    def earlier():
        config = lora(init_lora_weights="gaussian")
        lab.finish(lab.trainer(peft.get_peft_model(lab.model(), config), output_dir="earlier"))

    def script():
        lab.finish(lab.trainer(peft.PeftModel.from_pretrained(lab.model(), "earlier", is_trainable=True)))

    assert lab.forked(earlier) == [0]
    report = lab.record(script)
    assert (errors(report), verdicts(report)["lora.target_modules"]) == ([], "confirmed")
    assert "unpaired" not in verdicts(report).values()


def test_a_prefixs_projection(bench):
    options = {"num_virtual_tokens": 2, "prefix_projection": True, "encoder_hidden_size": 12}

    def script():
        config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", **options)
        lab.finish(lab.trainer(peft.get_peft_model(lab.model(), config)))

    found = verdicts(lab.record(script))
    assert {name: found[f"adapter.{name}"] for name in options} == dict.fromkeys(options, "confirmed")


@twin({"freeze_layers": "frozen_layers"}, {"freeze_layers": 1})
def test_a_number_of_layers_to_freeze(broken):
    net = lab.model()
    net.model.layers[: 1 - broken].requires_grad_(False)
    lab.finish(lab.trainer(net))


def test_a_pissa_adapter_that_is_converted_as_it_is_saved(bench):
    def script():
        net = peft.get_peft_model(lab.model(), lora(init_lora_weights="pissa"))
        net.peft_config["default"].init_lora_weights = True
        net.save_pretrained("initial")
        lab.trainer(net).train()
        net.save_pretrained("out", path_initial_model_for_weight_conversion="initial")

    report = lab.record(script)
    assert errors(report) == []
    assert (verdicts(report)["lora.r"], verdicts(report)["lora.init_lora_weights"]) == ("confirmed",) * 2
