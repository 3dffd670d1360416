"""What makes an instrument another one."""

import functools
import itertools
import runpy
from pathlib import Path

import pytest

from asrun.measurements.instruments import identify

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

SCORER = """
import re
WORDS = ["sorry"]
pattern = re.compile("cannot")
seen = []
def normal(text): return text.lower()
def make(least):
    def score(text, weight=1):
        seen.append(text)
        return weight * (len(text) > least and normal(text) in WORDS and not pattern.match(text))
    return score
class Judge:
    def __init__(self, cut): self.cut = cut
    def __call__(self, text): return len(text) > self.cut
score, judge = make(3), Judge(5)
"""
_numbers = itertools.count()


def loaded(source):
    (path := Path(f"scorer{next(_numbers)}.py")).write_text(source)
    return runpy.run_path(str(path), run_name="__main__")


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("score", '"sorry"', '"sorry", "no"'),
        ("score", '"cannot"', '"can"'),
        ("score", "text.lower()", "text.strip()"),
        ("score", "make(3)", "make(4)"),
        ("score", "weight=1", "weight=2"),
        ("judge", "Judge(5)", "Judge(6)"),
        ("judge", "> self.cut", ">= self.cut"),
    ],
)
def test_an_edit_that_the_instrument_reaches_changes_its_digest(name, old, new):
    first, edited = identify(loaded(SCORER)[name]), identify(loaded(SCORER.replace(old, new))[name])
    assert first.name == edited.name
    assert first.sha256 != edited.sha256


def test_use_another_file_and_unrelated_edits_do_not():
    used = loaded("# A comment.\n" + SCORER.replace("Judge(5)", "Judge(6)"))["score"]
    used("Sorry")
    assert identify(used) == identify(loaded(SCORER)["score"])


def test_lambdas_on_one_line_and_partials_are_told_apart():
    instruments = [
        lambda x: x > 1,
        lambda x: x > 2,
        *(functools.partial(round, ndigits=n) for n in (1, 2)),
        len,
    ]
    assert len({identify(instrument).sha256 for instrument in instruments}) == len(instruments)
