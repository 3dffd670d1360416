"""Real trainings under the probes. Each runs in a fork of this process, which has the libraries loaded."""

import contextlib
import gc
import importlib
import multiprocessing
import os
import shutil
import socket
import sys
from importlib.metadata import version
from pathlib import Path

import datasets
import pytest
import torch
import transformers
import yaml
from torch.utils.data import DataLoader

import asrun
from runs import ROOT

sys.path.append(str(ROOT / "examples"))
import tiny

BASE = None
needs_trl_1 = pytest.mark.skipif(version("trl").startswith("0."), reason="the script is written for TRL 1")
QUICK = {
    "output_dir": "out",
    "report_to": "none",
    "use_cpu": True,
    "disable_tqdm": True,
    "bf16": False,
    "save_strategy": "no",
    "per_device_train_batch_size": 4,
    "max_steps": 8,
    "learning_rate": 1e-3,
}


def warm_up():
    """Does once what each fork would repeat. It runs no model: torch's threads do not survive a fork."""
    importlib.import_module("transformers.models.llama.modeling_llama")
    with contextlib.suppress(ImportError):  # transformers 5 compiles 1,000 patterns before it loads a model.
        from transformers.conversion_mapping import get_checkpoint_conversion_mapping

        get_checkpoint_conversion_mapping("llama")


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


def forked(work, *args, ranks=1):
    """Returns each rank's exit status."""
    port = free_port()

    def child(rank):
        gc.freeze()  # Or each collection walks, and so copies, all that the libraries and pytest hold.
        torch.set_num_threads(1)
        datasets.disable_progress_bars()
        if ranks > 1:
            place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
            meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
            os.environ.update({name: str(value) for name, value in (place | meeting).items()})
        work(*args)

    children = [
        multiprocessing.get_context("fork").Process(target=child, args=[rank]) for rank in range(ranks)
    ]
    for process in children:
        process.start()
    for process in children:
        process.join(600)
        process.kill()
    return [process.exitcode for process in children]


def as_a_script(script, options):
    """Makes the fork look like a new interpreter, whose exit hooks run."""
    import atexit

    from asrun.recorder import stamps

    stamps.forget_fork()
    multiprocessing.process._parent_process = None
    atexit._clear()
    vars(sys).pop("last_value", None)
    vars(sys.modules["__main__"]).pop("__file__", None)
    sys.argv = ["train.py"]
    asrun.auto(**options)
    try:
        script()
    except BaseException as error:
        sys.last_value = error
        raise
    finally:
        atexit._run_exitfuncs()


def kept_record(status):
    """Mutation testing judges each training many times, so it keeps the records in KEPT_RECORDS."""
    if status == 0 and (folder := os.environ.get("KEPT_RECORDS")):
        return Path(folder, os.environ["PYTEST_CURRENT_TEST"].rpartition("::")[2])
    return None


def record(script, config=None, ranks=1, status=0, **options):
    if config:
        Path("run.yaml").write_text(yaml.safe_dump(config))
        options["config"] = "run.yaml"
    kept = kept_record(status)
    if kept and kept.exists():
        shutil.copytree(kept, "out", dirs_exist_ok=True)
    else:
        assert forked(as_a_script, script, {"directory": "out"} | options, ranks=ranks) == [status] * ranks
        if kept:
            shutil.copytree("out", kept)
    return asrun.verify("out")


def tokenizer(**options):
    return transformers.AutoTokenizer.from_pretrained(BASE, **options)


def model(**options):
    return transformers.AutoModelForCausalLM.from_pretrained(BASE, **options)


def chats(count=32, **options):
    return datasets.Dataset.from_list(tiny.chats(count, **options))


def encode(row, tok):
    out = tok.apply_chat_template(row["messages"], return_assistant_tokens_mask=True, return_dict=True)
    labels = [
        token if kept else -100 for token, kept in zip(out["input_ids"], out["assistant_masks"], strict=True)
    ]
    return {"input_ids": out["input_ids"], "labels": labels}


def rows(count=32, tok=None, **options):
    return chats(count, **options).map(
        encode, fn_kwargs={"tok": tok or tokenizer()}, remove_columns="messages"
    )


def trainer(net=None, data=None, tok=None, kind=transformers.Trainer, parts=None, **arguments):
    tok = tok or tokenizer()
    given = {"processing_class": tok, "data_collator": transformers.DataCollatorForSeq2Seq(tok)} | (
        parts or {}
    )
    net = model() if net is None else net
    data = rows(tok=tok) if data is None else data
    return kind(net, transformers.TrainingArguments(**QUICK | arguments), train_dataset=data, **given)


def sft(net=None, data=None, parts=None, **arguments):
    import trl

    given = {"processing_class": tokenizer()} | (parts or {})
    config = trl.SFTConfig(**QUICK | {"gradient_checkpointing": False} | arguments)
    return trl.SFTTrainer(net or model(), config, train_dataset=chats() if data is None else data, **given)


def finish(run, **options):
    run.train(**options)
    run.save_model()


def save(*networks):
    os.makedirs("out", exist_ok=True)
    torch.save([net.state_dict() for net in networks], "out/model.pt")


def loader(data=None, **options):
    collate = transformers.DataCollatorForSeq2Seq(tokenizer())
    return DataLoader(rows() if data is None else data, collate_fn=collate, **{"batch_size": 4} | options)


def loop(net=None, batches=None, optimizer=None, epochs=2, before_step=None, after_step=None, save=True):
    net = model().train() if net is None else net
    batches = loader(shuffle=True) if batches is None else batches
    optimizer = optimizer or torch.optim.AdamW(net.parameters(), lr=1e-3)
    for _ in range(epochs):
        for batch in batches:
            net(**batch).loss.backward()
            if before_step:
                before_step()
            optimizer.step()
            optimizer.zero_grad()
            if after_step:
                after_step()
    if save:
        net.save_pretrained("out")
    return net
