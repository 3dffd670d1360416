import pytest

torch = pytest.importorskip("torch")

import json
import shutil
from pathlib import Path

import lab
import msgspec
import peft
import transformers
from safetensors.torch import load_file, save_file

from asrun.replay import replaying
from asrun.replay.target import Target
from asrun_verify.report import Report
from runs import MANIFEST, call, verdicts

ALL_CONFIRMED = dict.fromkeys(["prompt_tokens", "stop_token", "outputs"], "confirmed")
STRONG = {"learning_rate": 2e-2}


def replay(path="out", **options):
    """Replays in a fork, which then also does the work of the process that loads the model."""

    def work():
        from asrun.replay import worker

        def run_job(job):
            worker.do(job)
            return job.replay

        replaying.run_job = run_job
        report = replaying.replay(path, replaying.Options(**options), print)
        Path("report.json").write_bytes(msgspec.json.encode(report))

    assert lab.forked(work) == [0]
    return msgspec.json.decode(Path("report.json").read_bytes(), type=Report)


def observed(report, name):
    return next(field.pairs[0].observed for field in report.fields if field.name == name)


def edit(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def adapted(config=None):
    config = config or peft.LoraConfig(r=4, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    torch.manual_seed(0)
    return peft.get_peft_model(lab.model(), config)


def record(net=lab.model, **options):
    return lab.record(lambda: lab.finish(lab.trainer(net(), **STRONG)), **options)


def test_the_command_loads_the_model_and_verify_shows_the_result(bench):
    record()
    shutil.copytree("out", "elsewhere/copy")
    shutil.rmtree("out")
    report = json.loads(call(bench, *MANIFEST, "replay", "elsewhere/copy", "--format=json").stdout)

    assert {field["name"]: field["verdict"] for field in report["fields"]} == ALL_CONFIRMED
    assert "copy, loaded by transformers" in str(lab.asrun.verify("elsewhere/copy"))


def test_each_fault_of_a_saved_folder_is_blamed_on_its_field(bench):
    record()
    shutil.copytree("out", "sound")
    faults = {
        "prompt_tokens": lambda: Path("out/chat_template.jinja").write_text("<start> " + lab.tiny.TEMPLATE),
        "stop_token": lambda: edit("out/generation_config.json", eos_token_id=0),
        "outputs": lambda: shutil.copy(lab.BASE / "model.safetensors", "out"),
    }
    for field, damage in faults.items():
        shutil.copytree("sound", "out", dirs_exist_ok=True)
        damage()
        assert verdicts(replay()) == ALL_CONFIRMED | {field: "contradicted"}
    assert observed(replay(), "outputs").startswith("the base model")


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(r=4, lora_alpha=16, target_modules="all-linear", use_dora=True),
        peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights="pissa"),
        peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4),
    ],
    ids=["dora", "pissa", "prefix"],
)
def test_an_adapter_is_loaded_onto_its_base(bench, config):
    record(lambda: adapted(config))
    assert verdicts(replay()) == ALL_CONFIRMED

    saved = load_file("out/adapter_model.safetensors")
    save_file(
        {name: tensor.flip(0) if "lora" in name else -tensor for name, tensor in saved.items()},
        "out/adapter_model.safetensors",
    )
    # This DoRA moves the tiny model so little that its damage is as large as its effect.
    verdict = "unobserved" if getattr(config, "use_dora", False) else "contradicted"
    assert verdicts(replay())["outputs"] == verdict


def test_a_classifier_is_compared_on_its_outputs(bench):
    def script():
        kind = transformers.AutoModelForSequenceClassification
        rows = [{"input_ids": row["input_ids"], "label": at % 3} for at, row in enumerate(lab.rows())]
        parts = {"data_collator": transformers.DataCollatorWithPadding(lab.tokenizer())}
        lab.finish(lab.trainer(kind.from_pretrained(lab.BASE, num_labels=3), rows, parts=parts, **STRONG))

    lab.record(script)
    assert verdicts(replay()) == ALL_CONFIRMED | {"stop_token": "waived"}

    saved = load_file("out/model.safetensors")
    save_file(
        saved | {"score.weight": saved["score.weight"].flip(0)}, "out/model.safetensors", {"format": "pt"}
    )
    assert verdicts(replay())["outputs"] == "contradicted"


def test_a_plain_loop_is_run_when_its_process_ends(bench):
    kept = []

    def script():
        kept.append(lab.loop())
        kept.append(lab.tokenizer())
        kept[-1].save_pretrained("out")

    lab.record(script)
    assert verdicts(replay()) == ALL_CONFIRMED


def test_a_model_with_a_hook_of_the_users_is_not_run_and_its_files_stand_in(bench):
    def script():
        net, calls = lab.model(), []
        net.register_forward_hook(lambda *_: calls.append(1))
        lab.finish(lab.trainer(net, **STRONG))
        assert len(calls) == 8

    assert lab.record(script).ok
    report = replay()
    assert verdicts(report) == ALL_CONFIRMED | {"outputs": "self-comparing"}
    assert any("the model has forward hooks" in finding.message for finding in report.findings)


def test_a_forward_pass_that_needs_the_other_ranks_is_not_begun(bench):
    def script():
        net = lab.model()

        def with_the_others(x):
            torch.distributed.all_reduce(torch.zeros(1))
            return torch.nn.functional.silu(x)

        layer = net.model.layers[0].mlp
        del layer.act_fn
        layer.act_fn = with_the_others
        lab.finish(lab.trainer(net, ddp_backend="gloo"))
        torch.distributed.barrier()

    assert lab.record(script, ranks=2).ok
    assert "needs the other ranks" in Target("out").training().why_no_outputs


def test_two_ranks_that_each_hold_the_model_leave_a_reference(bench):
    lab.record(lambda: lab.finish(lab.trainer(ddp_backend="gloo", **STRONG)), ranks=2)
    assert verdicts(replay()) == ALL_CONFIRMED


def test_taking_the_reference_leaves_no_trace_in_the_script(bench):
    def script(name):
        torch.manual_seed(0)
        net, tok = adapted(), lab.tokenizer()
        net.base_model.model.model.layers[0].self_attn.q_proj.lora_A.requires_grad_(False)
        run = lab.trainer(net, tok=tok)
        tok("one two", truncation=True, max_length=5)
        run.train()
        truncation = tok.backend_tokenizer.truncation
        run.save_model()
        state = [(m.training, [p.requires_grad for p in m.parameters(False)]) for m in net.modules()]
        torch.save([state, truncation, torch.rand(1).item(), Path("out/tokenizer.json").read_text()], name)

    assert lab.forked(script, "bare.pt") == [0]
    lab.record(lambda: script("recorded.pt"))
    assert Target("out").training().outputs.has_base
    assert torch.load("bare.pt") == torch.load("recorded.pt")


def test_the_reference_names_no_token_of_the_training_text(bench):
    record()
    training = Target("out").training()
    named = {token for each in training.outputs.predictions for token in each.tokens}
    fixed = {token for each in training.inputs.inputs for token in each.prompt.ids + each.answer.ids}
    assert named <= fixed
    assert lab.tokenizer().convert_tokens_to_ids("plus") not in fixed


def test_a_template_that_writes_the_date_is_noticed(bench):
    from asrun.reference.encoding import encode_inputs

    tok = lab.tokenizer()
    assert encode_inputs(tok).inputs[0].dated is None
    tok.chat_template = "what {{ 'one' if strftime_now('%Y') < '2000' else 'two' }} then " + tok.chat_template
    assert encode_inputs(tok).inputs[0].dated == (1, 2)
