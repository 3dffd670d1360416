"""Which of the flags and config keys that the user set were read by the program."""

from collections.abc import Iterator
from dataclasses import dataclass

from asrun_schema.manifest import COMMAND_LINE, Field
from asrun_schema.probe_evidence.reads import KeyUse, Mismatch, Reads
from asrun_verify.context.sources import LaunchContext
from asrun_verify.errors import Unobserved
from asrun_verify.record.evidence import LaunchRecord, typed

BY_KEY = "experiments"
"""Where a launch's facts hold its experiments, by key, each with its source."""


@dataclass
class KeyReads:
    """What each launcher of a command saw being read. With no account, no key is known to be unread."""

    accounts: list[Reads]
    earlier: list[Reads]
    """The accounts of the launches that this one resumed, which can only add reads."""

    def _name_of(self, field: Field) -> str | None:
        """Return the name that the field's uses go by, if it was watched."""
        for account in self.accounts:
            watched = account.flags if field.source.where == COMMAND_LINE else account.keys
            if name := watched.get(field.name) or watched.get(field.name.replace("-", "_")):
                return name if _is_user_set(field) else None
        return None

    def _uses(self, name: str) -> list[KeyUse]:
        return [account.uses[name] for account in (*self.accounts, *self.earlier) if name in account.uses]

    def uses(self, field: Field) -> list[KeyUse] | None:
        """List the uses of a key. Returns None for one that was not watched."""
        name = self._name_of(field)
        return None if name is None or name.startswith("_") else self._uses(name)

    def is_unread(self, field: Field) -> bool:
        return self.uses(field) == []

    def wanted_instead(self, field: Field) -> list[str]:
        """List the names that the program looked for in the section of a key that nothing took."""
        key = field.name.rpartition(".")[2]
        spellings = {key, key.replace("-", "_")}
        is_used = any(use.how != "escaped" for name in spellings for use in self._uses(name))

        def applies(mismatch: Mismatch) -> bool:
            was_dropped = mismatch.dropped and _is_user_set(field) and not is_used
            return not spellings.isdisjoint(mismatch.unknown) and (was_dropped or self.is_unread(field))

        found = (each for account in self.accounts for each in account.mismatches if applies(each))
        return sorted({name for each in found for name in each.wanted})


def _is_user_set(field: Field) -> bool:
    from_the_user = field.source.where == COMMAND_LINE or field.source.sha256 is not None
    return field.origin == "captured" and from_the_user


def reading(context: LaunchContext) -> KeyReads:
    """Collect the reads of a launch and of those that it resumed.

    The result is empty unless the launch ended well on every rank, since it might yet have read any key.
    """
    records = [context.record, *context.siblings]
    ended = {one.stamp.rank for record in records for one in record.seen.get(Reads.name, [])}
    try:
        accounts, earlier = (
            _latest(records),
            [_latest([each.record, *each.siblings]) for each in _before(context)],
        )
    except Unobserved:
        return KeyReads([], [])
    found = KeyReads(accounts, [account for each in earlier for account in each])
    is_over = context.files is not None or bool(context.launch and context.launch.exit_code == 0)
    is_whole = (
        is_over
        and not context.later
        and not (context.launch and context.launch.exit_code)
        and len(ended) >= context.record.world_size
        and all(earlier)
        and all(account.complete for account in (*found.accounts, *found.earlier))
        and not any(record.trouble(Reads.name) for record in records)
    )
    return found if is_whole else KeyReads([], [])


def _before(context: LaunchContext) -> Iterator[LaunchContext]:
    while context.earlier:
        context = context.earlier
        yield context


def _latest(records: list[LaunchRecord]) -> list[Reads]:
    accounts = [typed(one.value, Reads) for record in records for one in record.seen.get(Reads.name, [])]
    return list({each.launcher: each for each in sorted(accounts, key=lambda each: each.events)}.values())
