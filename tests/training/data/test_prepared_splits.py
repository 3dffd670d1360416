"""A training is held against the sources of the splits that it read, however those came to be."""

import pytest

pytest.importorskip("torch")

import sys
import time
from pathlib import Path

import lab
import small_loop

from runs import MANIFEST, call, errors

PREPARE = """
import sys
from pathlib import Path

Path("prepared").mkdir(exist_ok=True)
index = Path("prepared/index.txt")
for word in sys.argv[1:]:
    name, source = word.split("=")
    Path(f"prepared/{name}.txt").write_text(Path(source).read_text().upper())
    index.write_text((index.read_text() if index.exists() else "") + name)
"""
STALE = [("prepared_stamp", "train_data")]


def prepare(*words):
    Path("prepare.py").write_text(PREPARE)
    call(Path.cwd(), *MANIFEST, "run", "--dir=prepared", sys.executable, "prepare.py", *words)


def errors_of_a_training():
    def script():
        Path("prepared/train.txt").read_text()
        small_loop.train(*small_loop.parts())

    time.sleep(0.05)  # A file's time is coarse, and an edit must be seen to precede the launch.
    return errors(lab.record(script))


@pytest.mark.parametrize(
    "commands",
    [
        ["train=a.txt", "val=b.txt"],
        ["val=b.txt", "train=a.txt"],
        ["train=a.txt val=b.txt", "train=prepared/train.txt"],
        ["train=a.txt", "train=prepared/train.txt"],
    ],
    ids=["first", "second", "one of two in place", "in place"],
)
def test_a_changed_source_fails_until_the_split_is_made_again(bench, commands):
    Path("a.txt").write_text("one")
    Path("b.txt").write_text("two")
    for words in commands:
        prepare(*words.split())
    assert errors_of_a_training() == []

    Path("a.txt").write_text("changed")
    assert errors_of_a_training() == STALE

    prepare("train=a.txt")
    assert errors_of_a_training() == []
