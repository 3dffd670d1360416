"""A guard against misspelt keys. Every field gets it."""

from typing import Any, NamedTuple

from asrun_verify.checks.base import Check, Outcome
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable
from asrun_verify.topics.experiments.reads import reading
from asrun_verify.values.typos import is_typo


class UnreadKey(NamedTuple):
    """A key that nothing read, and the names that the program looked for in vain."""

    key: str
    wanted: list[str]


class KeySpelling(Check[UnreadKey], frozen=True):
    """A key that nothing read is not one letter away from a name that the program looked for and did not get:
    a lookup with a default, a parser's option, a parameter, or a field of a dataclass or a pydantic model.
    """

    id = "key_spelling"
    guard = True
    rules_out = "A misspelt key that is dropped in silence, so that the default applies."
    cannot_see = "A key in a dict that a library takes over, unless a pydantic model then drops it."
    next_step = "Correct the key's spelling, and train again."

    def gather(self, sources: Sources) -> UnreadKey:
        section, dot, key = sources.field.name.rpartition(".")
        wanted = sources.once(reading).wanted_instead(sources.field)
        if not wanted:
            raise NotApplicable("the program took the key, or looked for no other")
        sources.cite("the keys that the program looked up")
        beside = (sources.context.by_name.get(section + dot + name) for name in wanted)
        given = {each.name for each in beside if each and each.source.where == sources.field.source.where}
        return UnreadKey(key, [name for name in wanted if section + dot + name not in given])

    def judge(self, request: Any, evidence: UnreadKey) -> Outcome:
        key, wanted = evidence
        if meant := next((name for name in wanted if is_typo(key, name)), None):
            return Outcome(False, f"that the program never read it; did you mean {meant}?")
        return Outcome(True, "the program looked for no key with a similar name")
