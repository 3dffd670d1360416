import pytest

torch = pytest.importorskip("torch")

import copy
import json
import shutil
import sys
import warnings
from pathlib import Path

import datasets
import lab
import peft
import transformers
from torch.overrides import TorchFunctionMode

from runs import MANIFEST, ROOT, call, python


def both_ways(script):
    """What the script returns with no recorder, and with it."""

    def keep(name):
        torch.save(script(), name)

    assert lab.forked(keep, "bare.pt") == [0]
    shutil.rmtree("out", ignore_errors=True)
    report = lab.record(lambda: keep("recorded.pt"))
    assert report.mode == "recorded"
    return [torch.load(name, weights_only=False) for name in ("bare.pt", "recorded.pt")]


def as_bytes(net):
    return {
        name: tensor.reshape(-1).view(torch.uint8).numpy().tobytes()
        for name, tensor in net.state_dict().items()
    }


def with_trl():
    lab.chats().to_json("chats.jsonl") if not Path("chats.jsonl").exists() else None
    torch.manual_seed(0)
    adapter = peft.LoraConfig(r=2, lora_dropout=0.1, target_modules="all-linear")
    parts = {"peft_config": adapter, "eval_dataset": lab.chats(8, seed=1)}
    options = {
        "gradient_checkpointing": True,
        "gradient_accumulation_steps": 2,
        "bf16": True,
        "logging_steps": 1,
    }
    every = {"eval_strategy": "steps", "eval_steps": 4, "save_strategy": "steps", "save_steps": 4}
    data = datasets.Dataset.from_json("chats.jsonl")  # The second launch hits the cache, and encodes again.
    run = lab.sft(lab.model(attention_dropout=0.1), data, parts, assistant_only_loss=True, **options, **every)
    lab.finish(run)
    state = json.loads(Path("out/checkpoint-8/trainer_state.json").read_text())
    losses = [(row.get("loss"), row.get("eval_loss")) for row in run.state.log_history]
    return as_bytes(run.model), losses, state["stateful_callbacks"], torch.get_rng_state().tolist()


def with_a_plain_loop():
    torch.manual_seed(0)
    net = lab.model(attention_dropout=0.1).train()
    net.gradient_checkpointing_enable({"use_reentrant": True})
    lab.loop(net, before_step=lambda: torch.nn.utils.clip_grad_norm_(net.parameters(), 0.1))
    return as_bytes(net), torch.get_rng_state().tolist()


def with_lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.losses = lab.model(attention_dropout=0.1).train(), []

        def training_step(self, batch):
            loss = self.net(**batch).loss
            self.losses.append(loss.item())
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    lightning.seed_everything(0)
    module = Module()
    lightning.Trainer(default_root_dir="out", max_epochs=2, enable_progress_bar=False).fit(
        module, lab.loader(shuffle=True)
    )
    return as_bytes(module), module.losses


@pytest.mark.parametrize("script", [with_trl, with_a_plain_loop, with_lightning])
def test_weights_and_losses_are_bit_identical(bench, script):
    bare, recorded = both_ways(script)
    assert bare == recorded


def test_the_saved_arguments_are_byte_identical(bench):
    def script():
        run = lab.trainer(**{"logging_dir": "logs"} if transformers.__version__ < "5" else {})
        run.args.weight_decay = 0.1
        lab.finish(run)
        return Path("out/training_args.bin").read_bytes()

    bare, recorded = both_ways(script)
    assert bare == recorded


def test_no_graph_break_and_no_recompile_is_added(bench):
    def script():
        from torch._dynamo.utils import counters

        torch.manual_seed(0)
        net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 1))
        optimizer = torch.optim.AdamW(net.parameters())
        compiled, update = (
            torch.compile(net, backend="aot_eager"),
            torch.compile(optimizer.step, backend="aot_eager"),
        )
        for (batch,) in torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.randn(30, 4)), 4):
            compiled(batch).square().mean().backward()
            update()
            optimizer.zero_grad()
        return as_bytes(net), counters["stats"]["unique_graphs"], sum(counters["graph_break"].values())

    bare, recorded = both_ways(script)
    assert bare[:2] == recorded[:2]
    assert bare[2] >= recorded[2]


def test_a_compiled_trainer_compiles_the_same_graphs(bench):
    def script():
        from torch._dynamo.utils import counters

        lab.finish(lab.trainer(torch_compile=True, torch_compile_backend="aot_eager", max_steps=4))
        return (
            counters["stats"]["unique_graphs"],
            sum(counters["graph_break"].values()),
            counters["frames"]["total"],
        )

    bare, recorded = both_ways(script)
    assert bare == recorded


def test_no_collective_is_added(bench):
    def script(name):
        lab.finish(
            lab.trainer(
                ddp_backend="gloo", gradient_accumulation_steps=2, save_strategy="steps", save_steps=4
            )
        )
        done = torch.distributed.group.WORLD._get_sequence_number_for_group()
        Path(f"{name}{torch.distributed.get_rank()}").write_text(str(done))

    assert lab.forked(script, "bare", ranks=2) == [0, 0]
    assert lab.record(lambda: script("recorded"), ranks=2).ok
    counts = {Path(f"{name}{rank}").read_text() for name in ("bare", "recorded") for rank in (0, 1)}
    assert len(counts) == 1
    assert int(counts.pop()) > 8


