"""Which tokens carried loss."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec

from asrun_schema.probe_evidence.tokens import CompletionMask, Tokens
from asrun_verify.checks import finality
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.context import probes
from asrun_verify.context.examples import tokens_fed
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.readers.encoded import SUFFIXES, TokenCounts, count_tokens
from asrun_verify.record.evidence import Seen
from asrun_verify.record.file_roles import role_of
from asrun_verify.storage.parsed_files import Files
from asrun_verify.topics.tokens.turns_fed import has_turns, turns_fed
from asrun_verify.values.wording import listed, shown

_MASKS_THE_PROMPT = {"assistant_only_loss": True, "completion_only_loss": True, "train_on_inputs": False}


class Counts(NamedTuple):
    without: int
    masked: int


class Deltas(NamedTuple):
    reported: Counts | None
    recounted: TokenCounts | None
    per_step: bool = False


class LossTokenDelta(Check[Deltas], frozen=True):
    """The mask removed some loss tokens, and not all. A value of `False` or `None` must remove none.

    Observe `{"without": n, "with": m}`, the loss tokens without and with the mask; counts add up. The
    verifier counts again from encoded examples (Arrow, Parquet or JSON lines, with `labels` or a mask
    column) under `data` in the run's directory, anywhere in it, or under `--data`.
    """

    id = "loss_token_delta"
    rules_out = "A mask that never ran, or that left nothing to learn from."
    cannot_see = "Which mask ran: key the cache with `asrun.cache_key` for that."
    next_step = "Check that the mask reaches the encoder, and that no cache or collator replaces the labels."

    data: str | None = None

    def gather(self, sources: Sources) -> Deltas:
        tally = self._recount(sources)
        if tally and sources.field.name not in sources.subject.record.seen:
            return Deltas(None, tally)
        seen = sources.observations()
        return Deltas(_total(seen), tally, any(one.step for one in seen))

    def _recount(self, sources: Sources) -> TokenCounts | None:
        given, own = sources.subject.elsewhere.data, sources.subject.files
        files = given or own
        if files is None or own is None:
            return None
        under = self.data.rstrip("/") + "/" if self.data and not given else ""
        paths = [p for p in files.tree.sizes if (p + "/").startswith(under) and p.endswith(SUFFIXES)]
        named = bool(given or self.data)
        total = TokenCounts()
        counted = [
            path
            for path in paths
            if (named or role_of(path) == "shipped") and _add(total, files, path, named)
        ]
        if counted:
            sources.cite(f"file {listed(counted, 2)}")
        elif named:
            sources.gap = f"no encoded examples under {files.tree.name if given else self.data}"
        return total if counted else None

    def judge(self, request: Any, evidence: Deltas) -> Outcome:
        reported, tally, warning = evidence.reported, evidence.recounted, None
        stated = [reported] if reported else []
        if tally:
            shifted = Counts(tally.tokens - tally.rows, tally.supervised - tally.first_supervised)
            ways = [shifted, Counts(tally.tokens, tally.supervised)]
            if reported and reported not in ways and not evidence.per_step:
                if twin := next((way for way in ways if way.without == reported.without), None):
                    return Outcome(
                        False,
                        f"the run reported {_phrase(reported)}; its encoded examples hold {_phrase(twin)}",
                    )
                warning = f"the encoded examples ({_phrase(shifted)}) are not those that the run counted"
            stated.append(reported if reported in ways and reported else shifted)
        masks = request is not False and request is not None
        wrong = [c for c in stated if not (0 < c.masked < c.without if masks else 0 < c.masked == c.without)]
        counts = (wrong or stated)[0]
        figures = {"loss_tokens": {"without": counts.without, "with": counts.masked}}
        return Outcome(not wrong, _phrase(counts), warning, figures)

    def failures(self, request: Any, evidence: Deltas) -> Iterable[Failure]:
        total = evidence.reported.without if evidence.reported else 2
        if request is False or request is None:
            yield Failure(
                "a mask that ran although none was configured",
                request,
                Deltas(Counts(total, total - 1), None),
            )
        else:
            yield Failure("a mask that removed nothing", request, Deltas(Counts(total, total), None))
        yield Failure("a mask that removed everything", request, Deltas(Counts(total, 0), None))


def _add(total: TokenCounts, files: Files, path: str, needed: bool) -> bool:
    try:
        tally = files.stream(path, count_tokens)
    except Unobserved:
        if needed:
            raise
        return False
    if tally:
        total.add(tally)
    return bool(tally)


def _total(seen: list[Seen]) -> Counts:
    for one in seen:
        if not isinstance(one.value, dict) or not all(
            type(one.value.get(key)) is int for key in ("without", "with")
        ):
            raise Unobserved(f'{one.site.where} observed {shown(one.value)}, not {{"without": n, "with": m}}')
    return Counts(*(sum(one.value[key] * one.times for one in seen) for key in ("without", "with")))


def _phrase(counts: Counts) -> str:
    return f"{counts.masked:,} of {counts.without:,} loss tokens kept"


class MaskFed(Check[tuple[str, Tokens]], frozen=True):
    """The batches that the model was fed carry loss on some tokens, and not on those that the setting masks.

    A setting that keeps prompts out of the loss needs examples whose first tokens carry no loss. Padding and
    the first token of a text never carry loss, so they are not counted as masked.
    """

    id = "mask_fed"
    rules_out = "A mask that never ran, that a collator overwrote, or that left nothing to learn from."
    cannot_see = "Which mask ran, and labels that a loss function masks by itself."
    next_step = (
        "Look at the labels of one collated batch: pre-tokenized examples and collators often drop a mask."
    )

    def gather(self, sources: Sources) -> tuple[str, Tokens]:
        setting, request = sources.field.setting or "", sources.request
        masks_prompt = _MASKS_THE_PROMPT.get(setting)
        if masks_prompt is not None and request is not masks_prompt:
            others = [name for name, on in _MASKS_THE_PROMPT.items() if sources.setting(name) is on]
            if request is None or others or setting == "assistant_only_loss":
                raise NotApplicable("this setting turns no mask on, but another setting may")
        if not request and masks_prompt is None and probes.maybe(sources, CompletionMask):
            masks = probes.every(sources, CompletionMask)
            positions, supervised = sum(m.positions for m in masks), sum(m.supervised for m in masks)
            return setting, Tokens(eligible=positions, supervised=supervised)
        tokens = tokens_fed(sources)
        if not tokens.eligible:
            raise Unobserved("the batches have no labels that line up with their tokens")
        if masks_prompt is not None and tokens.supervised and not tokens.causal:
            raise Unobserved("the labels are not the next tokens, so the prompt has none to mask")
        if masks_prompt is None and request and tokens.supervised == tokens.eligible:
            probes.ending(sources)  # A mask of rare words may have had nothing to remove yet.
        if setting == "train_on_inputs" and has_turns(sources):
            return setting, _by_turns(sources, tokens)
        return setting, tokens

    def judge(self, request: Any, evidence: tuple[str, Tokens]) -> Outcome:
        setting, tokens = evidence
        agrees = tokens.supervised > 0
        if setting in _MASKS_THE_PROMPT:
            agrees = agrees and (tokens.prompt_masked >= tokens.causal / 4) == (
                request is _MASKS_THE_PROMPT[setting]
            )
        elif request:
            agrees = agrees and tokens.supervised < tokens.eligible
        figures = {"loss_tokens": {"without": tokens.eligible, "with": tokens.supervised}}
        return Outcome(
            agrees, f"loss on {tokens.supervised:,} of {tokens.eligible:,} tokens fed", figures=figures
        )

    def failures(self, request: Any, evidence: tuple[str, Tokens]) -> Iterable[Failure]:
        setting, tokens = evidence
        yield Failure("no loss at all", request, (setting, msgspec.structs.replace(tokens, supervised=0)))
        if setting in _MASKS_THE_PROMPT:
            yield Failure("the opposite setting", not request, evidence)
        elif request:
            yield Failure(
                "no mask", request, (setting, msgspec.structs.replace(tokens, supervised=tokens.eligible))
            )

    def is_final(self, sources: Sources) -> bool:
        """Call it final when a fair sample has its prompts all masked, or none."""
        tokens = tokens_fed(sources)
        return finality.is_fair_sample(sources) and tokens.prompt_masked in (0, tokens.causal)


def _by_turns(sources: Sources, tokens: Tokens) -> Tokens:
    """A framework may train on what the user says, and still mask the header of each turn."""
    turns = turns_fed(sources)
    if not sources.request and {"user", "human"} & set(sources.setting("roles_to_train", [])):
        raise NotApplicable("the user's role is among those to train on")
    return msgspec.structs.replace(
        tokens, causal=turns.turns, prompt_masked=turns.turns - turns.prompts_with_loss
    )
