"""What the code after a script's `stop()` can still do with the value of the key `decay`."""

import sys
from types import SimpleNamespace

import pytest

from asrun.ablate.heap.callbacks import callbacks, program_frames
from asrun.analysis.later_uses.branches import drop_untaken_branches
from asrun.analysis.later_uses.remaining import RemainingCode
from asrun.analysis.later_uses.saves import is_saved
from asrun.analysis.later_uses.uses import Handle, use_of_key, uses_through
from asrun.analysis.program import LoadedFile, Program

IN_A_CONFIG = [Handle("member", "decay", "value"), Handle("variable", "cfg", "section")]
IN_A_DICT = [Handle("item", "decay", "value"), Handle("variable", "cfg", "section")]
IN_AN_OBJECT = [Handle("member", "decay", "value"), Handle("variable", "cfg", "owner")]
NEEDS_3_11 = pytest.mark.skipif(
    sys.version_info < (3, 11), reason="the caller's reference makes a running function count as a callback"
)


class Stopped(Exception):
    """Ends a script at its `stop()`, so that the rest of it need not be able to run."""


@pytest.fixture
def later(execute):
    """Return a function that runs a script up to its `stop()`, and looks at the code that is left."""

    def later(text, holders=IN_A_CONFIG, fixed=None):
        def stop(*_):
            program = Program(files=[LoadedFile("__main__", names["__file__"], names)])
            stack = [frame for frame in program_frames(sys._getframe()) if frame.f_globals is names]
            code = RemainingCode(program, stack, callbacks(program, sys._getframe()))
            drop_untaken_branches(code, fixed or {})
            uses = uses_through(code, holders)
            raise Stopped(
                SimpleNamespace(
                    acts=uses.acts,
                    under_way=uses.under_way,
                    text=uses.text,
                    doubt=code.doubt,
                    by_key=use_of_key(code, "decay"),
                    is_saved=is_saved(code, {"ema"}),
                )
            )

        names = {"stop": stop, "cfg": SimpleNamespace(decay=2, mode="a"), "kept": []}
        with pytest.raises(Stopped) as stopped:
            execute(text, names)
        return stopped.value.args[0]

    return later


def used_at(line):
    return line and f"the code at train.py:{line} is still to run, and uses it"


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("abs(cfg.decay)\nstop()", None),
        ("stop()\nabs(cfg.decay)\nabs(cfg.decay)", 2),
        ("for _ in 'ab':\n    abs(cfg.decay)\n    stop()", 2),
        ("if cfg.decay:\n    stop()", None),
        ("try:\n    stop()\nexcept KeyError:\n    abs(cfg.decay)", 4),
        ("def end(): abs(cfg.decay)\nstop()", None),
        ("def end(): abs(cfg.decay)\nstop()\nend()", 1),
        pytest.param("def train():\n    abs(cfg.decay)\n    stop()\ntrain()", None, marks=NEEDS_3_11),
        ("def train(rate): stop()\ntrain(abs(cfg.decay))", None),
        ("def end(): abs(cfg.decay)\nkept.append(end)\nstop()", 1),
        ("def rows():\n    yield\n    abs(cfg.decay)\nstream = rows()\nstop()", 3),
        ("class A:\n    def on_end(self): abs(cfg.decay)\nhook = A()\nstop()", 2),
        ("class A:\n    def on_end(self): abs(cfg.decay)\nstop()", None),
        ("class A:\n    def build(self): abs(cfg.decay)\na = A()\na.build()\nstop()", None),
    ],
)
def test_only_code_that_can_still_run_counts(later, text, line):
    assert later(text).acts == used_at(line)


