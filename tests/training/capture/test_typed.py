"""Every word of the command line becomes a field, whatever parses it."""

import argparse
import dataclasses
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
import lab
import small_loop
import transformers

import asrun
from runs import errors, verdicts

TYPED = {"lr": (0.01, "confirmed"), "width": (3, "unpaired")}


def train(lr):
    net = torch.nn.Linear(2, 1)
    optimizer = torch.optim.AdamW(net.parameters(), lr=lr)
    for _ in range(4):
        net(torch.randn(4, 2)).pow(2).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    Path("out").mkdir(exist_ok=True)
    torch.save(net.state_dict(), "out/model.pt")


def typed(line, script, files=None, **options):
    """The value and the verdict of each typed setting."""
    for name, text in (files or {}).items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    auto = asrun.auto

    def with_words(**given):
        sys.argv[1:] = line.split()
        auto(**given)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(asrun, "auto", with_words)
        patch.setattr(sys.modules["__main__"], "__spec__", None, raising=False)
        report = lab.record(script, **options)
    return {f.name: (f.asked, f.verdict) for f in report.fields if f.origin != "default"}


def by_hand():
    train(0.01)


def by_argparse():
    parser = argparse.ArgumentParser()
    fit = parser.add_subparsers(dest="command").add_parser("go")
    fit.add_argument("-r", "--lr", type=float)
    fit.add_argument("width", type=int, nargs="?")
    fit.add_argument("--left-alone", default=1)
    fit.add_argument("--opts", nargs=argparse.REMAINDER)
    parser.parse_known_args()
    train(0.01)


def by_click():
    import click

    group = click.Group()

    @group.command("go")
    @click.option("-r", "--lr", type=float)
    @click.option("--left-alone", default=1)
    @click.argument("width", type=int)
    def command(lr, left_alone, width):
        train(lr)

    group(standalone_mode=False)


def by_typer():
    import typer

    app = typer.Typer()

    @app.command()
    def command(width: int, lr: float = 1.0, left_alone: int = 1):
        train(lr)

    app(standalone_mode=False)


def by_tyro():
    import tyro

    train(tyro.cli(dataclasses.make_dataclass("Options", [("lr", float), ("width", int)])).lr)


@pytest.mark.parametrize(
    ("script", "line"),
    [
        (by_hand, "--lr=0.01 --width 3"),
        (by_hand, "by-hand lr=1e-2 +width=3"),
        (by_hand, "--opts lr 0.01 width 3 --local-rank=0"),
        (by_argparse, "go -r0.01 3"),
        (by_argparse, "go --lr 0.01 --width=3"),
        (by_argparse, "go --opts lr 0.01 width 3"),
        (by_click, "go -r 0.01 3"),
        (by_typer, "3 --lr 0.01"),
        (by_tyro, "--lr 0.01 --width 3"),
    ],
)
def test_every_word_is_a_field(bench, script, line):
    if script in (by_typer, by_tyro):
        pytest.importorskip(script.__name__.removeprefix("by_"))
    assert typed(line, script) == TYPED


def test_words_that_the_parser_never_got_are_judged(bench):
    def script():
        parser = argparse.ArgumentParser()
        parser.add_argument("--lr", type=float)
        train(parser.parse_args(["--lr", "0.01"]).lr)

    assert typed("--lr 0.5", script) == {"lr": (0.5, "contradicted")}


def test_a_word_with_no_name_is_listed_and_fails_strict(bench):
    assert typed("--lr 0.01 tall", by_hand)["argument 3"] == ("tall", "unobserved")
    assert errors(asrun.verify("out", strict=True)) == [("unobserved", "argument 3")]


@pytest.mark.parametrize(
    ("line", "name", "text"),
    [
        ("a.yaml", "a.yaml", "lr: 1e-2\nwidth: 3"),
        ("--plan a.toml", "a.toml", "lr = 0.01\nwidth = 3"),
        ("--plan=a.json lr=0.01", "a.json", '{"lr": 0.5, "width": 3}'),
        ("a.py", "a.py", "width = 1 + 2\nlr = 1 / 100"),
    ],
)
def test_a_config_on_the_command_line(bench, line, name, text):
    found = typed(line, by_hand, {name: text})
    assert {key: verdict for key, (_, verdict) in found.items() if key != "plan"} == {
        "lr": "confirmed",
        "width": "unpaired",
    }


