"""Keys that the program never read. Each script has live keys beside the dead ones, to be left alone."""

import pytest

pytest.importorskip("torch")

import json
import sys
from pathlib import Path

import programs

import asrun
from runs import errors, pairs, python, verdicts


def unread(report):
    found = [finding for finding in report.findings if finding.code == "unread"]
    assert len(found) <= 1
    return {name for finding in found for name in finding.fields or [finding.field]}


def typos(report):
    return {f.field: f.message.rpartition(" ")[2] for f in report.findings if f.code == "key_spelling"}


def uses():
    rows = [
        json.loads(line) for path in Path("out").rglob("*.jsonl") for line in path.read_text().splitlines()
    ]
    return next(row[2]["uses"] for row in rows if row[0] == "o" and "launcher" in str(row[2])[:20])


FLAGS = """
import argparse, copy, json, logging, pickle, yaml
parser = argparse.ArgumentParser()
parser.add_argument("--width", type=int), parser.add_argument("--heads", type=int)
parser.add_argument("--depth", type=int)
args = parser.parse_args()
if args.width < 0:
    print(args.heads)
"""
TYPED = "--width 3 --heads 4 --depth 2"


def test_showing_and_saving_are_not_reading(bench):
    shows = """
print(args, vars(args), f"{args}")
logging.warning("%s", json.dumps(args.__dict__))
for key in sorted(vars(args)):
    print(key, getattr(args, key))
print("\\n".join(f"{key}={value}" for key, value in vars(args).items()))
text = yaml.safe_dump(vars(args))
train(lambda: copy.deepcopy(args).depth)
Path("out/args.yaml").write_text(text)
torch.save({"args": args}, "last.pt")
"""
    report = programs.record(FLAGS + shows, TYPED)
    assert (unread(report), errors(report)) == ({"heads"}, [])
    assert uses()["width"] == {"how": "read", "where": "train.py:21", "first_step": 0, "last_step": 0}
    assert uses()["depth"]["last_step"] == 2


@pytest.mark.parametrize(
    ("use", "expected"),
    [
        ("train(lambda: vars(args)['depth'])", {"heads"}),
        ("def build(depth, **_): return depth\nbuild(**vars(args)); train()", {"heads"}),
        ("train(); [getattr(args, name + 'pth') > 1 for name in ['de']]", {"heads"}),
        ("train(); sum(vars(args).values())", set()),
        ("train(); hash(json.dumps(vars(args)))", set()),
        ("train(); hash(pickle.dumps(args))", set()),
        ("import sys; train(); '--depth' in sys.argv", {"heads"}),
        (
            "train(batches=torch.utils.data.DataLoader("
            "[0, 1], collate_fn=lambda _: args.depth, num_workers=1))",
            {"heads"},
        ),
    ],
    ids=["view", "spread", "computed", "summed", "hashed", "pickled", "by-hand", "worker"],
)
def test_a_flag_that_may_have_been_read_is_not_blamed(bench, use, expected):
    assert unread(programs.record(FLAGS + use, TYPED)) == expected


def test_a_read_on_one_rank_counts(bench):
    source = "import os\ntrain()\nos.environ['RANK'] == '1' and args.depth"
    assert unread(programs.record(FLAGS + source, TYPED, ranks=2)) == {"heads"}


def test_spawned_workers_and_later_commands_count(bench):
    source = """
        import argparse, json, multiprocessing

        def work(args):
            return args.depth

        if __name__ == "__main__":
            parser = argparse.ArgumentParser()
            for flag in ("--width", "--heads", "--depth", "--config"):
                parser.add_argument(flag)
            args = parser.parse_args()
            print(json.load(open(args.config)), args.width)
            worker = multiprocessing.get_context("spawn").Process(target=work, args=(args,))
            worker.start(), worker.join()
            import training
    """
    files = {
        "main.py": source,
        "training.py": "from train import train\ntrain()",
        "export.py": "import json\njson.load(open('run.json'))['bits']",
        "run.json": '{"bits": 4, "stale": 1}',
    }
    programs.write("", files)
    commands = f"{sys.executable} main.py {TYPED} --config run.json && {sys.executable} export.py"
    python(Path.cwd(), "-m", "asrun", "run", "--dir", "out", "--", "sh", "-c", commands)
    assert unread(asrun.verify("out")) == {"heads", "stale"}


def test_a_crashed_run_has_no_unread_key(bench):
    assert not unread(programs.record(FLAGS + "train(); 1 / 0", TYPED, status=1))


def test_a_word_that_the_parser_left_is_held_against_its_options(bench):
    source = FLAGS.replace("args = parser.parse_args", "args, _ = parser.parse_known_args") + "train()"
    assert typos(programs.record(source, "--width 3 --detph 2 --other 1")) == {"detph": "depth?"}


CONFIG = """
    base: &base 0.5
    shade: *base
    stale: 1
    net: {hiden_dropout: 0.2, width: 3}
    task: {tone: 1, swallowed: 2}
    handed: {anything: 1}
"""
PARTS = """
    import yaml

    def load(path):
        with open(path) as file:
            return yaml.safe_load(file) or {}

    class Net:
        def __init__(self, config):
            self.config = config

        def build(self):
            return self.config["width"], self.config.get("hidden_dropout", 0.0)

    def task(tone=0, **kwargs):
        return tone
"""


