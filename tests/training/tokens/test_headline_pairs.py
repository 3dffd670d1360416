"""The chat template, the loss mask and the attention kernel are fields, and can fail, under every trainer."""

import pytest

pytest.importorskip("trl")

from importlib.metadata import version

import lab
import torch
import trainers
import transformers

from runs import errors, verdicts

OWN_TEMPLATE = lab.tiny.TEMPLATE.replace("<start> {{ m.role }}", "<start> {{ m.role }} :")
every_trainer = pytest.mark.parametrize("train", trainers.ALL, ids=lambda train: train.__name__)


def shows_a_mask(train):
    """A reward model's loss is on a score. Before TRL 1, DPO makes its mask inside the loss."""
    return train is not trainers.reward and not (train is trainers.dpo and version("trl").startswith("0."))


def model_for(train):
    if train is trainers.reward:
        kind = transformers.AutoModelForSequenceClassification
        return kind.from_pretrained(lab.BASE, num_labels=1, attn_implementation="sdpa")
    return lab.model(attn_implementation="sdpa")


def tokenizer():
    tok = lab.tokenizer()
    tok.chat_template = OWN_TEMPLATE
    return tok


@every_trainer
def test_a_healthy_run_has_all_three(bench, train):
    report = lab.record(lambda: train(model_for(train), tokenizer()))
    wanted = {"chat_template": "confirmed", "attn_implementation": "confirmed", "loss_mask": "confirmed"}
    if not shows_a_mask(train):
        wanted["loss_mask"] = "unobserved"
    assert errors(report) == []
    assert {name: verdicts(report).get(name) for name in wanted} == wanted


@every_trainer
def test_another_template_ships_and_attention_falls_back(bench, train):
    def script():
        llama = transformers.models.llama.modeling_llama
        llama.ALL_ATTENTION_FUNCTIONS["sdpa"] = llama.eager_attention_forward
        train(model_for(train), tokenizer())
        lab.tokenizer().save_pretrained("out")

    assert sorted(errors(lab.record(script))) == [
        ("attention_kernel", "attn_implementation"),
        ("shipped_template", "chat_template"),
    ]


@pytest.mark.parametrize("train", list(filter(shows_a_mask, trainers.ALL)), ids=lambda t: t.__name__)
def test_a_mask_that_leaves_nothing_to_learn(bench, train, monkeypatch):
    def emptied(collate):
        def empty(*args, **options):
            batch = collate(*args, **options)
            for key in batch:
                if key.endswith(("labels", "completion_mask")):
                    batch[key] = torch.full_like(batch[key], -100 if key.endswith("labels") else 0)
            return batch

        return empty

    def script():
        net, arguments = model_for(train), {}
        if train in (trainers.grpo, trainers.rloo):  # No completion ends in time, so each is masked.
            arguments = {"mask_truncated_completions": True, "generation_kwargs": {"suppress_tokens": [0, 3]}}
        else:
            build = torch.utils.data.DataLoader.__init__

            def building(loader, *args, collate_fn, **options):
                build(loader, *args, collate_fn=emptied(collate_fn), **options)

            monkeypatch.setattr(torch.utils.data.DataLoader, "__init__", building)
        train(net, tokenizer(), **arguments)

    assert ("mask_fed", "loss_mask") in errors(lab.record(script))


def test_a_reward_model_may_have_a_template_of_its_own(bench):
    def script():
        judge = lab.tokenizer()

        def reward(prompts, completions, **_):
            texts = [
                judge.apply_chat_template(p + c, tokenize=False)
                for p, c in zip(prompts, completions, strict=True)
            ]
            return [float(len(text) % 7) for text in texts]

        trainers.grpo(lab.model(), tokenizer(), reward=reward)

    assert verdicts(lab.record(script))["chat_template"] == "confirmed"


def test_a_null_template_key_leaves_the_tokenizers_template_checked(bench):
    def script():
        trainers.sft(lab.model(), tokenizer())
        lab.tokenizer().save_pretrained("out")

    assert errors(lab.record(script, {"chat_template_path": None})) == [("shipped_template", "chat_template")]
