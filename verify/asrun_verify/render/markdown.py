"""Writes reports as GitHub-flavoured Markdown: for a job summary or a pull request, and for a model card."""

import re
from collections.abc import Iterable, Iterator, Sequence

from asrun_verify.render import escape_controls
from asrun_verify.render.rows import (
    HOW_TO_ACKNOWLEDGE,
    FieldRow,
    Tally,
    brief,
    byline,
    caveats,
    details,
    main_and_other_rows,
    measurements,
    not_repeated,
    outcome_counts,
    says,
    step_rows,
    summary,
    trainings_before,
)
from asrun_verify.verdicts import FieldReport, Results

_MARKUP = re.compile(r"[\\`*\[\]<>|~#&!$]|(?<![^\W_])_|_(?![^\W_])")
# Hosts make links, mentions and emoji of these words whatever is escaped, except in a code span.
_LIVE_WORD = re.compile(r"((?<!\S)\S*(?:@|://|www\.|#\d|:\w+:)\S*?(?=[:,.;]?(?!\S)))")
_LONGEST = 4000


def code(text: str) -> str:
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    pad = " " if "`" in text else ""
    return f"{fence}{pad}{escape_controls(text)}{pad}{fence}".replace("|", "\\|") if text.strip() else ""


def prose(text: str) -> str:
    parts = _LIVE_WORD.split(escape_controls(text if len(text) <= _LONGEST else text[:_LONGEST] + "…"))
    return "".join(code(part) if i % 2 else _MARKUP.sub(r"\\\g<0>", part) for i, part in enumerate(parts))


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[str]:
    if lines := [f"| {' | '.join(row)} |" for row in rows]:
        yield "\n".join([f"| {' | '.join(head)} |", "|" + "---|" * len(head), *lines])


def _fields(rows: Iterable[FieldRow]) -> Iterator[str]:
    cells = (
        [code(name), f"**{outcome}**" if outcome == "contradicted" else outcome, code(asked), prose(observed)]
        for name, _, asked, observed, outcome in rows
    )
    return _table(["Field", "Verdict", "Configured", "Observed"], cells)


def _yours_and_others(fields: list[FieldReport]) -> Iterator[str]:
    main, others = main_and_other_rows(fields)
    yield from _fields(main)
    if others:
        yield f"And {len(others):,} that nobody set:"
        yield from _fields(others)


def _afterwards(report: Results) -> Iterator[str]:
    steps = zip(step_rows(report), report.chain, strict=True)
    cells = (
        [code(row.name), row.status, prose(row.about), code((step.artifact_id or "")[:12])]
        for row, step in steps
    )
    yield from _table(["Step", "Result", "What", "Artifact"], cells)
    if said := not_repeated(report):
        yield prose(f"Not repeated: {said}.")
    yield from _table(["Measured"], ([prose(text)] for text in measurements(report)))
    notes = ([code(e.id[:12]), e.state, prose(byline(e)), prose(says(e))] for e in report.notes)
    yield from _table(["Note", "State", "By", "Says"], notes)


def _trainings(report: Results) -> Iterator[str]:
    for step in trainings_before(report):
        yield f"### The training of {code(step.name)}"
        yield from _yours_and_others(step.fields)


def _identity(report: Results) -> str:
    facts = [f"Mode: {report.mode}."] if report.fields else []
    facts += [f"Artifact {code(report.artifact_id)}."] if report.artifact_id else []
    facts += [f"Signed by key {code(report.signed_by[:16])}."] if report.signed_by else []
    return " ".join(facts)


def _summary(report: Results) -> Iterator[str]:
    return (prose(f"{text[0].upper()}{text[1:]}.") for text in summary(report))


def _to_acknowledge(report: Results) -> Iterator[str]:
    if report.to_acknowledge:
        yield prose(HOW_TO_ACKNOWLEDGE)
        yield "\n".join(f"    {escape_controls(line)}" for entry in report.to_acknowledge for line in entry)


def _run(report: Results) -> Iterator[str]:
    yield f"## {report.status.upper()}: {code(report.path)}"
    yield from _summary(report)
    yield from filter(None, [_identity(report)])
    found = ([f.severity, code(f.code), "<br>".join(map(prose, details(f)))] for f in report.findings)
    yield from _table(["Severity", "Code", "Finding"], found)
    yield from _to_acknowledge(report)
    yield from _yours_and_others(report.fields)
    yield from _afterwards(report)
    yield from _trainings(report)


def document(reports: list[Results]) -> str:
    if len(reports) == 1:
        return "\n\n".join(_run(reports[0]))
    tally = Tally(reports)
    head, *rows = tally.table() or [[]]
    blocks = [block for report in reports if not report.ok for block in _run(report)]
    blocks.append(f"## {tally.status.upper()}: {tally.summary()}")
    blocks.append(f"{tally.coverage()}.")
    runs = ([code(r.path), r.status, r.mode, prose(brief(r))] for r in reports)
    blocks += _table(["Run", "Status", "Mode", "Checked"], runs)
    blocks += _table(head, ([code(name), *counts] for name, *counts in rows))
    return "\n\n".join(blocks)


def model_card(report: Results) -> str:
    """Write a section for a model card. It gets published, so it names no local path."""
    how = {
        "recorded": "Each setting was recorded during training, and compared with an observed consequence.",
        "reconstructed": "The run was not recorded: its settings were reconstructed from its files.",
    }[report.mode]
    result = "could not be judged" if report.status == "error" else report.status
    blocks = ["## Training provenance", f"{how} Result of `manifest verify` (asrun): **{result}**."]
    if counts := outcome_counts(report.fields):
        whose = "Settings of the last step" if len(report.chain) > 1 else "Settings"
        blocks.append(prose("; ".join([f"{whose}: {counts}", *caveats(report)]) + "."))
    errors = [
        f for f in report.findings if f.acknowledged or (f.severity == "error" and (f.step or not f.verdict))
    ]
    blocks += _table(["Finding"], ([prose(finding.message)] for finding in errors))
    if trainings := list(_trainings(report)):
        blocks += [*trainings, "### The last step"]
    blocks += _yours_and_others(
        [f for f in report.fields if f.origin != "default" or f.verdict in ("confirmed", "contradicted")]
    )
    blocks += _afterwards(report)
    facts = [("Artifact id", report.artifact_id), ("Manifest", report.manifest_digest)]
    for launch in report.launches[-1:]:
        state, libraries = launch.identity.code, launch.identity.libraries
        facts.append(("Code", state.commit and f"{state.commit} ({state.state})"))
        facts.append(("Libraries", ", ".join(f"{name} {version}" for name, version in libraries.items())))
    blocks += _table(["Identity", ""], ([label, code(value)] for label, value in facts if value))
    expect = f" --expect {report.manifest_digest}" if report.manifest_digest else ""
    blocks += ["To check a downloaded copy:", f"```sh\nmanifest verify DIRECTORY{expect}\n```"]
    return "\n\n".join(blocks)
