"""A value is the user's if the user's code passed it, whatever a library puts in between."""

import pytest

pytest.importorskip("torch")

import pickle
from pathlib import Path

import lab
import transformers

from asrun.capture import config_objects
from runs import errors

LIBRARY = """
import functools, transformers

class Config(transformers.TrainingArguments):
    def __init__(self, weight_decay=0.25, seed=3407, **options):
        super().__init__(weight_decay=weight_decay, seed=seed, **QUICK | options)

def _noting(config, key, new):
    transformers.TrainingArguments.__setattr__(config, key, new)

Config.__setattr__ = _noting

def build(lr=0.5, max_steps=3, warmup_steps=1, **options):
    return Config(learning_rate=lr, max_steps=max_steps, warmup_steps=warmup_steps, **options)

@functools.wraps(build)
def decorated(*args, **options):
    return build(*args, **options)

def from_dict(values):
    return Config(**values)

def tune(config, **options):
    config.max_grad_norm = 0.5
    for key, new in options.items():
        setattr(config, key, new)
    return config

def drop_warmup(config):
    config.warmup_steps = 0
    return config
"""
SHORT = {"max_steps": 4, "seed": 1}


class Library:
    """An installed library with a config class of its own, and functions that build and change one."""

    def __init__(self):
        vars(self).update(__name__="stack", QUICK=lab.QUICK)
        exec(compile(LIBRARY, "/env/site-packages/stack.py", "exec"), vars(self))


def origins(make):
    """The values of the config that `make` returns, split into the user's and the others."""

    def script():
        requests = config_objects.requests_of(make(Library()))
        split = [
            {r.name: r.value for r in requests if r.origin == origin} for origin in ("captured", "default")
        ]
        Path("seen").write_bytes(pickle.dumps([split[0], {k: repr(v) for k, v in split[1].items()}]))

    assert lab.forked(lab.as_a_script, script, {}) == [0]
    return pickle.loads(Path("seen").read_bytes())


def assigned(library):
    config = library.Config()
    config.max_steps = 5
    setattr(config, "adam_beta1", 0.8)  # noqa: B010
    return config


def own_subclass(library):
    class Own(library.Config):
        def __init__(self):
            super().__init__(adam_beta1=0.8)

    return Own()


@pytest.mark.parametrize(
    ("make", "users"),
    [
        (lambda library: library.Config(max_steps=5, adam_beta1=0.9), {"max_steps": 5, "adam_beta1": 0.9}),
        (assigned, {"max_steps": 5, "adam_beta1": 0.8}),
        (own_subclass, {"adam_beta1": 0.8}),
        (lambda library: library.build(), {}),
        (lambda library: library.build(0.01, max_steps=3), {"learning_rate": 0.01, "max_steps": 3}),
        (lambda library: library.build(**SHORT), SHORT),
        (
            lambda library: library.decorated(lr=0.01, warmup_steps=1),
            {"learning_rate": 0.01, "warmup_steps": 1},
        ),
        (lambda library: library.from_dict({"max_steps": 4}), {"max_steps": 4}),
        (lambda library: library.tune(library.Config(), max_steps=4), {"max_steps": 4}),
    ],
)
def test_only_what_the_user_passed_is_theirs(here, make, users):
    assert origins(make)[0] == users


def test_what_a_library_fills_in_is_the_default_that_is_checked(here):
    users, defaults = origins(lambda library: library.tune(library.Config()))
    assert users == {}
    assert [defaults[name] for name in ("weight_decay", "seed", "max_grad_norm")] == ["0.25", "3407", "0.5"]


def test_a_setter_of_the_config_sets_for_the_user(here):
    users, _ = origins(lambda library: library.Config(adam_beta1=0.5).set_optimizer(beta1=0.8))
    assert users["adam_beta1"] == 0.8


@pytest.mark.parametrize("broken", [False, True])
def test_a_library_that_overrides_the_users_value_is_caught(bench, broken):
    def script():
        library = Library()
        config = library.Config(warmup_steps=4)
        config = library.drop_warmup(config) if broken else config
        run = transformers.Trainer(lab.model(), config, lab.loader().collate_fn, lab.rows())
        run.train()
        run.model.save_pretrained("out")

    report = lab.record(script)
    (warmup,) = (field for field in report.fields if field.name == "warmup_steps")
    assert (warmup.origin, warmup.verdict) == ("captured", "contradicted" if broken else "confirmed")
    assert broken or not errors(report)
