"""Attaches the watching of reads, and writes its evidence when the process ends."""

import time
from typing import TypeVar

from asrun.capture.reads import ledger, loaders, omega, parsers, pydantic_models
from asrun.capture.reads.ledger import Entry
from asrun.capture.reads.watcher import config_reads, is_helper, steps_done
from asrun.instrument.evidence import emit, guarded
from asrun_schema.probe_evidence.reads import KeyUse, Mismatch, Reads

_STRONGEST_FIRST = ("read", "named", "escaped")
_Kind = TypeVar("_Kind")


def begin(folder: str) -> None:
    """Begin to watch, with the ledger in this folder."""
    reads = config_reads()
    reads.began = time.time()
    ledger.begin(folder)
    for hook in (*reads.hooks(), *loaders.HOOKS, *omega.HOOKS, *parsers.HOOKS, *pydantic_models.HOOKS):
        hook.attach()


def end() -> None:
    """Follow this process's trails, and write the evidence.

    A process that did not train writes it only if it has added to what another has written.
    """
    if is_helper():
        return
    reads = config_reads()
    with reads.ledger.or_blind():
        if reads.trails.pending or reads.trails.offered or reads.trails.missing:
            from asrun.capture.reads.conclude import conclude

            conclude(reads)
        if last_read := {name: step for name, step in reads.last_read.items() if step}:
            reads.ledger.add(ledger.LastReads(last_read))
    with guarded(Reads):
        if steps_done() > 0 or (reads.ledger.has_added and ledger.Reported() in reads.ledger.entries()):
            reads.ledger.add(ledger.Reported())
            emit(_evidence(reads.ledger.launcher, reads.ledger.entries()), "the program's reads")


def _all(kind: type[_Kind], entries: list[Entry]) -> list[_Kind]:
    return [entry for entry in entries if isinstance(entry, kind)]


def _evidence(launcher: str, entries: list[Entry]) -> Reads:
    reads = Reads(launcher, len(entries), complete=not _all(ledger.Blind, entries))
    for offer in _all(ledger.Offered, entries):
        (reads.flags if offer.kind == "flags" else reads.keys).update(offer.names)
    options = {name for parser in _all(ledger.ParserOptions, entries) for name in parser.names}
    for each in _all(ledger.Mismatched, entries):
        if unknown := [key for key in each.unknown if not (each.dropped and key in options)]:
            reads.mismatches.append(Mismatch(unknown, each.wanted, each.dropped))
    relevant = {*reads.flags.values(), *reads.keys.values()}
    relevant.update(key for each in reads.mismatches for key in each.unknown)
    reads.uses = {name: use for name, use in _uses(entries).items() if name in relevant}
    return reads


def _uses(entries: list[Entry]) -> dict[str, KeyUse]:
    """Return each key's strongest use, with the step of its last read if every read was seen."""
    uses: dict[str, KeyUse] = {}
    unseen = {name for each in _all(ledger.Unwatched, entries) for name in each.names}
    for used in sorted(_all(ledger.Used, entries), key=lambda used: _STRONGEST_FIRST.index(used.how)):
        use = uses.setdefault(used.name, KeyUse(used.how, used.where, used.step, used.step))
        if used.step is None:
            unseen.add(used.name)
        elif use.last_step is not None:
            use.last_step = max(use.last_step, used.step)
    closed = {trail.id for trail in _all(ledger.TrailClosed, entries)}
    for trail in _all(ledger.TrailOpened, entries):
        for name in () if trail.id in closed else trail.names:
            uses.setdefault(name, KeyUse("escaped"))
            unseen.add(name)
    last_reads = _all(ledger.LastReads, entries)
    for name, use in uses.items():
        steps = [last.steps[name] for last in last_reads if name in last.steps]
        use.last_step = None if name in unseen else max([use.last_step or 0, *steps])
    return uses