@pytest.mark.parametrize(("lr", "verdict"), [(0.01, "confirmed"), (0.5, "contradicted")])
@pytest.mark.parametrize("line", ["", "--config small", "--config small.yaml", "small.yaml"])
def test_a_config_whose_path_the_script_puts_together(bench, line, lr, verdict):
    def script():
        parser = argparse.ArgumentParser()
        parser.add_argument("--config", default="small")
        name = parser.parse_known_args()[0].config.removesuffix(".yaml")
        for path in (f"data/not_{name}.yaml", f"configs/{name}.yaml", f"data/{name}.yaml"):
            Path(path).read_text()
        train(0.01)

    files = {"configs/small.yaml": f"lr: {lr}", "data/not_small.yaml": "a: 1", "data/small.yaml": "b: 1"}
    pointer = {"config": (line.split()[1], "waived")} if "--" in line else {}
    assert typed(line, script, files) == {"lr": (lr, verdict)} | pointer


@pytest.mark.parametrize(
    ("line", "default", "lr"),
    [
        ("--extra fast.yaml", "configs/slow.yaml", 0.5),
        ("--extra fast.yaml", "slow", 0.5),
        ("--config slow --extra fast.yaml", None, 0.5),
        ("--extra fast.yaml --config slow", None, 0.01),
        ("--config slow --extra faster.yaml", None, 0.7),
        ("-c slow --extra fast.yaml", None, 0.5),
        ("--extra fast.yaml -c slow", None, 0.01),
        ("--name slow --extra fast.yaml -c slow", None, 0.01),
    ],
)
@pytest.mark.parametrize("verdict", ["confirmed", "contradicted"])
def test_configs_rank_as_they_were_named_and_a_default_lowest(bench, line, default, lr, verdict):
    outranked = 0.5 if lr == 0.01 else 0.01

    def script():
        parser = argparse.ArgumentParser()
        parser.add_argument("-c", "--config", default=default)
        parser.add_argument("--extra")
        parser.add_argument("--name")
        parser.parse_args()
        for path in files:
            Path(path).read_text()
        train(lr if verdict == "confirmed" else outranked)

    files = {"configs/slow.yaml": "lr: 0.01", "fast.yaml": "lr: 0.5", "configs/faster.yaml": "lr: 0.7"}
    assert typed(line, script, files)["lr"] == (lr, verdict)


@pytest.mark.parametrize(("more", "others"), [("", set()), ("--config small", {"config", "lr"})])
def test_the_name_of_a_file_after_another_flag_names_no_config(bench, more, others):
    def script():
        Path("data/small.yaml").read_text()
        train(0.01)

    found = typed(f"--size small {more}", script, {"data/small.yaml": "lr: 0.01"})
    assert (found.pop("size"), found.keys()) == (("small", "unpaired"), others)


def test_an_override_that_is_ignored_is_contradicted(bench):
    found = typed("rate=0.002", by_hand, config={"rate": 0.01, "optim": {"lr": "${rate}"}})
    assert found == {"rate": (0.002, "unpaired"), "optim.lr": (0.002, "contradicted")}


def test_a_value_that_only_the_program_knows_is_listed_and_not_judged(bench):
    found = typed("a.py", by_hand, {"a.py": "import math\nlr = math.sqrt(1e-4)"})
    assert found == {"lr": ("${math.sqrt(0.0001)}", "unpaired")}


def test_files_that_are_not_the_training_s_config(bench):
    files = {
        "words.json": '{"the": 1, "lr": 2}',
        "arch.json": '{"architectures": ["Net"], "dropout": 0.5}',
        "e.yaml": "lr: 0.5",
    }
    found = typed("--vocab words.json --model_config arch.json --eval_config e.yaml", by_hand, files)
    assert found.keys() == {"vocab", "model_config", "eval_config", "eval.lr"}
    assert asrun.verify("out").ok


