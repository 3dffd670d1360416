"""Which keys of a plain dict the source names, and which go where they cannot be followed."""

import sys
from types import SimpleNamespace

import pytest

from asrun.analysis.frames import Instruction
from asrun.analysis.program import LoadedFile, Program
from asrun.analysis.unread_keys.follow import follow_trail
from asrun.analysis.unread_keys.key_tree import Trail, keys_of_dict
from asrun.analysis.unread_keys.mentions import first_mention, flags_read_by_hand

NET = {"net", "width", "depth"}
EVERY_KEY = {"lr", *NET}


@pytest.fixture
def follow(execute):
    """Return a function that runs a script, and follows the config that its `load()` returned."""

    def follow(text, kind="made"):
        config, found = {"lr": 0.1, "net": {"width": 1, "depth": 2}}, []

        def load(*_, **__):
            found.append(Trail(Instruction.of(sys._getframe(1)), keys_of_dict(config), kind))
            return config

        names = {"load": load, "library": lambda *_, **__: None, "pprint": load, "fetch": load}
        execute(text, names)
        program = Program(files=[LoadedFile("__main__", names["__file__"], names)])
        outcome, first = follow_trail(program, found[0]), {"named": {}, "escaped": {}}
        for read in reversed(outcome.reads):
            first[read.how] |= dict.fromkeys(read.names, read.where)
        return SimpleNamespace(
            **first,
            missing=set(outcome.failed_lookups),
            mention=lambda key, as_attribute: first_mention(program, key, as_attribute),
            flags_by_hand=lambda: set(flags_read_by_hand(program)),
        )

    return follow


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("cfg['lr']", {"lr"}),
        ("library(cfg['net']['width'])", {"net", "width"}),
        ("cfg.get('net').pop('depth')", {"net", "depth"}),
        ("'lr' in cfg", {"lr"}),
        ("hasattr(cfg, 'lr')", {"lr"}),
        ("other: dict = dict(cfg).copy()\nother['lr']", {"lr"}),
        ("(other := cfg)['lr'], other['net']", {"lr", "net"}),
        ("first, second = cfg['net'], 1\nfirst['width']", {"net", "width"}),
        ("({**cfg} | {} or {})['lr']", {"lr"}),
        ("(cfg if cfg else {})['lr']", {"lr"}),
        ("import types\ntypes.SimpleNamespace(**cfg).lr", {"lr"}),
        ("def build(part): return part['width']\nbuild(cfg['net'])", {"net", "width"}),
        ("def build(part): return part['width']\nbuild(part=cfg['net'])", {"net", "width"}),
        ("def build(width, **rest): pass\nbuild(**cfg['net'])", {"net", "width"}),
        ("def section(): return cfg['net']\nsection()['depth']", {"net", "depth"}),
        ("def other(cfg): library(cfg)", set()),
        ("def keep():\n    global kept\n    kept = cfg\nkeep()\nkept['lr']", {"lr"}),
        ("class A:\n  def __init__(self, c): self.c = c\n  def f(self): self.c['lr']\nA(cfg)", {"lr"}),
        ("def go(): mp.spawn(work, args=(cfg,))\ndef work(rank, given): given['lr']", {"lr"}),
        (
            "from dataclasses import make_dataclass\n"
            "Net = make_dataclass('Net', ['width', 'depth'])\nNet(**cfg['net']).width",
            {"net", "width"},
        ),
    ],
)
def test_a_key_that_is_looked_up_is_named(follow, text, named):
    found = follow("cfg = load()\n" + text)
    assert (set(found.named), found.escaped) == (named, {})


@pytest.mark.parametrize(
    "text",
    [
        "print(cfg, f'{cfg}', str(cfg).upper())",
        "import json\ntext = json.dumps(cfg)\ntext += '.'\nprint(text)",
        "for key in sorted(cfg): print(key, cfg[key])",
        "print(', '.join(f'{key}={value}' for key, value in cfg.items()))",
        "len(cfg), isinstance(cfg, dict), cfg is None",
        "cfg['new'] = 1\ncfg.update(other=2)",
        "def track(): wandb.init(config=cfg)",
        "def keep(): torch.save({'config': cfg}, 'last.pt')",
    ],
)
def test_printing_and_saving_use_no_key(follow, text):
    found = follow("cfg = load()\n" + text)
    assert (found.named, found.escaped) == ({}, {})


@pytest.mark.parametrize(
    ("text", "escaped"),
    [
        ("library(cfg)", EVERY_KEY),
        ("library(**cfg['net'])", NET - {"net"}),
        ("library(str(cfg))", EVERY_KEY),
        ("tuple(cfg)", EVERY_KEY),
        ("def f(): cfg.to_dict()", EVERY_KEY),
        ("def f(): print(**cfg)", EVERY_KEY),
        ("def f(): child.stdin.write(str(cfg))", EVERY_KEY),
        ("def f(): other.merge(cfg)", EVERY_KEY),
        ("def f(): cfg()", EVERY_KEY),
        ("def f(): wandb.init(config=cfg); wandb.config.lr", EVERY_KEY),
        ("def f(log): log.info(cfg)\ndef info(): pass", EVERY_KEY),
        ("def section(): return cfg\nlibrary(section)", EVERY_KEY),
        ("table = {}\ntable['a'] = cfg", EVERY_KEY),
        ("class Defaults: config = cfg", EVERY_KEY),
        ("cfg == {}", EVERY_KEY),
        ("cfg.get('width')", EVERY_KEY),
        ("globals()", EVERY_KEY),
    ],
)
def test_keys_escape_where_they_cannot_be_followed(follow, text, escaped):
    assert set(follow("cfg = load()\n" + text).escaped) == escaped


def test_each_use_has_a_place(follow):
    found = follow("cfg = load()\ncfg['lr']\ncfg['lr']\nlibrary(cfg['net'])")
    assert found.named == {"lr": "train.py:3", "net": "train.py:4"}
    assert found.escaped == {"width": "train.py:4", "depth": "train.py:4"}


def test_a_lookup_of_an_absent_key_is_noted_with_its_section(follow):
    found = follow("load()['net'].get('widht')")
    assert found.missing == {(frozenset(["width", "depth"]), frozenset(["widht"]))}


@pytest.mark.parametrize(
    ("text", "kind", "escaped"),
    [
        ("print(load(), library())", "made", set()),
        ("print(fetch())", "made", EVERY_KEY),
        ("pprint()", "view", set()),
        ("fetch()", "view", EVERY_KEY),
    ],
)
def test_a_trail_starts_only_at_a_known_call(follow, text, kind, escaped):
    assert set(follow(text, kind).escaped) == escaped


def test_where_the_source_spells_a_key(follow):
    found = follow("load()\n'net.width'\n'{depth:3}'\nlambda other: other.lr\n'slr'")
    places = [found.mention(key, as_attribute=False) for key in ("width", "depth", "lr")]
    assert places == ["train.py:2", "train.py:3", None]
    assert found.mention("lr", as_attribute=True) == "train.py:4"


def test_flags_that_are_read_by_hand(follow):
    found = follow("load()\ndef parse(p): p.add_argument('--lr'); return '--dry-run' in sys.argv")
    assert found.flags_by_hand() == {"dry_run"}
