"""The best step, evaluations after the training, and losses and rewards that teach nothing."""

import pytest

torch = pytest.importorskip("torch")

import copy
import shutil

import datasets
import lab
import transformers

import asrun
from runs import errors, pairs, verdicts


@pytest.mark.parametrize(
    ("scores", "verdict"),
    [([2, 1, 4, 3], "contradicted"), ([1, 4, 3, 2], "confirmed"), ([2, 3, 4, 1], "unobserved")],
)
def test_a_best_step_between_two_saves(bench, scores, verdict):
    def script():
        left = iter(scores)
        parts = {"eval_dataset": lab.rows(4, seed=1), "compute_metrics": lambda _: {"score": next(left)}}
        every = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 2}
        run = lab.trainer(
            parts=parts, max_steps=4, load_best_model_at_end=True, metric_for_best_model="score", **every
        )
        run.train()
        run.save_model()
        run.save_state()

    report = lab.record(script)
    assert report.ok == (verdict != "contradicted")
    assert verdicts(report)["load_best_model_at_end"] == verdict
    shutil.rmtree("out/provenance")
    assert verdicts(asrun.verify("out"))["load_best_model_at_end"] == verdict


@pytest.mark.parametrize("leaked", [False, True])
def test_an_evaluation_after_the_training(bench, leaked):
    def script():
        parts = {"eval_dataset": lab.rows(8, seed=0 if leaked else 1)}
        run = lab.trainer(parts=parts, do_eval=True, do_predict=True, per_device_eval_batch_size=2)
        lab.finish(run)
        run.evaluate()
        run.evaluate(run.train_dataset)

    lab.record(script)
    found = verdicts(asrun.verify("out", all=True))
    assert (found["do_eval"], found["per_device_eval_batch_size"]) == ("confirmed", "confirmed")
    assert found["do_predict"] == "unobserved"
    assert found["eval_data"] == ("contradicted" if leaked else "confirmed")


def test_an_evaluate_of_ones_own_that_tells_no_callback(bench):
    class Own(transformers.Trainer):
        def evaluate(self, *args, **options):
            self.control.should_evaluate = False
            return {}

    parts = {"eval_dataset": lab.rows(4, seed=1)}
    report = lab.record(
        lambda: lab.finish(lab.trainer(kind=Own, parts=parts, eval_strategy="steps", eval_steps=4))
    )
    assert verdicts(report)["eval_steps"] == "confirmed"


@pytest.mark.parametrize("reference", ["a copy", "the policy"])
def test_a_preference_loss_written_by_hand(bench, reference):
    def script():
        torch.manual_seed(0)
        policy = torch.nn.Linear(4, 1, bias=False)
        frozen = copy.deepcopy(policy) if reference == "a copy" else policy
        optimizer = torch.optim.SGD(policy.parameters(), 1e-4)
        for _ in range(6):
            for chosen, rejected in torch.randn(3, 2, 8, 4):
                margin = policy(chosen) - policy(rejected) - (frozen(chosen) - frozen(rejected)).detach()
                (-torch.nn.functional.logsigmoid(margin).mean() / 3).backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.save(policy.state_dict(), "out/model.pt")

    (bench / "out").mkdir()
    lab.record(script)
    report = asrun.verify("out", all=True)
    assert verdicts(report)["loss"] == ("unobserved" if reference == "a copy" else "contradicted")
    assert errors(report) == [("loss_stuck", "loss")] * (reference == "the policy")


def variety(completion_ids, **_):
    return [float(sum(ids)) for ids in completion_ids]


def by_prompt(prompts, **_):
    return [float(len(prompt)) for prompt in prompts]


@lab.needs_trl_1
@pytest.mark.parametrize(
    ("given", "verdict"),
    [([variety, variety], "confirmed"), ([variety, by_prompt], "unobserved"), ([variety], "contradicted")],
)
def test_each_reward_must_tell_completions_apart(bench, given, verdict):
    import trl

    def script():
        options = {"num_generations": 2, "max_completion_length": 3, "gradient_checkpointing": False}
        prompts = datasets.Dataset.from_dict({"prompt": ["the" + " sum" * n for n in range(4)]})
        config = trl.GRPOConfig(**lab.QUICK | options | {"max_steps": 2})
        lab.finish(trl.GRPOTrainer(lab.model(), given, config, prompts, processing_class=lab.tokenizer()))

    report = lab.record(script, {"reward_funcs": ["first", "second"]})
    assert pairs(report, "reward_funcs")["rewards_vary"] == verdict
    assert errors(report) == [("rewards_vary", "reward_funcs")] * (verdict == "contradicted")
