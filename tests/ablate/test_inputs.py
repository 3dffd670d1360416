"""The results of experiments stand only while the files that the command reads are as they were."""

from pathlib import Path

import pytest

pytest.importorskip("torch")

from trying import ablate, write

pytestmark = pytest.mark.slow
READS_LATE = """
import sys
for number in range(2500):  # As the imports of a few libraries do.
    try:
        open(f"{sys.prefix}/lib/site-packages/module_{number}.pyc")
    except OSError:
        pass
train(float(sys.argv[1].partition("=")[2]), noise=lambda: float(open("offset.txt").read()))
"""


def test_a_file_that_is_read_after_many_imports_is_an_input(here):
    write(here, READS_LATE)
    Path("offset.txt").write_text("1")
    ablate(here, "train.py weight=2", "--steps=2")
    assert "the earlier results stand" in ablate(here, "train.py weight=2", "--steps=2")["said"]

    Path("offset.txt").write_text("2.5")
    assert "the earlier results stand" not in ablate(here, "train.py weight=2", "--steps=2")["said"]


def test_the_last_file_of_a_large_folder_is_an_input(here):
    write(here, 'import sys\ntrain(float(sys.argv[1].partition("=")[2]))')
    Path("pictures").mkdir()
    for number in range(250):
        Path(f"pictures/{number:03}.png").write_text("a")
    words = "train.py weight=2 folder=pictures", "--steps=2", "--key=weight"
    ablate(here, *words)
    assert "the earlier results stand" in ablate(here, *words)["said"]

    Path("pictures/249.png").write_text("another")
    assert "the earlier results stand" not in ablate(here, *words)["said"]
