"""Attaches the watching of reads, and writes its evidence when the process ends."""

import time
from typing import Any

from asrun.capture.reads import classes, ledger, loaders, omega, parsers, pydantic_models, trails
from asrun.instrument.evidence import emit, guarded
from asrun.recorder import journal
from asrun_schema.probe_evidence.reads import KeyUse, Mismatch, Reads

_began = 0.0
_STRONGEST_FIRST = ("read", "named", "escaped")


def begin(folder: str) -> None:
    global _began
    _began = time.time()
    ledger.begin(folder)
    for module in (classes, loaders, omega, parsers, pydantic_models):
        for hook in module.HOOKS:
            hook.attach()


def end() -> None:
    """A process that did not train gives an account only if it has changed one that was given before."""
    if classes.is_helper():
        return
    with ledger.or_blind():
        if trails.pending or trails.offered or trails.mismatches:
            from asrun.capture.reads.static.conclude import conclude

            conclude(_began)
        if last_read := {name: step for name, step in classes.last_read.items() if step}:
            ledger.add("last", last_read)
    with guarded(Reads):
        has_trained = journal.opened() is not None and classes.steps_done() > 0
        if has_trained or (ledger.has_added() and ["given"] in ledger.rows()):
            ledger.add("given")
            emit(_account(ledger.rows()), "the program's reads")


def _account(rows: list[list[Any]]) -> Reads:
    reads = Reads(ledger.launcher(), len(rows))
    by_kind: dict[str, list[list[Any]]] = {}
    for kind, *row in rows:
        by_kind.setdefault(kind, []).append(row)
    for names, kind in ((reads.flags, "flags"), (reads.keys, "keys")):
        for (paths,) in by_kind.get(kind, []):
            names.update(paths)
    options = {name for (names,) in by_kind.get("options", []) for name in names}
    for unknown, wanted, dropped in by_kind.get("mismatch", []):
        if unknown := [key for key in unknown if not (dropped and key in options)]:
            reads.mismatches.append(Mismatch(unknown, wanted, dropped))
    unknown = {key for each in reads.mismatches for key in each.unknown}
    relevant = {*reads.flags.values(), *reads.keys.values(), *unknown}
    reads.uses = {name: use for name, use in _uses(by_kind).items() if name in relevant}
    reads.complete = "blind" not in by_kind
    return reads


def _uses(by_kind: dict[str, list[list[Any]]]) -> dict[str, KeyUse]:
    uses: dict[str, KeyUse] = {}
    unseen = {name for (names,) in by_kind.get("lost", []) for name in names}
    for name, how, where, step in sorted(
        by_kind.get("use", []), key=lambda row: _STRONGEST_FIRST.index(row[1])
    ):
        use = uses.setdefault(name, KeyUse(how, where, step, step))
        if step is None:
            unseen.add(name)
        elif use.last_step is not None:
            use.last_step = max(use.last_step, step)
    closed = {trail for (trail,) in by_kind.get("closed", [])}
    for name in (name for trail, names in by_kind.get("open", []) if trail not in closed for name in names):
        uses.setdefault(name, KeyUse("escaped"))
        unseen.add(name)
    for name, use in uses.items():
        steps = [last[name] for (last,) in by_kind.get("last", []) if name in last]
        use.last_step = None if name in unseen else max([use.last_step or 0, *steps])
    return uses
