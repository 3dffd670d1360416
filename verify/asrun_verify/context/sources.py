"""Gives a check its evidence, and records where each piece came from."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, TypeVar

from asrun_schema.evidence import Site
from asrun_schema.manifest import Field, Launch
from asrun_schema.probe_evidence.base import STEPS
from asrun_schema.probe_evidence.training import Captured
from asrun_verify.artifacts.saved_models import SavedModel
from asrun_verify.context import self_comparison
from asrun_verify.context.absences import why_unseen
from asrun_verify.context.meaning import meant_by
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.record.evidence import LaunchRecord, Seen, Steps
from asrun_verify.storage.parsed_files import Files
from asrun_verify.values.wording import counted, listed

Where = Literal["worker", "step", "anywhere"]
Fact = TypeVar("Fact")
# A probe that names no place is recorded under a bare keyword, which means nothing to a user.
_PLACES = {
    "plan": "the training setup",
    "ending": "the end of training",
    "memory": "the process's peak memory",
    "known": "the tokenizer",
    "imports": "the run's imports",
}


@dataclass
class ExternalInputs:
    """Holds the inputs kept outside the directory, which are read only because the user pointed to them."""

    base: Files | None = None
    adapter: Files | None = None
    data: Files | None = None
    baseline: Files | None = None


@dataclass
class LaunchContext:
    """Holds all that is known of one launch that is being verified, or of a directory that has none."""

    fields: list[Field]
    files: Files | None
    """None while the run lasts, and for a launch that a later one continued."""
    record: LaunchRecord = field(default_factory=lambda: LaunchRecord([]))
    launch: Launch | None = None
    elsewhere: ExternalInputs = field(default_factory=ExternalInputs)
    resolved: dict[str, list[tuple[Any, str]]] = field(default_factory=dict)
    """What frameworks say that each field or setting became, and where they say it."""
    earlier: "LaunchContext | None" = None
    """The launch that this one continues."""
    later: "LaunchContext | None" = field(default=None, repr=False, compare=False)
    """The launch that continues this one."""
    facts: dict[object, Any] = field(default_factory=dict)
    siblings: list[LaunchRecord] = field(default_factory=list)
    """The other trainings of the same command, such as folds, trials or stages."""
    own_models: list[SavedModel] = field(default_factory=list)
    """Among several trainings, the saved models that this one made."""
    shared_files: Files | None = None
    """The directory of those models, even where its logs are another training's."""
    pruned: list[str] = field(default_factory=list)
    """The sealed checkpoint files that have since been removed."""

    @cached_property
    def by_name(self) -> dict[str, Field]:
        return {asked.name: asked for asked in self.fields}

    @cached_property
    def by_setting(self) -> dict[str, Field]:
        """Give the first field of each setting. One that has a value comes before one that is null."""
        ordered = sorted(self.fields, key=lambda asked: asked.value is None)
        return {asked.setting: asked for asked in reversed(ordered) if asked.setting}


class Sources:
    """Gives one check access to a launch. It notes what was read, and what was only a copy of the configured
    value.
    """

    def __init__(self, context: LaunchContext, asked: Field) -> None:
        self.context, self.field = context, asked
        self.request = meant_by(asked)
        self.cited: list[str] = []
        self.echo: str | None = None
        """Why the evidence is only a copy of the configured value, if it is."""
        self.gap: str | None = None
        """Why the evidence is incomplete: it can still contradict, but cannot confirm."""

    def aside(self) -> "Sources":
        """Return access to the launch that cites nothing and sets no gap, for optional evidence."""
        return Sources(self.context, self.field)

    def cite(self, where: str) -> None:
        if where not in self.cited:
            self.cited.append(where)

    def setting(self, name: str, default: Any = None) -> Any:
        """Return the value that the same launch configured for another setting, by its conventional name."""
        asked = self.context.by_setting.get(name)
        return default if asked is None or asked.value is None else meant_by(asked)

    def once(self, derive: Callable[[LaunchContext], Fact]) -> Fact:
        """Share a derivation among the checks of one launch."""
        if derive not in self.context.facts:
            self.context.facts[derive] = derive(self.context)
        fact: Fact = self.context.facts[derive]
        return fact

    @property
    def files(self) -> Files:
        """Return the run's directory. Say what you read from it with `cite`."""
        if self.context.files is None:
            raise NotApplicable("the saved files come from a later launch")
        return self.context.files

    def document(self, path: str) -> Any:
        """Read an artifact that the user named as evidence, and that may be the configured value's own
        source.
        """
        document = self.files.document(path)
        self.cite(f"file {path}")
        self.echo = self.echo or self_comparison.in_artifact(
            self.field, path, document, self.files, self.context.fields
        )
        return document

    def observations(self, name: str | None = None, where: Where = "anywhere") -> list[Seen]:
        """Return all that was observed under a name (the field's own, by default), wherever it was taken."""
        name = name or self.field.name
        record = self.context.record
        seen, trouble = record.seen.get(name), record.trouble(name)
        if not seen:
            raise Unobserved(trouble or why_unseen(name))
        self._cite_sites(seen)
        self.gap = self.gap or trouble or self._missing_ranks()
        self.echo = self.echo or self_comparison.in_observations(self.field, seen, where, record)
        return seen

    def steps(self) -> list[Steps]:
        """Return the optimizer steps of each process that took any, lowest rank first."""
        steps = [process.steps for process in self.context.record.processes if process.steps]
        trouble = self.context.record.trouble(STEPS.name)
        if not steps:
            raise Unobserved(trouble or "no optimizer step was recorded")
        if Captured.name in self.context.record.seen:
            raise Unobserved("the loop ran as a CUDA graph, whose steps asrun cannot see")
        self.cite(
            "recorded optimizer steps" + (f" of {counted(len(steps), 'process')}" if len(steps) > 1 else "")
        )
        self.gap = self.gap or trouble or self._missing_ranks()
        return steps

    def _missing_ranks(self) -> str | None:
        missing = self.context.record.missing_ranks()
        return f"no evidence from rank {listed(map(str, missing))}" if missing else None

    def _cite_sites(self, seen: list[Seen]) -> None:
        processes: dict[str, set[str]] = {}
        for one in seen:
            processes.setdefault(_source_of(one.site), set()).add(one.stamp.id)
        for site, ids in processes.items():
            self.cite(site + (f" in {counted(len(ids), 'process')}" if len(ids) > 1 else ""))


def _source_of(site: Site) -> str:
    if site.label == "reported":
        return f"reported at {site.where}"
    if site.label == "artifact":
        return site.where
    is_unnamed = site.name == f"probe.{site.where}"
    return "seen in " + _PLACES.get(site.where, "the training run" if is_unnamed else site.where)
