"""Reads the examples and tokens that the model was fed."""

from collections import Counter

import msgspec

from asrun_schema.probe_evidence.data import Samples
from asrun_schema.probe_evidence.tokens import Tokens, Vocabulary
from asrun_schema.values import Content
from asrun_verify.context import probes
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NeverReached, NotApplicable, Unobserved

FEWEST_EXAMPLES = 8
"""Fewer different examples than this may meet, or fall into one order, by chance."""
_LEAST_DISTINCT_SHARE = 0.8
"""Data with a smaller share of different examples has overlaps by itself."""
_NAMES_OF_DATA = (str, Content, list, dict)
_SPECIAL_TOKENS = {"bos_token": "start", "eos_token": "end", "pad_token": "pad"}


def never_reached(sources: Sources, reason: str) -> Unobserved:
    """Return the exception that says that the run never came to the point at which a setting acts.

    Only a probe that saw the whole run can say so. With incomplete evidence it is a plain `Unobserved`.
    """
    return Unobserved(f"{reason}, but {sources.gap}") if sources.gap else NeverReached(reason)


def examples_by_epoch(sources: Sources) -> dict[int, list[Samples]]:
    """Return the epochs of each rank, each with the examples of all its reports joined."""
    joined: dict[int, list[Samples]] = {}
    for rank, reports in probes.by_rank(sources, Samples).items():
        by_epoch: dict[int, Samples] = {}
        for report in reports:
            rows = by_epoch[report.epoch].rows if report.epoch in by_epoch else []
            by_epoch[report.epoch] = msgspec.structs.replace(report, rows=rows + report.rows)
        joined[rank] = list(by_epoch.values())
    return joined


def epochs_fed(sources: Sources) -> list[Samples]:
    """Return the epochs of the lowest rank."""
    return next(iter(examples_by_epoch(sources).values()))


def require_distinct(rows: list[int]) -> None:
    """Raise `Unobserved` if the examples are too few, or repeat too much, for an overlap to mean anything."""
    if len(rows) < FEWEST_EXAMPLES or len(set(rows)) < _LEAST_DISTINCT_SHARE * len(rows):
        raise Unobserved("too few different examples were fed to tell them apart")


def tokens_fed(sources: Sources) -> Tokens:
    """Add up the token counts of all ranks."""
    total, lengths = Tokens(), Counter[int]()
    for part in probes.every(sources, Tokens):
        lengths.update(part.lengths)
        total.beyond_vocabulary = max(total.beyond_vocabulary, part.beyond_vocabulary)
        for name, longest in part.parts.items():
            total.parts[name] = max(longest, total.parts.get(name, 0))
        for name in set(Tokens.__struct_fields__) - {"lengths", "beyond_vocabulary", "parts"}:
            setattr(total, name, getattr(total, name) + getattr(part, name))
    total.lengths = {max(lengths): lengths[max(lengths)]} if lengths else {}
    return total


def causal_tokens(sources: Sources) -> Tokens:
    """Return the token counts of a run that predicts next tokens, and raise `NotApplicable` for any other."""
    tokens = tokens_fed(sources)
    if not tokens.causal or tokens.causal < 0.9 * (tokens.texts - tokens.without_loss):
        raise NotApplicable("the labels are not the next tokens")
    return tokens


def note_unidentified_data(sources: Sources) -> None:
    """Mark the evidence as incomplete if the field names the data.

    A sound order or split says nothing about which data it is of.
    """
    if sources.field.setting in ("train_data", "eval_data") and isinstance(sources.request, _NAMES_OF_DATA):
        sources.gap = sources.gap or "that does not show which data was read"


def note_uncounted_token(sources: Sources) -> None:
    """Mark the evidence as incomplete if the field names a special token that the counts are not about.

    The counts go by the special tokens of the training's tokenizer, and a user-set token may be another one.
    """
    kind = _SPECIAL_TOKENS.get(sources.field.setting or "")
    if kind and isinstance(sources.request, str):
        used = [getattr(one, kind) for one in probes.maybe(sources, Vocabulary)]
        # The oldest records do not name the BOS and pad tokens.
        if sources.request not in used and (any(used) or (not used and sources.field.origin != "default")):
            sources.gap = sources.gap or "the training's tokenizer was not seen to have this token"
