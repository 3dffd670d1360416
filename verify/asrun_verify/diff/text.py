"""Lays out the difference between two runs, as lines for the terminal."""

from collections.abc import Iterator

from asrun_verify.diff.runs import NOT_STATED, Difference
from asrun_verify.render.text import BLANK, Line


def difference_lines(found: Difference) -> Iterator[Line]:
    surprises = [
        ("no effect", "the setting changed, but what was observed did not", found.no_consequence),
        ("unexplained", "what was observed changed, and no setting explains it", found.unexplained),
    ]
    for label, meaning, cases in surprises:
        for case in cases:
            yield label, "bold red", f"{case.field}: {meaning}"
            yield from [("  configured", "dim", case.asked), ("  observed", "dim", case.observed), BLANK]
    lists = {"configured": found.asked, "observed": found.observed, "verdicts": found.verdicts}
    for label, changes in (lists | {"context": found.context}).items():
        for index, change in enumerate(changes):
            a, b = (NOT_STATED if text is None else text for text in (change.a, change.b))
            yield "" if index else label, "bold", f"{change.name}: {a} → {b}"
    if not any(lists.values()):
        yield "same", "green", "nothing was configured or observed differently"
    sides = [f"{side.path} ({side.mode}, {side.status})" for side in (found.a, found.b)]
    yield "compared", "bold", " → ".join(sides)
