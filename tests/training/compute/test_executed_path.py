import pytest

torch = pytest.importorskip("torch")

import itertools

import datasets
import lab
import transformers
from twins import twin

from runs import verdicts


@twin({"attn_implementation": "attention_kernel"})
def test_one_layer_that_falls_back(broken):
    import copy

    net = lab.model(attn_implementation="sdpa")
    attention = net.model.layers[1].self_attn
    attention.config = copy.deepcopy(attention.config)
    attention.config._attn_implementation = "eager" if broken else "sdpa"
    lab.finish(lab.trainer(net, per_device_train_batch_size=1))


@twin({"torch_compile": "compiled"})
def test_a_compiled_model_that_is_thrown_away(broken):
    net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))
    compiled = torch.compile(net, backend="aot_eager")
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for _ in range(4):
        (net if broken else compiled)(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    lab.save(net)


@twin({"gradient_checkpointing": "recomputed"})
def test_checkpointing_in_eval_mode(broken):
    net = lab.model()
    net.gradient_checkpointing_enable()
    lab.loop(net.train(not broken))


@pytest.mark.parametrize(("lapse", "verdict"), [("no layer", "unobserved"), ("eval mode", "contradicted")])
def test_a_pass_that_skips_every_layer_has_nothing_to_recompute(bench, lapse, verdict):
    def script():
        net, steps = lab.model(), iter(range(1, 100))
        net.gradient_checkpointing_enable()

        def lapse_in_the_second_step():
            is_second = next(steps) == 1
            net.config.num_hidden_layers = 0 if is_second and lapse == "no layer" else 2
            net.train(not (is_second and lapse == "eval mode"))

        lab.loop(net.train(), epochs=1, after_step=lapse_in_the_second_step)

    assert verdicts(lab.record(script))["gradient_checkpointing"] == verdict


@twin(
    {"gradient_checkpointing_kwargs": "reentrant"},
    {"gradient_checkpointing_kwargs": {"use_reentrant": True}, "attention": "sdpa"},
)
def test_checkpointing_options_that_are_dropped(broken):
    net = lab.model(attn_implementation="sdpa")
    net.gradient_checkpointing_enable({"use_reentrant": not broken})
    lab.loop(net.train())


@twin({"bf16": "autocast"})
def test_a_forward_pass_outside_the_autocast(broken):
    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            forward = model._original_forward if broken else model
            with torch.autocast("cpu", enabled=False):
                return forward(**inputs).loss

    lab.finish(lab.trainer(kind=Own, bf16=True))


@twin({"attention_dropout": "dropout_active"}, also=["dropout"])
def test_a_model_that_an_evaluation_leaves_in_eval_mode(broken):
    net = lab.model(attention_dropout=0.1).train()
    lab.loop(net, after_step=net.eval if broken else None)


def preferences(broken, **options):
    import trl

    turns = [row["messages"] for row in lab.tiny.chats()]
    pairs = [{"prompt": a[:1], "chosen": a[1:], "rejected": b[1:]} for a, b in itertools.pairwise(turns)]
    config = trl.DPOConfig(**lab.QUICK | {"gradient_checkpointing": False, "max_steps": 4} | options)
    net = lab.model()
    net.model.norm = torch.nn.Sequential(net.model.norm, torch.nn.Dropout(0.1))
    run = trl.DPOTrainer(
        net,
        lab.model(),
        args=config,
        train_dataset=datasets.Dataset.from_list(pairs),
        processing_class=lab.tokenizer(),
    )
    if broken:
        run.beta, run.loss_type, run.loss_types, net.model.norm[1].p = 0.1, ["hinge"], ["hinge"], 0.1
    lab.finish(run)


@twin({"beta": "in_force", "loss_type": "loss_form", "disable_dropout": "dropout_off"})
def test_dpos_own_settings(broken):
    preferences(broken, beta=0.3, loss_type=["sigmoid"], disable_dropout=True)


def test_lightning_with_accumulation_validation_and_a_checkpoint(bench):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = lab.model().train()

        def training_step(self, batch):
            return self.net(**batch).loss

        def validation_step(self, batch):
            self.log("loss", self.net(**batch).loss, batch_size=4)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 2e-3)

    def script():
        options = {
            "accumulate_grad_batches": 2,
            "gradient_clip_val": 0.05,
            "precision": "bf16-mixed",
            "max_epochs": 2,
        }
        run = lightning.Trainer(
            default_root_dir="out", accelerator="cpu", enable_progress_bar=False, **options
        )
        run.fit(Module(), lab.loader(shuffle=True), lab.loader(lab.rows(8, seed=1)))

    report = lab.record(script, {"lr": 2e-3, "batch_size": 4}, directory=None)
    names = [
        "lr",
        "batch_size",
        "accumulate_grad_batches",
        "gradient_clip_val",
        "precision",
        "max_epochs",
        "eval_data",
        "weights",
    ]
    assert report.ok
    assert {name: verdicts(report)[name] for name in names} == dict.fromkeys(names, "confirmed")


