"""Finds the settings that ask the script to multiply the learning rate, and their factors."""

import math
from contextlib import suppress
from typing import Any

from asrun_schema.probe_evidence.data import Loader
from asrun_schema.values import unpack
from asrun_verify.context import probes
from asrun_verify.context.sources import Sources
from asrun_verify.errors import Unobserved
from asrun_verify.settings.comparisons import canonical
from asrun_verify.settings.naming.related import (
    REFERENCE_BATCH,
    SCALES_BY_RANKS,
    SCALES_THE_RATE,
    SWITCHES_SCALING,
)
from asrun_verify.topics.length.progress import micro_batches_a_step
from asrun_verify.values.numbers import finite
from asrun_verify.values.patterns import Pattern

_USUAL_REFERENCES = (1, 256)


def _switched_on(sources: Sources, pattern: Pattern) -> dict[str, Any]:
    """Find the user-set keys of this form that are switched on, in whatever section."""
    found = {}
    for field in sources.context.fields:
        parts = field.name.lower().replace("-", "_").split(".")
        if field.origin != "default" and any(pattern.fullmatch(".".join(parts[-n:])) for n in (1, 2)):
            found[field.name] = canonical(unpack(field.value))
    return {name: value for name, value in found.items() if value and value != "off"}


def _is_switch(name: str, value: Any) -> bool:
    """Tell a switch, such as `--scale_lr 1`, from a factor, such as `--lr_scale 1`."""
    return finite(value) is None or (finite(value) == 1 and bool(SWITCHES_SCALING.search(name)))


def batch_scaling(sources: Sources) -> str | None:
    """Name the key that asks for a learning rate in proportion to the batch size or the ranks."""
    switches = [
        name for name, value in _switched_on(sources, SCALES_THE_RATE).items() if _is_switch(name, value)
    ]
    return next(iter([*switches, *_switched_on(sources, REFERENCE_BATCH)]), None)


def stated_factors(sources: Sources) -> list[float]:
    """List the factors that the settings give as numbers."""
    return [
        finite(v) or 1
        for name, v in _switched_on(sources, SCALES_THE_RATE).items()
        if not _is_switch(name, v)
    ]


def is_scaled(sources: Sources) -> bool:
    """Tell whether any setting asks the script to multiply the learning rate."""
    return bool(batch_scaling(sources)) or any(factor != 1 for factor in stated_factors(sources))


def batch_factors(sources: Sources) -> list[float]:
    """Compute the factors that the usual rules give for the batches seen. A script may have its own rule."""
    if not batch_scaling(sources):
        return []
    switches, ranks = str(_switched_on(sources, SCALES_THE_RATE)).lower(), sources.context.record.world_size
    factors: list[float] = [ranks] if SCALES_BY_RANKS.search(switches) else []
    with suppress(Unobserved, ValueError):
        loader = probes.latest(sources, Loader)
        examples = max(loader.sizes or loader.fed_sizes) * ranks * micro_batches_a_step(sources)
        stated = [
            size for size in map(finite, _switched_on(sources, REFERENCE_BATCH).values()) if size and size > 0
        ]
        factors = factors or [examples / size for size in stated or _USUAL_REFERENCES]
    return list(map(math.sqrt, factors)) if "sqrt" in switches else factors