class Waits(TorchFunctionMode):
    """Counts asrun's calls that would wait for an accelerator, and tells it that the tensors are on one."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        waits = getattr(func, "__name__", "") in (
            "item",
            "tolist",
            "numpy",
            "cpu",
            "__bool__",
            "__int__",
            "__float__",
        )
        is_asruns = sys._getframe(1).f_globals["__name__"].startswith("asrun")
        if is_asruns and func == torch.Tensor.is_cpu.__get__:
            return False
        self.count += waits and is_asruns
        return func(*args, **kwargs or {})


def test_no_micro_batch_waits_for_the_device(bench):
    def script():
        net, counts = lab.model().train(), []
        optimizer = torch.optim.AdamW(net.parameters())
        for index, batch in enumerate(lab.loader(lab.rows(384))):
            with Waits() as in_batch:
                loss = net(**batch).loss / 4
            with Waits() as in_backward:
                torch.autograd.backward(loss)
            with Waits() as in_step:
                if index % 4 == 3:
                    optimizer.step()
                    optimizer.zero_grad()
            counts.append((in_batch.count + in_backward.count, in_step.count))
        Path("counts.json").write_text(json.dumps(counts))

    lab.record(script)
    in_batches, in_steps = zip(*json.loads(Path("counts.json").read_text()), strict=True)
    assert in_steps[3] > 0, "the first step is sampled, so the counter must see it wait"
    assert sum(in_batches[16:]) == 0
    assert sum(count == 0 for count in in_steps[67::4]) >= 6


FINGERPRINTS = """
import sys
from json import loads
import datasets, transformers, trl
import asrun

def encode(row, tok):
    asrun.observe("chat_template", tok.chat_template)
    return tok.apply_chat_template(row["messages"], return_dict=True)

if __name__ == "__main__":
    tok = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
    chats = datasets.Dataset.from_json("chats.jsonl")
    args = trl.SFTConfig("out", use_cpu=True, bf16=False, report_to="none", dataset_num_proc=2, max_steps=1)
    trainer = trl.SFTTrainer(sys.argv[1], args, train_dataset=chats, processing_class=tok)
    own = chats.map(encode, fn_kwargs={"tok": tok})
    parsed = chats.map(lambda row: loads("{}"))
    print("fingerprints", parsed._fingerprint, own._fingerprint, trainer.train_dataset._fingerprint)
"""


def test_datasets_fingerprints_are_unchanged_from_a_source_tree(bench):
    """asrun is imported from outside site-packages here, as in an editable install, where dill hashes by
    value."""
    lab.forked(lambda: lab.chats().to_json("chats.jsonl"))
    Path("train.py").write_text(FINGERPRINTS)
    sources = ":".join(str(ROOT / name) for name in ("schema", "verify", "manifest"))
    env, words = {"PYTHONPATH": sources, "HF_DATASETS_CACHE": "cache"}, ["train.py", lab.BASE]
    bare = python(bench, *words, env=env).stdout
    recorded = [call(bench, *MANIFEST, "run", sys.executable, *words, env=env).stdout for _ in range(2)]
    assert "fingerprints" in bare
    assert recorded == [bare, bare]


def test_a_planted_token_and_the_training_text_are_written_nowhere(bench):
    token, words = "hf_" + "Planted1" * 5, "nine ten plus minus nine ten um please"

    def script():
        chats = [
            {
                "messages": [
                    {"role": "user", "content": words},
                    {"role": "assistant", "content": f"{words} {n}"},
                ]
            }
            for n in lab.tiny.WORDS
        ]
        run = lab.sft(
            str(lab.BASE),
            datasets.Dataset.from_list(chats),
            hub_token=token,
            model_init_kwargs={"token": token},
        )
        run.train()
        Path("ids.json").write_text(json.dumps(run.train_dataset[0]["input_ids"][2:8]))
        shutil.copytree(".asrun", "spool")

    lab.record(script, {"hub_token": token, "remote": f"https://me:{token}@example.invalid/rows"})
    written = [
        path.read_text() for folder in ("out/provenance", "spool") for path in Path(folder).rglob("*.json*")
    ]
    ids = Path("ids.json").read_text().strip("[]")
    assert len(written) >= 4
    assert not any(
        secret in text for text in written for secret in ("Planted1", words[:14], ids, ids.replace(" ", ""))
    )


def test_a_library_that_a_probe_does_not_know_costs_only_that_probe(bench):
    def script():
        torch.utils.data.DataLoader.num_workers = property(
            lambda self: 0 if sys._getframe(1).f_globals["__name__"][:5] != "asrun" else 1 / 0,
            lambda *_: None,
        )
        lab.loop()

    report = lab.record(script, {"batch_size": 4, "lr": 1e-3})
    (batch_size,) = (field for field in report.fields if field.name == "batch_size")
    assert report.ok
    assert batch_size.verdict == "unobserved"
    assert "does not know this library version" in batch_size.pairs[0].observed


def test_a_copy_of_the_model_runs_although_it_has_a_probes_hook(bench):
    class Copies(lab.transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            twin = copy.deepcopy(model)
            for _ in range(2):
                twin(torch.tensor([[1, 2]]))

    assert lab.record(
        lambda: lab.finish(lab.trainer(parts={"callbacks": [Copies()]}, neftune_noise_alpha=5))
    ).ok


def test_a_loaders_warning_names_torch_as_it_would_unrecorded(bench):
    def script():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            next(iter(torch.utils.data.DataLoader([1.0], pin_memory=True)))
        assert torch.cuda.is_available() or [Path(each.filename).name for each in caught] == ["dataloader.py"]
        lab.loop()

    assert lab.record(script).ok


def test_a_parameters_storage_can_still_be_resized(bench):
    def script():
        net = torch.nn.Linear(4, 4)
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        for _ in range(6):
            net(torch.randn(2, 4)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        Path("out").mkdir(exist_ok=True)
        torch.save(net.state_dict(), "out/model.pt")
        net.weight.untyped_storage().resize_(128)

    assert lab.record(script).ok