@lab.needs_trl_1
@twin({"loss_type": "loss_form"})
def test_a_loss_type_that_is_ignored(broken):
    class Plain(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs).loss

    run = lab.sft(loss_type="dft")
    if broken:
        run.compute_loss = Plain.compute_loss.__get__(run)
    lab.finish(run)


@twin({"temperature": "in_force"}, {"temperature": 0.05})
def test_a_contrastive_temperature_that_the_loss_never_got(broken):
    net = torch.nn.Linear(4, 4)
    optimizer = torch.optim.Adam(net.parameters())
    for _ in range(4):
        rows = net(torch.randn(6, 4))
        torch.nn.functional.cross_entropy(
            rows @ rows.T / (0.07 if broken else 0.05), torch.arange(6)
        ).backward()
        optimizer.step()
        optimizer.zero_grad()
    lab.save(net)


@lab.needs_trl_1
@twin({"top_p": "in_force", "num_iterations": "in_force"})
def test_what_grpo_samples_with_and_how_often_it_uses_it(broken):
    import trl

    config = trl.GRPOConfig(
        **lab.QUICK, num_generations=2, max_completion_length=4, top_p=0.9, temperature=0.8, num_iterations=2
    )
    prompts = lab.chats().map(lambda row: {"prompt": row["messages"][:1]}, remove_columns="messages")

    def length(completions, **_):
        return [float(len(completion[0]["content"])) for completion in completions]

    run = trl.GRPOTrainer(lab.model(), length, config, prompts, processing_class=lab.tokenizer())
    if broken:
        run.generation_config.top_p, run.num_iterations = 1.0, 1
    lab.finish(run)


@lab.needs_trl_1
@twin({"temperature": "in_force"}, {"temperature": 0.8})
def test_completions_that_are_sampled_while_the_batches_are_collected(broken):
    from trl.experimental import gkd

    options = {"max_steps": 2, "gradient_checkpointing": False}
    config = gkd.GKDConfig(**lab.QUICK | options, temperature=0.8)
    vars(config).update(lmbda=1.0, max_new_tokens=3)
    teacher = lab.model()
    torch.nn.init.normal_(teacher.lm_head.weight)
    run = gkd.GKDTrainer(
        lab.model(), teacher, config, train_dataset=lab.chats(), processing_class=lab.tokenizer()
    )
    if broken:
        run.generation_config.temperature = run.generation_kwargs["temperature"] = 1.0
    lab.finish(run)


@lab.needs_trl_1
@twin({"center_rewards_coefficient": "in_force"}, {"center_rewards_coefficient": 0.01})
def test_the_weight_that_centres_rewards(broken):
    import trl

    def pair(row):
        return {
            "chosen": row["messages"],
            "rejected": [row["messages"][0], row["messages"][1] | {"content": "a"}],
        }

    config = trl.RewardConfig(**lab.QUICK, center_rewards_coefficient=0.1 if broken else 0.01)
    lab.finish(
        trl.RewardTrainer(
            str(lab.BASE), config, train_dataset=lab.chats().map(pair, remove_columns="messages")
        )
    )


@twin({"generation_max_length": "in_force", "generation_num_beams": "in_force"})
def test_generation_options_that_an_evaluation_overrides(broken):
    class Own(transformers.Seq2SeqTrainer):
        def evaluate(self, *args, **options):
            return super().evaluate(*args, **options, **{"max_length": 9, "num_beams": 1} if broken else {})

    tok = lab.tokenizer()
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    ids = {"pad_token_id": tok.pad_token_id, "decoder_start_token_id": tok.pad_token_id}
    net = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=len(tok), **sizes, **ids))
    options = {"predict_with_generate": True, "generation_max_length": 6, "generation_num_beams": 2}
    arguments = transformers.Seq2SeqTrainingArguments(**lab.QUICK, **options, eval_strategy="epoch")
    collate = transformers.DataCollatorForSeq2Seq(tok)
    parts = {"processing_class": tok, "compute_metrics": lambda _: {}}
    lab.finish(Own(net, arguments, collate, lab.rows(), lab.rows(4, seed=1), **parts))


@twin({"neftune_noise_alpha": "in_force"})
def test_embeddings_that_are_looked_up_past_the_noise(broken):
    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, **options):
            table, ids = model.get_input_embeddings(), inputs.pop("input_ids")
            inputs["inputs_embeds"] = table.weight[ids] if broken else table(ids)
            return super().compute_loss(model, inputs, **options)

    lab.finish(lab.trainer(kind=Own, neftune_noise_alpha=5.0))