@pytest.mark.parametrize(
    ("holders", "text", "line"),
    [
        (IN_A_CONFIG, "rate = cfg.decay", None),
        (IN_A_CONFIG, "rate = cfg.decay * 2\nscale(rate)", 3),
        (IN_A_CONFIG, "if (rate := cfg.decay) > 1: scale()", 2),
        (IN_A_CONFIG, "(rate := cfg.decay)", None),
        (IN_A_CONFIG, "model.rate = cfg.decay", 2),
        (IN_A_CONFIG, "cfg.decay = 1", None),
        (IN_A_CONFIG, "cfg.decay += 1", 2),
        (IN_A_CONFIG, "cfg.decay()", 2),
        (IN_A_CONFIG, "scale(rate=1 if other else cfg.decay)", 2),
        (IN_A_CONFIG, "print(1 if cfg.decay else 2)", 2),
        (IN_A_CONFIG, "scale(getattr(cfg, 'decay'))", 2),
        (IN_A_CONFIG, "scale(cfg.other, getattr(cfg, 'other'))", None),
        (IN_A_CONFIG, "scale(cfg)", 2),
        (IN_A_CONFIG, "scale(**vars(cfg))", 2),
        (IN_A_CONFIG, "scale(cfg.__dict__)", 2),
        (IN_A_CONFIG, "def own(given): given.other\nown(cfg)", None),
        (IN_A_CONFIG, "def own(given):\n    scale(given)\nown(given=cfg)", 3),
        (IN_A_CONFIG, "def own(given): pass\nown(cfg.decay)", 3),
        (IN_A_CONFIG, "def own(**given): pass\nown(**cfg)", 3),
        (IN_A_CONFIG, "torch.save(cfg.decay)", 2),
        (IN_A_DICT, "scale(cfg['decay'])", 2),
        (IN_A_DICT, "scale(cfg['other'], cfg.get('other'), other.decay)", None),
        (IN_A_DICT, "scale(cfg[name])", 2),
        (IN_A_DICT, "scale(cfg.values())", 2),
        (IN_AN_OBJECT, "scale(cfg, [cfg], **cfg)", None),
        (IN_AN_OBJECT, "scale(vars(cfg))", 2),
    ],
)
def test_what_counts_as_a_use(later, holders, text, line):
    assert later("stop()\n" + text, holders).acts == used_at(line)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("cfg.other", "same"),
        ("print(cfg.decay)", "repeats"),
        ("log.info(f'{round(cfg.decay)}')", "repeats"),
        ("print(f'{loss:.{cfg.decay}f}')", "differs"),
        ("print(cfg)", "lists"),
        ("json.dump(vars(cfg), file)", "lists"),
        ("print({'rate': cfg.decay})", "lists"),
        ("print(cfg.to_dict())", "lists"),
        ("model.save_pretrained(f'out/{cfg.decay}')", "repeats"),
    ],
)
def test_printing_and_saving_are_no_use(later, text, shown):
    found = later("stop()\n" + text)
    assert (found.acts, found.text) == (None, shown)


def test_the_header_of_a_running_loop_is_under_way(later):
    found = later("for _ in range(cfg.decay):\n    stop()")
    assert found.under_way == found.by_key == "the code at train.py:1, which uses it, is under way"


@pytest.mark.parametrize(("source", "line"), [("yaml.safe_load(file)", 2), ("other", None)])
def test_a_key_that_nothing_holds_acts_if_its_file_is_loaded_again(later, source, line):
    assert later(f"stop()\nscale({source}['decay'])", []).by_key == used_at(line)


@pytest.mark.parametrize(
    ("text", "doubt"),
    [
        ("eval(text)", "the code at train.py:2 is still to run, and cannot be followed"),
        ("subprocess.run(command)", "the code at train.py:2 is still to run, and cannot be followed"),
        ("import not_yet_imported", "the code that train.py:2 imports is still to run"),
        ("import json; model.eval()", None),
    ],
)
def test_code_that_cannot_be_followed_is_a_doubt(later, text, doubt):
    assert later("stop()\n" + text).doubt == doubt


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("if cfg.mode == 'b': scale(cfg.decay)", None),
        ("if cfg.mode == 'a': scale(cfg.decay)", 2),
        ("scale(cfg.decay if not cfg.mode or other else 1)", 2),
        ("scale(cfg.decay if other and cfg.mode in ('b', 'c') else 1)", None),
        ("def end():\n    if cfg.mode: return\n    scale(cfg.decay)\nend()", None),
        ("cfg.mode = 'b'\nif cfg.mode == 'b': scale(cfg.decay)", 3),
        ("setattr(a, b, c)\nif cfg.mode == 'b': scale(cfg.decay)", 3),
    ],
)
def test_another_key_switches_a_branch_off(later, text, line):
    assert later("stop()\n" + text, fixed={"mode": "a"}).acts == used_at(line)


@pytest.mark.parametrize(
    ("text", "saved"),
    [
        ("torch.save(ema.module.state_dict(), path)", True),
        ("best = ema if other else model\nbest.save_pretrained(path)", True),
        ("torch.save({'weights': ema}, path)", True),
        ("torch.save(ema(inputs), path)", False),
        ("ema.load_state_dict(weights)", False),
    ],
)
def test_whether_a_model_is_still_to_be_saved(later, text, saved):
    assert later("stop()\n" + text).is_saved is saved
