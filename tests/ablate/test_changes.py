"""One value is changed where it was typed, and nothing else is."""

import pytest

from asrun.ablate.changes import files, words
from asrun.ablate.changes.values import others_of
from asrun.ablate.messages import Key
from asrun_schema.manifest import Field, Source, Unpaired


def key(name, value, **more):
    return Key(Field(name, None, "captured", Source("here"), Unpaired()), value, **more)


@pytest.mark.parametrize(
    ("name", "before", "value", "after"),
    [
        ("a.yaml", "w: 1\nloss:\n  w: 1  # why\n", 2e-5, "w: 1\nloss:\n  w: 2.0e-05 # why\n"),
        ("a.yaml", "loss:\r\n  w:\r\n    - 1\r\n    - 2\r\nb: 1\r\n", [3], "loss:\r\n  w: [3] \r\nb: 1\r\n"),
        ("a.yaml", "loss: {w: &w 1, b: *w}", 2, "loss: {w: &w 2 , b: *w}"),
        ("a.json", '{"w": 1, "loss": {"w": "a, b"}}', "c", '{"w": 1, "loss": {"w": "c" }}'),
        ("a.toml", "w = true\n[loss]\nw = true\n", False, "w = true\n[loss]\nw = false \n"),
        ("a.py", "loss = dict(w=True, b=2)\n", False, "loss = dict(w= False , b=2)\n"),
    ],
)
def test_a_config_keeps_all_but_the_value(name, before, value, after):
    assert files.with_value(name, before.encode(), "loss.w", value) == after.encode()


@pytest.mark.parametrize(
    ("typed", "line", "value", "edit"),
    [
        (key("aux_weight", 2), "--aux-weight 2 --b 2", 1, "--aux-weight 2 > --aux-weight 1"),
        (key("aux_weight", 2, flags=["-w"]), "-w 2", 1, "-w 2 > -w 1"),
        (key("loss.w", [1, 2]), "+loss.w=[1,2]", [3, 2], "+loss.w=[1,2] > +loss.w=[3,2]"),
        (key("shares", [1, 2]), "--shares 1 2 a", [3, 2], "--shares 1 2 > --shares 3 2"),
        (key("mix", True), "--mix True", False, "--mix True > --mix False"),
        (key("mix", True, default=False), "--mix --b", False, "--mix > "),
        (key("mix", False), "--no-mix", True, "--no-mix > --mix"),
        (key("LOSS.W", 2), "--opts LOSS.W 2", 1, "LOSS.W 2 > LOSS.W 1"),
        (key("more", {"a": 2, "b": 4}), "--more a:2 b:4 -c", {"a": 1}, "--more a:2 b:4 > --more a:1"),
        (key("more", {"a": 2}), '--more {"a":2}', {"a": 1}, '--more {"a":2} > --more {"a":1}'),
        (key("size", 7), "data 7", 3, "7 > 3"),
    ],
)
def test_a_command_line_keeps_its_spelling(typed, line, value, edit):
    assert " > ".join(map(" ".join, next(words.edits(typed, value, line.split())))) == edit


@pytest.mark.parametrize(
    ("typed", "values"),
    [
        (key("limit", 8), [4, 1, 128]),
        (key("share", "4e-1"), [0.2, 0.004, 0.9]),
        (key("kind", "b", choices=["a", "b", "c"]), ["a", "c"]),
        (key("parts", ["q", "v"]), [["q"], ["v"]]),
        (key("num_workers", 8), [4]),
    ],
)
def test_other_values(typed, values):
    assert others_of(typed).values == values
