"""Follows the trails that this process has left, and then looks for what the following could have missed."""

from asrun.analysis.program import Program
from asrun.analysis.unread_keys import mentions
from asrun.analysis.unread_keys.follow import follow_trail
from asrun.capture.reads.ledger import Ledger, Mismatched, Offered, Used
from asrun.capture.reads.trails import Dropper
from asrun.capture.reads.watcher import ConfigReads
from asrun_verify.values.typos import is_typo


def conclude(reads: ConfigReads) -> None:
    """Add to the ledger what the source says. If it was edited during the run, the trails stay open."""
    program = Program(reads.began)
    if program.was_edited:
        return
    for trail in list(reads.trails.pending):
        outcome = follow_trail(program, trail, reads.classes)
        for names, how, where in outcome.reads:
            reads.ledger.use(names, how, where)
        for keys, wanted in outcome.failed_lookups:
            reads.trails.lacked(keys, wanted)
    _note_mentions(program, reads)
    _note_mismatches(program, reads)
    reads.trails.close()


def _used(ledger: Ledger) -> set[str]:
    return {entry.name for entry in ledger.entries() if isinstance(entry, Used)}


def _note_mentions(program: Program, reads: ConfigReads) -> None:
    """Count any key that the source spells as named, since a dump can be loaded again by any means."""
    ledger, used = reads.ledger, _used(reads.ledger)
    by_hand = set(mentions.flags_read_by_hand(program))
    for entry in ledger.entries():
        if isinstance(entry, Offered) and entry.kind == "flags":
            ledger.use({key for flag, key in entry.names.items() if flag in by_hand}, "named")
    origins = (origin for each in reads.classes.values() if not each.is_lost for origin in each.origins)
    watched = {name for origin in origins for name in origin.keys.names}
    for trail in reads.trails.pending:
        for name in trail.keys.names - used:
            if where := mentions.first_mention(program, name, as_attribute=name not in watched):
                ledger.use([name], "named", where)
                used.add(name)


def _note_mismatches(program: Program, reads: ConfigReads) -> None:
    """Add the keys that may be typos of names that were looked for. A key in the source is not a typo."""
    used = _used(reads.ledger)
    sections: dict[tuple[frozenset[str], Dropper | None], set[str]] = {}
    for keys, names, dropped_by in list(reads.trails.missing):
        sections.setdefault((keys, dropped_by), set()).update(names)
    for (keys, dropped_by), wanted in sections.items():
        candidates = sorted(keys if dropped_by else keys - used)
        unknown = [key for key in candidates if not mentions.first_mention(program, key, as_attribute=True)]
        near = [key for key in unknown if any(is_typo(key, name) for name in wanted)]
        if dropped_by == "parser":  # An argument that is handed on, or read by hand, is for another parser.
            dropped = [key for key in near if key not in used and not mentions.reads_argv(program)]
        else:  # The dict that a schema was filled from may have gone to a library too.
            dropped = [key for key in near if dropped_by and not mentions.any_loaded_file_spells(key)]
        if unknown and wanted:
            reads.ledger.add(Mismatched(unknown, sorted(wanted), dropped=False))
        if dropped:
            reads.ledger.add(Mismatched(dropped, sorted(wanted), dropped=True))
