"""A record is judged by the version of each check that it names."""

import importlib
import pkgutil
import sys

import pytest

import asrun
from asrun import checks
from asrun_verify import checks as registry
from asrun_verify import topics
from runs import ROOT, edit_manifest, verdicts

PLUGIN = """
from asrun.checks import Check, Outcome

class Loose(Check[list], frozen=True):
    id = "acme.widths"
    rules_out = cannot_see = next_step = "See the manual."

    def gather(self, sources):
        return [seen.value for seen in sources.observations()]

    def judge(self, request, evidence):
        return Outcome(request in evidence, str(evidence))

class Strict(Loose, frozen=True):
    version = 2

    def judge(self, request, evidence):
        return Outcome({request} == set(evidence), str(evidence))

BOTH = [Loose, Strict]
"""


@pytest.fixture
def second_equal(monkeypatch):
    """A later release, in which `equal` has a second version that rejects everything."""

    class Second(checks.equal, frozen=True):
        version = 2

        def judge(self, request, evidence):
            return checks.Outcome(False, "the second version")

    monkeypatch.setitem(registry.versions("equal"), 2, Second)
    return Second


def test_an_old_record_is_judged_by_the_old_version(second_equal):
    assert registry.find("equal") is second_equal
    assert verdicts(asrun.verify(ROOT / "fixtures/format-1/by-hand"))["chat_template"] == "confirmed"


def test_a_new_record_is_judged_by_the_new_version(second_equal, run):
    for name, check in {"old": checks.equal, "new": second_equal}.items():
        run.configure(name, "a", check(where="anywhere"))
        asrun.observe(name, "a")
    found = verdicts(run.save())
    assert (found["old"], found["new"]) == ("confirmed", "contradicted")


def test_a_version_from_a_later_release_is_unobserved(run):
    run.configure("rows", 3, checks.count())
    asrun.observe("rows", 3)
    run.save()

    def bump(document):
        (rows,) = [field for field in document["fields"] if field["name"] == "rows"]
        rows["pairing"]["checks"][0]["version"] = 9

    edit_manifest("out", bump)
    (field,) = [field for field in asrun.verify("out").fields if field.name == "rows"]
    assert field.verdict == "unobserved"
    assert (
        field.pairs[0].observed
        == "version 9 of the check 'count' is not one that this asrun knows (known: 1)"
    )


def test_another_package_can_keep_its_old_versions(run, here, monkeypatch):
    (here / "acme_widths.py").write_text(PLUGIN)
    (here / "acme-2.dist-info").mkdir()
    (here / "acme-2.dist-info/METADATA").write_text("Name: acme\nVersion: 2\n")
    (here / "acme-2.dist-info/entry_points.txt").write_text(
        "[asrun.checks]\nacme.widths = acme_widths:BOTH\n"
    )
    monkeypatch.syspath_prepend(here)
    monkeypatch.delitem(sys.modules, "acme_widths", raising=False)
    from acme_widths import Loose, Strict

    for name, check in {"old": Loose, "new": Strict}.items():
        run.configure(name, 8, check())
        for width in (8, 20):
            asrun.observe(name, width)
    found = verdicts(run.save())
    assert (found["old"], found["new"]) == ("confirmed", "contradicted")


def test_the_index_lists_every_check_under_the_module_that_defines_it():
    modules = pkgutil.walk_packages(topics.__path__, "asrun_verify.topics.")
    members = (each for module in modules for each in vars(importlib.import_module(module.name)).values())
    defined = {each for each in members if isinstance(each, type) and issubclass(each, checks.Check)}
    assert {each for each in defined if "id" in vars(each)} - set(registry.built_in()) == set()
