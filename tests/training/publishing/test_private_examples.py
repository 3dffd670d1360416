"""Nothing in a record lets a reader try out guesses at an example."""

import pytest

pytest.importorskip("transformers")

import shutil
import sys
from pathlib import Path

import lab
import programs

import asrun
from asrun.recorder import secret
from runs import MANIFEST, call, pairs, published

pytestmark = pytest.mark.slow


def test_two_records_of_the_same_examples_have_no_digest_in_common(bench):
    """Whoever guesses an example could otherwise record it, and look its digest up."""

    def digests():
        shutil.rmtree("out", ignore_errors=True)
        parts = {"eval_dataset": {"first": lab.rows(2, seed=1), "second": lab.rows(2, seed=2)}}
        lab.record(lambda: lab.finish(lab.trainer(parts=parts, eval_strategy="steps", eval_steps=8)))
        sets = [each[part] for each in published("probe.evaluation") for part in ("digest", "named")]
        return {*sets, *(digest for each in published("probe.samples") for digest in each["rows"])}

    first = digests()
    assert len(first) == 32 + 4
    assert first.isdisjoint(digests())


def stopped_midway(status):
    import transformers

    class Stop(transformers.TrainerCallback):
        def on_save(self, _args, _state, control, **_):
            control.should_training_stop = True
            if status:
                raise MemoryError

    options = {"save_strategy": "steps", "save_steps": 4}
    lab.record(lambda: lab.trainer(parts={"callbacks": [Stop()]}, **options).train(), status=status)


@pytest.mark.parametrize(
    ("status", "is_elsewhere", "restarts", "verdict"),
    [
        (0, False, False, "confirmed"),
        (0, False, True, "contradicted"),
        (1, True, False, "confirmed"),
        (1, True, True, "contradicted"),
        (0, True, True, "unobserved"),
    ],
)
def test_a_resume_is_compared_on_another_machine_unless_the_launch_was_sealed(
    bench, monkeypatch, status, is_elsewhere, restarts, verdict
):
    def resume():
        trainer = lab.trainer()
        if restarts:
            sys.modules["transformers.trainer"].skip_first_batches = lambda loader, *_: loader
        lab.finish(trainer, resume_from_checkpoint=True)

    secret.users_secret.cache_clear()
    stopped_midway(status)
    if is_elsewhere:
        monkeypatch.setenv("XDG_STATE_HOME", str(bench / "another machine"))
    assert pairs(lab.record(resume), "resume_from_checkpoint")["resume_continues"] == verdict


def test_an_experiment_publishes_no_digest_of_a_batch(here):
    programs.write(
        """
        import sys
        scale = float(sys.argv[1].partition("=")[2])
        train(batches=torch.utils.data.DataLoader(torch.arange(12.0).reshape(3, 4) * scale))
        """
    )
    for command in ("ablate", "run"):
        call(here, *MANIFEST, command, "--dir=out", "--", sys.executable, "train.py", "scale=2", status=None)
    readings = [r for each in published("probe.experiment") for t in each["trials"] for r in t["readings"]]
    assert {word for each in readings for word in each["unchanged"] + each["changed"]} == {"0", "1"}


def test_a_password_that_only_the_parser_names_stays_out_of_the_command(here):
    programs.write(
        """
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("-w", "--db_password")
        parser.add_argument("--mode")
        parser.parse_args()
        train()
        """
    )
    call(here, *MANIFEST, "run", sys.executable, "train.py", "-w", "swordfish", "--mode", "careful")
    assert asrun.verify("out").launches[0].identity.command[1:] == [
        "train.py",
        "-w",
        "<redacted>",
        "--mode",
        "careful",
    ]
    assert not any("swordfish" in path.read_text() for path in Path("out/provenance").rglob("*.json*"))
