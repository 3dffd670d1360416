"""The keys that define a job: its datasets, its split, prepared data, the turns with loss, and rewards."""

import pytest

pytest.importorskip("torch")

import json
from pathlib import Path

import datasets
import lab
import transformers
from twins import after, twin

from runs import errors, pairs, unconfirmed, verdicts, warnings


def write_chats(name="chats.jsonl", **options):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in lab.tiny.chats(32, **options)))


@twin({"val_size": "held_out_share"}, {"val_size": 0.25})
def test_the_share_that_is_held_out(broken):
    parts = lab.rows(40).train_test_split(0.1 if broken else 0.25, seed=0)
    lab.finish(lab.trainer(data=parts["train"], parts={"eval_dataset": parts["test"]}))


def encode_the_file(**options):
    rows = datasets.load_dataset("json", data_files="chats.jsonl", split="train")
    return rows.map(lab.encode, fn_kwargs={"tok": lab.tokenizer()}, remove_columns="messages", **options)


@twin({"overwrite_cache": "cache_bypassed"}, {"overwrite_cache": True})
@after(lambda _: write_chats() or lab.forked(encode_the_file))
def test_a_cache_that_is_to_be_overwritten(broken):
    lab.finish(lab.trainer(data=encode_the_file(load_from_cache_file=broken)))


def prepare(shift):
    def encode(row):
        ids = [(each + shift) % 29 for each in lab.encode(row, lab.tokenizer())["input_ids"]]
        return {"input_ids": ids, "labels": ids}

    lab.chats().map(encode).save_to_disk("prepared")


@pytest.mark.parametrize(
    ("earlier", "shift", "verdict"),
    [(False, 0, "confirmed"), (True, 0, "unobserved"), (True, 7, "contradicted")],
)
def test_prepared_data_of_another_vocabulary(bench, earlier, shift, verdict):
    def script():
        if not earlier:
            prepare(shift)
        lab.finish(lab.trainer(data=datasets.load_from_disk("prepared")))

    if earlier:
        lab.forked(prepare, shift)
    report = lab.record(script, {"tokenized_path": "prepared"})
    assert (pairs(report, "tokenized_path")["prepared_fresh"], report.ok) == (verdict, not shift)


def long_chats(last_only=False, prompts_too=False):
    def encode(first, second):
        before, last = (lab.encode(row, lab.tokenizer()) for row in (first, second))
        ids = before["input_ids"] + last["input_ids"]
        earlier = [-100] * len(before["labels"]) if last_only else before["labels"]
        return {"input_ids": ids, "labels": ids if prompts_too else earlier + last["labels"]}

    return datasets.Dataset.from_list([*map(encode, lab.tiny.chats(32), lab.tiny.chats(32, seed=1))])


@twin({"mask_history": "history_masked"}, {"mask_history": True})
def test_only_the_last_answer_carries_loss(broken):
    lab.finish(lab.trainer(data=long_chats(last_only=not broken)))


@twin({"roles_to_train": "roles_trained"}, {"roles_to_train": ["assistant"]})
def test_only_the_listed_roles_carry_loss(broken):
    lab.finish(lab.trainer(data=long_chats(prompts_too=broken)))


@pytest.mark.parametrize(
    ("every", "warned", "failed"), [(40, False, False), (3, True, False), (1, False, True)]
)
def test_input_that_is_the_unknown_token(bench, every, warned, failed):
    def blot(row):
        ids = [1 if (place + 1) % every == 0 else each for place, each in enumerate(row["input_ids"] * 2)]
        return {"input_ids": ids, "labels": ids}

    report = lab.record(lambda: lab.finish(lab.trainer(data=lab.rows().map(blot))))
    assert any(each.code == "known_tokens" for each in warnings(report)) == warned
    assert any(code == "known_tokens" for code, _ in errors(report)) == failed


@lab.needs_trl_1
@pytest.mark.parametrize("loaded", ["chats.jsonl", "other.jsonl"])
def test_the_datasets_of_the_trl_command(bench, loaded):
    def script():
        import trl.scripts.sft

        parser = trl.scripts.sft.make_parser()
        *parts, mixture, _ = parser.parse_args_and_config(
            ["--config", "run.yaml"], return_remaining_strings=True
        )
        mixture.datasets[0].data_files = loaded
        trl.scripts.sft.main(*parts, mixture)

    write_chats()
    write_chats("other.jsonl", seed=1)
    job = lab.QUICK | {
        "model_name_or_path": str(lab.BASE),
        "datasets": [{"path": "json", "data_files": "chats.jsonl", "split": "train"}],
        "use_peft": True,
        "assistant_only_loss": True,
    }
    report = lab.record(script, job)

    assert unconfirmed(report, ["use_peft", "assistant_only_loss", "weights"]) == {}
    assert verdicts(report)["datasets"] == ("confirmed" if report.ok else "contradicted")
    assert errors(report) == [("datasets_loaded", "datasets")] * (loaded != "chats.jsonl")


def total(completion_ids, **_):
    return [float(sum(ids)) for ids in completion_ids]


def first_token(completion_ids, **_):
    return [float(ids[0]) for ids in completion_ids]


@lab.needs_trl_1
@twin({"reward_weights": "reward_weights"}, {"reward_weights": [1.0, 3.0]})
def test_the_weights_of_the_rewards(broken):
    import trl

    options = {"num_generations": 4, "max_completion_length": 3, "gradient_checkpointing": False}
    config = trl.GRPOConfig(**lab.QUICK | options | {"max_steps": 3}, reward_weights=[1.0, 3.0])
    prompts = datasets.Dataset.from_dict({"prompt": ["what is" + " one" * n for n in range(4)]})
    transformers.set_seed(0)
    run = trl.GRPOTrainer(
        lab.model(), [total, first_token], config, prompts, processing_class=lab.tokenizer()
    )
    if broken:
        run.reward_weights = run.reward_weights.flip(0)
    lab.finish(run)


@lab.needs_trl_1
@twin({"reward_weights": "reward_weights"}, {"reward_weights": [1.0, 3.0, 2.0]})
def test_the_weight_of_a_reward_that_differs_only_late(broken):
    import trl

    def late(completion_ids, trainer_state, **_):
        return [float(trainer_state.global_step and ids[-1]) for ids in completion_ids]

    options = {"num_generations": 4, "max_completion_length": 3, "gradient_checkpointing": False}
    options |= {"max_steps": 2, "per_device_train_batch_size": 80}
    config = trl.GRPOConfig(**lab.QUICK | options, reward_weights=[1.0, 3.0, 2.0])
    prompts = datasets.Dataset.from_dict({"prompt": ["what is" + " one" * (n % 4) for n in range(20)]})
    transformers.set_seed(0)
    rewards = [total, first_token, late]
    run = trl.GRPOTrainer(lab.model(), rewards, config, prompts, processing_class=lab.tokenizer())
    if broken:
        run.reward_weights[2] = 1.0
    lab.finish(run)