HYDRA = {
    "conf/train.yaml": "defaults: [{optim: slow}, _self_]\nbase: 0.5\nwidth: 3\nspare: 1",
    "conf/optim/slow.yaml": "lr: 0.5",
    "conf/optim/fast.yaml": "lr: ${half:${base}}",
}


@pytest.mark.parametrize("scale", [1, 10])
def test_the_config_as_hydra_composed_it(bench, scale):
    hydra = pytest.importorskip("hydra")

    def script():
        from omegaconf import OmegaConf

        OmegaConf.register_new_resolver("half", lambda value: value / 2)
        task = hydra.main(str(Path("conf").resolve()), "train", version_base=None)
        task(lambda config: train(config.optim.lr * scale))()

    assert typed("optim=fast base=0.02 ~spare hydra.run.dir=job", script, HYDRA) == {
        "optim": ("fast", "waived"),
        "hydra.run.dir": ("job", "waived"),
        "optim.lr": (0.01, "confirmed" if scale == 1 else "contradicted"),
        "base": (0.02, "unpaired"),
        "width": (3, "unpaired"),
    }


def test_the_config_that_omegaconf_merges_with_the_command_line(bench):
    def script():
        from omegaconf import OmegaConf

        OmegaConf.merge(OmegaConf.load("teacher.yaml"), {"depth": 2})
        train(OmegaConf.merge(OmegaConf.load("a.yaml"), OmegaConf.from_cli()).lr)

    assert typed("lr=0.01", script, {"a.yaml": "lr: 0.5\nwidth: 3", "teacher.yaml": "lr: 0.3"}) == TYPED


def test_what_a_library_passes_is_not_typed(bench):
    library = "import transformers\ndef build(): return transformers.TrainingArguments(**OPTIONS)"

    def script():
        options = lab.QUICK | {"max_steps": 2, "learning_rate": 0.01, "adam_beta2": 0.9}
        module = {"__name__": "stack", "OPTIONS": options}
        exec(compile(library, "/env/site-packages/stack.py", "exec"), module)
        lab.finish(transformers.Trainer(lab.model(), module["build"](), lab.loader().collate_fn, lab.rows()))

    assert typed("--lr 0.01", script) == {"lr": (0.01, "confirmed")}


@pytest.mark.parametrize("key", ["loss", "weights"])
@pytest.mark.parametrize("saves", [True, False])
def test_a_key_is_not_confirmed_by_the_check_that_has_its_name(bench, key, saves):
    def script():
        small_loop.train(*small_loop.parts())
        if not saves:
            Path("out/model.pt").unlink()

    found = verdicts(lab.record(script, {key: "focal"}))
    assert found[key] == "unpaired"
    own = [found.get(f"run.{name}", found[name]) for name in ("loss", "weights")]
    assert own == ["confirmed", "confirmed" if saves else "contradicted"]


@pytest.mark.parametrize("opened", [True, False])
def test_a_sound_split_and_vocabulary_do_not_show_that_the_named_ones_were_used(bench, opened):
    def script():
        if opened:
            Path("held.txt").read_text()
        parts = {"eval_dataset": lab.rows(8, seed=5)}
        lab.finish(lab.trainer(parts=parts, eval_strategy="steps", eval_steps=2))

    Path("held.txt").write_text("some examples")
    found = verdicts(lab.record(script, {"eval_file": "held.txt", "tokenizer": "another/one"}))
    assert (found["eval_file"], found["tokenizer"]) == ("confirmed" if opened else "unobserved", "unobserved")


def test_a_sound_order_does_not_show_that_a_list_of_files_was_read(bench):
    report = lab.record(lambda: small_loop.train(*small_loop.parts()), {"train_data": ["a.txt", "b.txt"]})
    assert verdicts(report)["train_data"] == "unobserved"
