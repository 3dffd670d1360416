"""Keyword arguments against the installed signature, and capabilities against the installed class."""

import dataclasses
import sys
import venv
from pathlib import Path
from typing import Annotated

import pytest

import asrun
from asrun import checks
from small_runs import field_of, pairs, said, start

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


@dataclasses.dataclass
class Arguments:
    learning_rate: float = 1e-3
    warmup_steps: float = 0


def lenient(output_dir, /, epochs=1, **options):
    return Arguments(**options)


def judged(value, check):
    run = start()
    run.configure("asked", value, check)
    return run.save()


def test_a_value_in_range_whose_parameter_was_removed_is_caught_before_the_call(capsys):
    run = start()
    run.configure("arguments", {"learning_rate": 1e-4, "warmup_ratio": 0.1}, checks.accepted_by(Arguments))
    assert "has no parameter warmup_ratio (nearest: warmup_steps)" in capsys.readouterr().err
    with pytest.raises(asrun.Failed, match="warmup_ratio"):
        run.preflight(check=True)
    assert pairs(run.save(), "arguments") == {"signature": "contradicted"}


def test_arguments_that_the_signature_names_are_confirmed(capsys):
    run = start()
    run.configure("arguments", {"learning_rate": 1e-4, "warmup_steps": 0.1}, checks.accepted_by(Arguments))
    assert run.preflight(check=True).ok
    assert run.save().ok
    assert pairs(asrun.verify("out"), "arguments") == {"signature": "confirmed"}
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("keys", "targets", "named", "verdict"),
    [
        (["epochs"], [lenient], False, "inert"),
        (["epoch"], [lenient], False, "inert"),
        (["epochs"], [lenient], True, "confirmed"),
        (["epoch"], [lenient], True, "contradicted"),
        (["output_dir"], [lenient], True, "contradicted"),
        (["epochs", "learning_rate"], [lenient, Arguments], False, "confirmed"),
        (["epochs", "warmup_ratio"], [lenient, Arguments], False, "contradicted"),
        (["x"], ["no_such_module:f"], False, "unobserved"),
        ([], [Arguments], False, "unobserved"),
    ],
)
def test_kwargs_that_swallow_anything_are_inert(keys, targets, named, verdict):
    report = judged(dict.fromkeys(keys, 1), checks.accepted_by(*targets, named=named))
    assert (field_of(report, "asked").verdict, report.ok) == (verdict, verdict == "confirmed")


def test_a_swallowed_name_is_told_with_its_nearest():
    message = said(judged({"epoch": 3}, checks.accepted_by(lenient)))
    assert "no parameter epoch (nearest: epochs), and takes it into **options" in message


def test_the_evidence_follows_a_check_into_a_typed_config_and_an_any_of():
    class Launch(asrun.Config):
        arguments: Annotated[dict, checks.any_of(checks.accepted_by(Arguments))]

    run = start(config=Launch(arguments={"warmup_steps": 1}))
    assert pairs(run.save(), "arguments") == {"signature": "confirmed"}


MIXINS = """
import abc, typing
print("an engine greets whoever imports it")
class Experts:
    def expert_mapping(self): return {}
class Stub:
    def expert_mapping(self): raise NotImplementedError("no adapters")
class Abstract(abc.ABC):
    @abc.abstractmethod
    def expert_mapping(self): ...
class Promise(typing.Protocol):
    def expert_mapping(self): "Says what it would do."
class Anything(type):
    def __getattr__(cls, name): return print
"""
MODELS = """
from engine_mixins import *
class Inherits(Experts): pass
class Neighbour:
    def expert_mapping(self): return {}
class Lacks:
    "Its file has expert_mapping three times."
class Disabled(Experts): expert_mapping = None
class Raises(Stub, Experts): pass
class Unfinished(Abstract): pass
class Promises(Promise): pass
class MakesItUp(metaclass=Anything): pass
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """An interpreter that has the engine, and no asrun."""
    home = tmp_path_factory.mktemp("server")
    venv.create(home, symlinks=True)
    packages = next(home.glob("lib/*/site-packages"))
    (packages / "engine_mixins.py").write_text(MIXINS)
    (packages / "engine_models.py").write_text(MODELS)
    return home / "bin/python"


def test_an_inherited_method_is_found_though_the_class_never_spells_it(server):
    report = judged("expert_mapping", checks.provided_by("engine_models:Inherits", python=server))
    assert report.ok
    assert field_of(report, "asked").pairs[0].observed == "Inherits has expert_mapping from Experts"


@pytest.mark.parametrize(
    ("kind", "why"),
    [
        ("Lacks", "looked in Lacks, object"),
        ("Disabled", "it is None in Disabled"),
        ("Raises", "it only raises in Stub"),
        ("Unfinished", "it is abstract in Abstract"),
        ("Promises", "a protocol's stub in Promise"),
        ("MakesItUp", "does not provide expert_mapping"),
    ],
)
def test_a_method_that_a_search_of_the_file_would_find_is_missing(server, kind, why):
    report = judged("expert_mapping", checks.provided_by(f"engine_models:{kind}", python=server))
    assert pairs(report, "asked") == {"capability": "contradicted"}
    assert why in said(report)


def test_the_training_interpreter_does_not_answer_for_the_servers():
    Path("dies.py").write_text("import os; os._exit(3)")
    for target, python, why in [
        ("engine_models:Inherits", sys.executable, "No module named 'engine_models'"),
        ("engine_models:Inherits", "./absent/python", "No such file"),
        ("dies:Model", sys.executable, "ended with status 3"),
    ]:
        report = judged("expert_mapping", checks.provided_by(target, python=python))
        assert pairs(report, "asked") == {"capability": "unobserved"}
        assert why in said(report)
