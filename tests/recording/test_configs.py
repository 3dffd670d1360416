import argparse
import dataclasses
import json
from pathlib import Path
from typing import Annotated

import msgspec
import pydantic
import pytest
from omegaconf import OmegaConf

import asrun
from asrun import checks
from runs import errors, verdicts, warnings


@dataclasses.dataclass
class Inner:
    depth: int = 2


@dataclasses.dataclass
class Dataclass:
    rate: float = 0.5
    net: Inner = dataclasses.field(default_factory=Inner)


class Model(pydantic.BaseModel):
    rate: float = 0.5
    net: Inner = Inner()


class Struct(msgspec.Struct):
    rate: float = 0.5
    net: Inner = msgspec.field(default_factory=Inner)


def written(name, text):
    Path(name).write_text(text)
    return Path(name)


@pytest.mark.parametrize(
    "make",
    [
        lambda: {"rate": 0.5, "net": {"depth": 2}},
        lambda: argparse.Namespace(rate=0.5, net=argparse.Namespace(depth=2)),
        Dataclass,
        Model,
        Struct,
        lambda: OmegaConf.create({"rate": 0.5, "net": {"depth": "${oc.decode:'2'}"}}),
        lambda: written("c.yaml", "rate: 0.5\nnet:\n  depth: 2\n"),
        lambda: str(written("c.json", '{"rate": 0.5, "net": {"depth": 2}}')),
        lambda: written("c.toml", "rate = 0.5\n[net]\ndepth = 2\n"),
    ],
)
def test_every_form_of_config_gives_the_same_fields(here, make):
    report = asrun.start("out", config=make()).save()
    assert {f.name: f.asked for f in report.fields if f.origin == "declared"} == {"rate": 0.5, "net.depth": 2}
    assert errors(report) == [("unpaired", "rate"), ("unpaired", "net.depth")]


def test_what_is_no_config_is_refused_with_the_cause(run):
    with pytest.raises(asrun.CannotJudge, match="not int"):
        run.configure_all(3)
    with pytest.raises(asrun.CannotJudge, match="No such file"):
        run.configure_all("absent.yaml")


def test_a_key_that_names_a_file_stands_for_its_content(run):
    Path("prompt.txt").write_text("hello")
    run.configure_all({"prompt": "prompt.txt"})
    assert run.save().fields[0].asked["$content"]["size"] == 5


class Data(asrun.Config):
    rows: Annotated[int, checks.count()] = 3


class Typed(asrun.Config):
    rate: Annotated[float, checks.close(where="step"), pydantic.Field(gt=0)]
    name: Annotated[str, asrun.waive("a label")] = "try-2"
    data: Data = Data()


def test_a_typed_config_carries_its_pairs(here):
    run = asrun.start("out", config=Typed(rate=0.1))
    asrun.observe("data.rows", 3)
    with run.step():
        asrun.observe("rate", 0.2)
    found = verdicts(run.save())
    assert (found["rate"], found["name"], found["data.rows"]) == ("contradicted", "waived", "confirmed")


def test_a_field_with_neither_pair_nor_waiver_is_refused_when_the_class_is_defined():
    with pytest.raises(TypeError, match="neither a pair nor a waiver: dropout"):

        class Forgetful(Typed):
            dropout: float = 0.1


@pytest.mark.parametrize(("rate", "status"), [(1e-3, "pass"), (2e-5, "fail")])
def test_the_one_call_form_pairs_what_it_knows_with_the_artifacts(here, rate, status):
    log = [{"step": n, "loss": 2 - n / 20, "learning_rate": 1e-3 * (21 - n) / 20} for n in range(1, 21)]
    Path("out").mkdir()
    Path("out/trainer_state.json").write_text(
        json.dumps({"global_step": 20, "max_steps": 20, "log_history": log})
    )
    report = asrun.save("out", config={"learning_rate": rate, "lr_scheduler_type": "linear", "my_own": 1})
    assert report.status == status
    assert report.launches[0].identity.sampled == "save"
    assert verdicts(report)["code.commit"] == "unobserved"
    assert ["my_own"] in [warning.fields for warning in warnings(report)]


def test_a_failed_verdict_raises_only_when_asked_and_after_the_save(run):
    run.configure("dropout", 0.1)
    with pytest.raises(asrun.Failed, match="dropout") as raised:
        run.save(check=True)
    assert raised.value.report.manifest_digest == asrun.verify("out").manifest_digest
