"""Makes one finding of many that say the same. It keeps every name and path."""

import json
import re

import msgspec

from asrun_verify.values.wording import counted, listed
from asrun_verify.verdicts import GAPS, Finding

MOST_ERRORS_OF_A_KIND = 20
"""Of those about files. Each error about a field is reported."""
_EXAMPLE_WAIVERS = 3


def gathered_code(finding: Finding) -> str | None:
    """Return the code of the one warning that this finding becomes a part of, if it is a
    warning about a gap.
    """
    if finding.severity != "warning" or finding.code not in GAPS:
        return None
    return "unpaired" if finding.code == "unpaired" else "not-confirmed"


def gathered(findings: list[Finding], is_recorded: bool, trains: bool = True) -> list[Finding]:
    kinds: dict[object, list[Finding]] = {}
    for finding in findings:
        kinds.setdefault(_kind(finding), []).append(finding)
    kept = []
    for kind, alike in kinds.items():
        if kind == "unpaired":
            kept.append(_unpaired(_names(alike), is_recorded, trains))
        elif kind == "not-confirmed":
            kept.append(_not_confirmed(alike))
        else:
            apart = MOST_ERRORS_OF_A_KIND if alike[0].severity == "error" else 0
            kept += alike[:apart] + ([_as_one(alike[apart:])] if alike[apart:] else [])
    return kept


def _kind(finding: Finding) -> object:
    """Return a key that is equal for findings that differ only in the field, or in the file
    and its figures.
    """
    if code := gathered_code(finding):
        return code
    if finding.severity == "error" and finding.path:
        return finding.code, "error", finding.step
    if finding.severity == "error" or finding.fields or (finding.field and finding.acknowledged):
        return id(finding)
    said = finding.message
    if finding.field:
        said = said.replace(finding.field, "", 1)
    elif finding.path and finding.path in said:
        said = re.sub(r"\d[\d,]*", "", said.replace(finding.path, "", 1))
    return finding.code, finding.severity, said


def _names(findings: list[Finding]) -> list[str]:
    return list(dict.fromkeys(finding.field for finding in findings if finding.field))


def _as_one(alike: list[Finding]) -> Finding:
    first, names = alike[0], _names(alike)
    paths = list(dict.fromkeys(finding.path for finding in alike if finding.path))
    if len(names) > 1 and first.message.startswith(f"{names[0]}: "):
        message = ", ".join(names) + first.message.removeprefix(names[0])
    elif others := ", ".join(names[1:]) or listed(paths[1:]):
        message = f"{first.message}; likewise {others}"
    elif first.severity == "warning" and not first.fields:
        message = first.message
    else:
        return first
    return msgspec.structs.replace(first, message=message, fields=names, paths=paths)


def _unpaired(names: list[str], is_recorded: bool, trains: bool) -> Finding:
    next_step = "The saved files cannot show these. Train under `manifest run` to check more settings."
    if is_recorded:
        lines = [f'{json.dumps(name)} = "REASON"' for name in names[:_EXAMPLE_WAIVERS]]
        offer = (
            "To see whether they act, put `manifest ablate --` before the training command. Or waive each "
            "in a policy:"
        )
        next_step = "\n".join([offer if trains else "Waive each in a policy:", "[tool.asrun.waive]", *lines])
    message = f"{counted(len(names), 'setting')} with no pair: {', '.join(names)}"
    return Finding("unpaired", "warning", message, "unpaired", next_step=next_step, fields=names)


def _not_confirmed(gaps: list[Finding]) -> Finding:
    names = _names(gaps)
    verdict = next(gap for gap in GAPS if any(finding.verdict == gap for finding in gaps))
    message = f"{counted(len(names), 'setting')} could not be confirmed: {', '.join(names)}"
    return Finding("not-confirmed", "warning", message, verdict, fields=names)