@pytest.mark.parametrize("is_misspelt", [True, False])
def test_a_dict_is_followed_through_the_source(bench, is_misspelt):
    source = """
        import collections, parts
        config = parts.load("run.yaml")
        print(config)
        parts.Net(config["net"]).build(), parts.task(**config["task"]), config["shade"]
        collections.Counter(config["handed"])
        train()
    """
    text = CONFIG if is_misspelt else CONFIG.replace("hiden", "hidden")
    report = programs.record(source, "run.yaml", {"run.yaml": text, "parts.py": PARTS})
    assert unread(report) == {"stale", "task.swallowed"}
    assert typos(report) == ({"net.hiden_dropout": "hidden_dropout?"} if is_misspelt else {})


@pytest.mark.parametrize(
    "use",
    [
        "for key, value in config.items(): setattr(train, key, value)",
        "globals().update(config)",
        "eval('config')['sta' + 'le']",
        "Path('train.py').write_text(Path('train.py').read_text() + '#')",
    ],
)
def test_a_dict_that_cannot_be_followed_is_not_judged(bench, use):
    source = f"import json\nconfig = json.load(open('run.json'))\n{use}\ntrain()"
    assert not unread(programs.record(source, "run.json", {"run.json": '{"stale": 1}'}))


def test_toml_into_a_dataclass(bench):
    source = """
        import dataclasses, sys
        toml = __import__("tomllib" if sys.version_info >= (3, 11) else "tomli")

        @dataclasses.dataclass
        class Config:
            width: int
            stale: int

        with open("run.toml", "rb") as file:
            config = Config(**toml.load(file))
        train(lambda: config.width)
    """
    assert unread(programs.record(source, "run.toml", {"run.toml": "width = 1\nstale = 2"})) == {"stale"}


@pytest.mark.parametrize(
    "parse", ["tyro.cli(Args)", "transformers.HfArgumentParser(Args).parse_args_into_dataclasses()[0]"]
)
def test_a_dataclass(bench, parse):
    source = f"""
        import dataclasses, transformers, tyro

        @dataclasses.dataclass
        class Args:
            width: int = 1
            heads: int = 1
            depth: int = 1

            def __post_init__(self):
                assert self.depth

        args = {parse}
        print(args, dataclasses.asdict(args))
        train(lambda: dataclasses.replace(args).width or args.heads)
    """
    assert unread(programs.record(source, TYPED)) == {"heads"}


SCHEMA = """
    import pydantic, yaml

    class Adapter(pydantic.BaseModel):
        lora_dropout: float = 0.0

    class Config(pydantic.BaseModel):
        adapter: Adapter
        width: int = pydantic.Field(1, alias="wide")
        heads: int = 1
"""
MISSPELT = {"run.yaml": "{adapter: {lora_droput: 0.1}, wide: 2, heads: 2, stale: 1}"}


def test_a_pydantic_model(bench):
    source = """
    config = Config(**yaml.safe_load(open("run.yaml")))
    print(config, config.model_dump())
    train(lambda: config.adapter.lora_dropout + config.width or config.heads)
    """
    report = programs.record(SCHEMA + source, "run.yaml", MISSPELT)
    assert (unread(report), typos(report)) == ({"heads", "stale"}, {"adapter.lora_droput": "lora_dropout?"})


def test_a_key_that_a_schema_drops_is_found_in_a_dict_that_escaped(bench):
    source = """
    import collections
    raw = collections.OrderedDict(yaml.safe_load(open("run.yaml")))
    config = collections.OrderedDict(Config(**raw).model_dump())
    train()
    """
    report = programs.record(SCHEMA + source, "run.yaml", MISSPELT)
    assert (unread(report), typos(report)) == (set(), {"adapter.lora_droput": "lora_dropout?"})


def test_hydra(bench):
    source = """
        import hydra
        from omegaconf import OmegaConf

        @hydra.main(config_path=".", config_name="run", version_base=None)
        def main(cfg):
            print(OmegaConf.to_yaml(cfg), OmegaConf.to_container(cfg))
            hydra.utils.instantiate(cfg.part)
            train(lambda: cfg.shade + cfg.net.width or cfg.net.heads)

        main()
    """
    config = """
        base: 1
        shade: ${base}
        net: {width: 1, heads: 2}
        part: {_target_: builtins.dict, tone: 1}
    """
    report = programs.record(source, "net.heads=3 +net.widht=2", {"run.yaml": config})
    assert (unread(report), typos(report)) == ({"net.heads"}, {"net.widht": "width?"})


def test_a_key_beside_a_lookup_with_another_name_is_only_unread(bench):
    source = """
        from omegaconf import OmegaConf
        cfg = OmegaConf.merge(OmegaConf.load("run.yaml"), {})
        train(lambda: cfg.get("top_p", 1) + cfg.get("gain2", 1) + cfg.get("shade", 1))
    """
    report = programs.record(source, "run.yaml", {"run.yaml": "{top_k: 1, gain1: 1, shad: 1}"})
    assert (unread(report), typos(report)) == ({"top_k", "gain1"}, {"shad": "shade?"})
    assert pairs(report, "top_k")["key_spelling"] == "confirmed"


@pytest.mark.parametrize(
    ("use", "verdict"), [("train()", "inert"), ("train(lambda: args.lr > 0)", "confirmed")]
)
def test_a_key_that_agrees_with_the_run_by_chance_is_not_confirmed(bench, use, verdict):
    """The script trains at 0.1 whatever the flag says."""
    flags = FLAGS.replace('"--width", type=int', '"--lr", type=float').replace("args.width < 0", "False")
    report = programs.record(flags + use, "--lr 0.1")
    assert (verdicts(report)["lr"], report.status) == (verdict, "pass")
    assert asrun.verify("out", strict=True).ok == (verdict == "confirmed")
