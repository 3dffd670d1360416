"""Checks the rank and the DoRA magnitudes of a saved adapter."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from asrun_verify.artifacts import lora
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.checks.requests import amount_of
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.topics.lora.adapter import (
    AdapterFacts,
    SavedAdapter,
    adapter_of,
    may_be_converted,
)
from asrun_verify.values.numbers import count
from asrun_verify.values.wording import counted, listed


class Ranks(NamedTuple):
    """The rank of each module of a saved adapter, and the `rank_pattern` of its config."""

    by_module: dict[str, int]
    pattern: Any
    is_bare: bool

    def configured(self, request: Any) -> dict[str, Any]:
        """Return the rank that `request` gives each module that it decides.

        A bare file does not say which modules were given a rank of their own, as convolutions often are.
        There, the modules with other ranks are left out if any module has the configured one.
        """
        ranks = AdapterFacts(dict(self.by_module), []).configured_ranks(request, self.pattern)
        fitting = {module: rank for module, rank in ranks.items() if count(rank) == self.by_module[module]}
        return fitting if self.is_bare and fitting else ranks


class LoraRank(Check[Ranks], frozen=True):
    """Each module's LoRA matrices have the rank `r`, or the one that `rank_pattern` gives it."""

    id = "lora_rank"
    rules_out = "An adapter that was built with another rank, or a config that belongs to other tensors."
    cannot_see = "The scaling by lora_alpha."
    next_step = "Check the LoraConfig that reached `get_peft_model`."

    def gather(self, sources: Sources) -> Ranks:
        if sources.field.setting == "lora.rank_pattern" and not sources.request:
            raise NotApplicable("no pattern")
        adapter = adapter_of(sources, bare=True)
        config = adapter.config
        ranks = {module: rank for module, rank in adapter.facts.ranks.items() if rank is not None}
        if may_be_converted(sources) and config.get("init_lora_weights", adapter.is_bare) is True:
            raise NotApplicable("the save may have converted it to a plain adapter, of twice the rank")
        if config.get("target_parameters"):  # Their matrices stack the ranks of all experts.
            ranks = {name: ranks[name] for name in lora.selected(ranks, config)}
            request = sources.request
            if isinstance(request, dict) and not Ranks(ranks, None, False).configured(request):
                raise Unobserved("the pattern may name parameters, whose saved matrices hold every expert")
        if not ranks:
            raise Unobserved("the adapter has no matrix to take a rank from")
        if not isinstance(sources.request, dict):
            amount_of(sources.request)
        if adapter.is_bare and isinstance(sources.request, dict):
            raise Unobserved(f"{adapter.path} may name the modules in its own way")
        return Ranks(ranks, config.get("rank_pattern"), adapter.is_bare)

    def judge(self, request: Any, evidence: Ranks) -> Outcome:
        ranks, configured = evidence.by_module, evidence.configured(request)
        if isinstance(request, dict) and not configured:
            return Outcome(False, "no adapted module that the pattern matches")
        if wrong := [module for module, rank in configured.items() if count(rank) != ranks[module]]:
            return Outcome(False, f"rank {ranks[wrong[0]]} in {listed(wrong, 2)}")
        found = listed(map(str, sorted({ranks[module] for module in configured})))
        return Outcome(
            True,
            f"rank {found} in {counted(len(configured), 'module')}"
            if configured
            else "no module at this rank",
        )

    def failures(self, request: Any, evidence: Ranks) -> Iterable[Failure]:
        doubled = {module: 2 * evidence.by_module[module] for module in evidence.configured(request)}
        yield Failure("twice the rank", request, evidence._replace(by_module=evidence.by_module | doubled))


class LoraMagnitudes(Check[SavedAdapter], frozen=True):
    """The adapter has DoRA's magnitude vectors if, and only if, `use_dora` is set."""

    id = "lora_magnitudes"
    rules_out = "DoRA that ran as plain LoRA, or the reverse."
    cannot_see = "Whether the magnitudes moved."
    next_step = "Check the LoraConfig that reached `get_peft_model`."

    def gather(self, sources: Sources) -> SavedAdapter:
        if not isinstance(sources.request, bool):
            raise NotApplicable("neither on nor off")
        return adapter_of(sources)

    def judge(self, request: Any, evidence: SavedAdapter) -> Outcome:
        having = sum("magnitude_vector" in parts for parts in evidence.modules.values())
        return Outcome(
            bool(having) == request, f"magnitudes in {having:,} of {counted(len(evidence.modules), 'module')}"
        )
