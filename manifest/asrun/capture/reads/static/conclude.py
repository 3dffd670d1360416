"""Follows the trails that this process has left, and then looks for what the following could have missed."""

import ast
import re
from pathlib import Path

from asrun.capture.reads import classes, ledger, trails
from asrun.capture.reads.callers import Site
from asrun.capture.reads.static import calls
from asrun.capture.reads.static.bindings import Lost
from asrun.capture.reads.static.calls import Flows
from asrun.capture.reads.static.follow import follow
from asrun.capture.reads.static.program import Program, called, loaded_files
from asrun.capture.reads.trails import Trail
from asrun.recorder.user_code import OWN_PACKAGES
from asrun_verify.values.slips import is_slip

_MAKING = re.compile(r"(\w+_)?loads?|parse_\w+|cli|from_(cli|dotlist)|model_validate(_json)?")


def conclude(began: float) -> None:
    program = Program(began)
    if program.was_edited:  # Its trails stay open.
        return
    for trail in list(trails.pending):
        try:
            follow(program, _starts(program, trail))
        except Lost:
            ledger.use(
                trail.held.names, "escaped", trail.start.place if isinstance(trail.start, Site) else ""
            )
    _look_for_mentions(program)
    _note_mismatches(program)
    for trail in trails.pending:
        ledger.add("closed", trail.id)


def _starts(program: Program, trail: Trail) -> Flows:
    if not isinstance(trail.start, Site):
        if not trail.start or (function := program.definition(trail.start)) is None:
            raise Lost
        return calls.as_self(program, [function], trail.held)
    node = program.expression(trail.start)
    if trail.kind == "view":
        if isinstance(node, ast.Call):
            return calls.by_a_library(program, node, trail.held, any(k.arg is None for k in node.keywords))
        if isinstance(node, ast.Subscript):
            return iter([(node, trail.held.mixed())])
        if isinstance(node, ast.Attribute) and node.attr == "__dict__":
            return iter([(node, trail.held)])
    elif isinstance(node, ast.Call) and (
        _MAKING.fullmatch(called(node)) or hasattr(program.value(node.func), "model_fields")
    ):
        return iter([(node, trail.held)])
    raise Lost


def _used() -> set[str]:
    return {row[1] for row in ledger.rows() if row[0] == "use"}


def _look_for_mentions(program: Program) -> None:
    """A dump can be loaded again by any means, so a key that the source spells may have been read."""
    used = _used()
    by_hand = set(program.flags_by_hand())
    for kind, *row in ledger.rows():
        if kind == "flags":
            ledger.use({key for flag, key in row[0].items() if flag in by_hand}, "named")
    seen = [
        origin.held.names for each in classes.watched.values() if not each.is_lost for origin in each.origins
    ]
    for trail in trails.pending:
        for name in trail.held.names - used:
            if where := program.mention(name, as_attribute=not any(name in names for names in seen)):
                ledger.use([name], "named", where)
                used.add(name)


def _note_mismatches(program: Program) -> None:
    """A key that any code spells is no slip of the user's."""
    used = _used()
    sections: dict[tuple[frozenset[str], trails.Dropper | None], set[str]] = {}
    for keys, names, by in list(trails.mismatches):
        sections.setdefault((keys, by), set()).update(names)
    for (keys, by), wanted in sections.items():
        candidates = sorted(keys if by else keys - used)
        unknown = [key for key in candidates if not program.mention(key, as_attribute=True)]
        near = [key for key in unknown if any(is_slip(key, name) for name in wanted)]
        if by == "parser":  # A word that is handed on, or read by hand, is for another parser.
            by_hand = program.has(r"\bargv\b(?!\S* *=[^=])")
            dropped = [key for key in near if key not in used and not by_hand]
        else:
            dropped = [key for key in near if by and not _any_library_spells(key)]
        if unknown and wanted:
            ledger.add("mismatch", unknown, sorted(wanted), False)
        if dropped:
            ledger.add("mismatch", dropped, sorted(wanted), True)


def _any_library_spells(key: str) -> bool:
    """The dict that a schema was filled from may have gone to a library too."""
    word = re.compile(rb"\b%b\b" % re.escape(key.encode()))
    texts = (Path(path).read_bytes() for package, path, _ in loaded_files() if package not in OWN_PACKAGES)
    return any(key.encode() in text and word.search(text) for text in texts)
