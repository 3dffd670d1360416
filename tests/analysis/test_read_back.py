"""Where the value that a script passes to `configure` or `observe` came from."""

import argparse
import sys

import pytest

from asrun.analysis.read_back import callsite


@pytest.fixture
def sites(execute):
    """Return a function that runs a script, and lists the call site of each `configure` and `observe`."""

    def sites(text):
        found = []

        def configure(name, value):
            found.append(callsite.configuring(sys._getframe(1), "configure", 1, name))

        def configure_all(config):
            found.append(callsite.configuring(sys._getframe(1), "configure_all", 0))

        def observe(name, value):
            found.append(callsite.observing(sys._getframe(1), name))

        names = {"configure": configure, "configure_all": configure_all, "observe": observe}
        names |= {"knobs": {"lr": 0.1}, "flags": argparse.Namespace(lr=0.1), "measure": lambda *_: 0.1}
        callsite.forget()
        execute(text, names)
        callsite.forget()
        return found

    return sites


@pytest.mark.parametrize(
    ("text", "expression"),
    [
        ("configure('lr', 0.1)", None),
        ("configure('lr', knobs['lr'])", "knobs.lr"),
        ("configure('lr', value=float(knobs.get('lr')))", "knobs.lr"),
        ("rate = measure()\nalias = rate\nconfigure('lr', alias)", "rate (line 1)"),
        ("for name, value in knobs.items(): configure(name, value)", "knobs.lr"),
        ("configure('lr', knobs['lr'] * 2)", "(knobs['lr'] * 2)"),
        ("configure('lr', measure('a secret', 3))", "(measure(..., 3))"),
        ("measure(1); configure('lr', knobs['lr']); measure(2)", "knobs.lr"),
        ("configure_all(dict(vars(flags)))", "flags"),
    ],
)
def test_the_expression_that_was_configured(sites, text, expression):
    assert sites(text)[-1].expression == expression


@pytest.mark.parametrize(
    "text",
    [
        "observe('lr', knobs['lr'])",
        "observe('lr', dict(knobs).copy().pop('lr'))",
        "observe('lr', round(knobs['lr'], 3))",
        "observe('lr', float(str(knobs['lr'])))",
        "observe('lr', knobs['lr'] if measure() else 0.5)",
        "observe('lr', (knobs | {'other': measure()})['lr'])",
        "first, second = measure(), knobs['lr']\nobserve('lr', second)",
        "for pair in sorted(knobs.items()): observe(*pair)",
        "for name, value in zip(knobs, knobs.values()): observe(name, value)",
        "rate = measure()\nrate = knobs['lr']\nobserve('lr', rate)",
        "row = {}\nrow.update(lr=knobs['lr'])\nobserve('lr', row['lr'])",
        "def setting(name): return knobs[name]\nobserve('lr', setting('lr'))",
        "def keep():\n    global rate\n    rate = knobs['lr']\nkeep()\nobserve('lr', rate)",
    ],
)
def test_a_copy_of_the_configured_value_has_its_expression(sites, text):
    assert sites("configure('lr', knobs['lr'])\n" + text)[-1].expression == "knobs.lr"


@pytest.mark.parametrize(
    ("text", "expression"),
    [
        ("observe('lr', measure(knobs['lr']))", "(measure(knobs['lr']))"),
        ("observe('lr', knobs['lr'] * measure())", "(knobs['lr'] * measure())"),
        ("observe('lr', repr(knobs['lr']))", "(repr(knobs['lr']))"),
        ("rate = knobs['lr']\nrate = measure()\nobserve('lr', rate)", "rate (line 3)"),
        ("rate = measure()\nif not rate: rate = knobs['lr']\nobserve('lr', rate)", "rate (line 3)"),
        ("rate = knobs['lr']\nfor _ in 'a':\n    observe('lr', rate)\n    rate = measure()", "rate (line 2)"),
        ("row = dict(knobs)\nrow['lr'] = measure()\nobserve('lr', row['lr'])", "row.lr"),
        ("knobs = {'lr': measure()}\nobserve('lr', 0.1)", None),
    ],
)
def test_a_value_with_another_source_has_its_own_expression(sites, text, expression):
    assert sites("configure('lr', knobs['lr'])\n" + text)[-1].expression == expression


@pytest.mark.parametrize(
    ("text", "config"),
    [
        ("observe('lr', flags.lr)", "Namespace"),
        ("observe('lr', getattr(flags, 'lr'))", "Namespace"),
        ("cfg = knobs\nobserve('lr', cfg['lr'])", "config"),
        ("configure_all(knobs)\nobserve('lr', knobs['lr'])", "config"),
        ("observe('lr', knobs['lr'])", None),
    ],
)
def test_a_config_is_known_by_its_type_its_name_or_its_use(sites, text, config):
    assert sites(text)[-1].config == config


def test_a_helper_is_followed_into_each_of_its_callers(sites):
    text = """
        def log(name, value): observe(name, value)
        def log_all(**values):
            for name, value in values.items(): log(name, value)
        log("lr", flags.lr)
        log("lr", measure())
        log_all(lr=flags.lr)
    """
    found = [(site.where, site.config, site.callers) for site in sites(text)]
    assert found == [("train.py:1", "Namespace", 1), ("train.py:1", None, 1), ("train.py:1", "Namespace", 2)]


def test_code_with_no_source_has_only_a_place(sites):
    assert sites("exec(\"observe('lr', flags.lr)\")") == [("<string>:1", None, None, 0)]
