"""Small models, corpora and runs on real files, and the command as a user calls it."""

import json
from pathlib import Path

import numpy as np
from click.testing import CliRunner
from safetensors.numpy import save_file

import asrun
from asrun import checks
from asrun.commands import main
from runs import git


def manifest(*args):
    return CliRunner().invoke(main, [str(arg) for arg in args], catch_exceptions=False)


def field_of(report, name):
    return next(field for field in report.fields if field.name == name)


def pairs(report, name):
    return {pair.check: pair.verdict for pair in field_of(report, name).pairs}


def said(report, severity="error"):
    return " | ".join(finding.message for finding in report.findings if finding.severity == severity)


def tensors(seed=0, width=40, dtype="float32"):
    random = np.random.default_rng(seed)
    names = [
        "model.embed_tokens.weight",
        "model.layers.0.mlp.up_proj.weight",
        "model.layers.1.mlp.up_proj.weight",
    ]
    return {name: (random.standard_normal((width, width)) / 50).astype(dtype) for name in names}


def model(folder, seed=0, width=40, shards=1, **config):
    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    items = list(tensors(seed, width).items())
    for index in range(shards):
        name = "model.safetensors" if shards == 1 else f"model-{index + 1:05}-of-{shards:05}.safetensors"
        save_file(dict(items[index::shards]), folder / name)
    config = {"model_type": "llama", "hidden_size": width, "num_hidden_layers": 2} | config
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def start(folder="out", seed=1, **options):
    """A run that would pass as it is."""
    run = asrun.start(folder, **options)
    model(folder, seed)
    run.configure("rows", 2, checks.count())
    for _ in range(2):
        with run.step():
            asrun.observe("rows", 1)
    return run


def commit():
    for words in (["init"], ["add", "-A"], ["commit", "--allow-empty", "-m", "all"]):
        git(".", *words)
