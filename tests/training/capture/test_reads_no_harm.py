"""Watching a config's reads changes nothing that the program can see."""

import pytest

pytest.importorskip("torch")

import json
from pathlib import Path

import lab
import programs

CONFIGS = """
import argparse, copy, dataclasses, hashlib, json, pickle, pydantic, tyro, yaml
from omegaconf import OmegaConf

@dataclasses.dataclass
class Args:
    width: int = 1
    heads: int = 1

class Model(pydantic.BaseModel):
    width: int
    heads: int

parser = argparse.ArgumentParser()
parser.add_argument("--width", type=int), parser.add_argument("--heads", type=int)
parser.add_argument("--config")
flags, args = parser.parse_args(), tyro.cli(Args, args=["--width", "3"])
plain, omega = yaml.safe_load(open("run.yaml")), OmegaConf.load("run.yaml")
model = Model(**plain)
configs, seen = [flags, args, plain, omega, model], []
"""


def both_ways(source):
    """What the script has `seen`, with no recorder and with it."""
    ending = "\ntrain()\nPath('seen.json').write_text(json.dumps(seen))"
    words = "--width 3 --heads 4 --config run.yaml"
    programs.write(CONFIGS + source + ending, {"run.yaml": "{width: 3, heads: 4}"})
    assert lab.forked(programs.as_main, words) == [0]
    bare = json.loads(Path("seen.json").read_text())
    report = lab.record(lambda: programs.as_main(words))
    return bare, json.loads(Path("seen.json").read_text()), report


def test_types_texts_pickles_and_fingerprints_are_the_same(bench):
    source = """
from datasets.fingerprint import Hasher
seen += [Hasher.hash(lambda row: Args.width)]
seen += [yaml.safe_dump(plain), yaml.dump(flags), json.dumps(vars(flags)), OmegaConf.to_yaml(omega)]
seen += [model.model_dump_json(), hasattr(flags, "absent"), dir(flags), list(vars(args))]
for each in configs:
    seen += [str(type(each)), repr(each), copy.deepcopy(each) == each]
    if each is not model:  # Its class holds its own address, so that its fingerprint always differs.
        seen.append(Hasher.hash(lambda row, each=each: each))
    seen.append(pickle.dumps(each).hex())
"""
    bare, recorded, _ = both_ways(source)
    assert bare == recorded


def test_a_compiled_model_that_reads_its_config_has_the_same_graphs(bench):
    source = """
from torch._dynamo.utils import counters

@torch.compile(backend="eager", fullgraph=True)
def scaled(x):
    return x * flags.width * args.width * plain["width"] * model.width

for _ in range(3):
    seen.append(scaled(torch.ones(1)).item())
seen += [counters["stats"]["unique_graphs"], counters["frames"]["total"], len(counters["graph_break"])]
"""
    bare, recorded, report = both_ways(source)
    assert bare == recorded
    assert not [
        finding for finding in report.findings if finding.code == "unread" and "width" in finding.message
    ]


def test_a_pydantic_model_still_finds_a_class_that_is_defined_after_it(bench):
    source = """
def build():
    class Outer(pydantic.BaseModel):
        inner: "Inner"

    class Inner(pydantic.BaseModel):
        width: int

    return Outer(inner={"width": 2})

seen.append(repr(build()))
"""
    bare, recorded, _ = both_ways(source)
    assert bare == recorded


def test_a_loading_function_can_be_pickled_for_a_worker(bench):
    source = """
import sys
toml = __import__("tomllib" if sys.version_info >= (3, 11) else "tomli")
seen.append(pickle.loads(pickle.dumps(toml.loads))("width = 1"))
"""
    bare, recorded, _ = both_ways(source)
    assert bare == recorded == [{"width": 1}]
