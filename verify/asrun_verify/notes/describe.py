"""Puts a note into words."""

from asrun_schema.note import Correction
from asrun_schema.values import unpack
from asrun_verify.values.wording import shown


def phrase(correction: Correction, names: list[str]) -> str:
    parts = [f"wrong: {correction.wrong}"]
    parts += [f"right: {n} = {_shown(correction.right[n])}" for n in names if n in correction.right]
    parts += [f"evidence: {correction.evidence}"] if correction.evidence else []
    return "; ".join([*parts, f"not wrong: {correction.not_wrong}"])


def _shown(packed: object) -> str:
    try:
        return shown(unpack(packed))
    except ValueError:
        return shown(packed)
