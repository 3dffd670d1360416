"""Checks which tokens carried loss."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec.structs import replace

from asrun_schema.probe_evidence.tokens import CompletionMask, Tokens
from asrun_verify.checks import finality
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.context import probes
from asrun_verify.context.examples import tokens_fed
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.readers.encoded import SUFFIXES, TokenCounts, count_tokens
from asrun_verify.record.evidence import Seen
from asrun_verify.record.file_roles import role_of
from asrun_verify.storage.parsed_files import Files
from asrun_verify.topics.tokens.roles import OtherRolesMasked
from asrun_verify.topics.tokens.turns import HistoryMasked, RolesTrained, has_turns, turns_fed
from asrun_verify.values.wording import listed, shown

_MASKS_THE_PROMPT = {"assistant_only_loss": True, "completion_only_loss": True, "train_on_inputs": False}
"""The value with which each of these settings keeps the prompt out of the loss."""


class LossTokens(NamedTuple):
    """The number of tokens that carry loss without the mask, and with it."""

    without: int
    masked: int

    def describe(self) -> str:
        return f"{self.masked:,} of {self.without:,} loss tokens kept"


class MaskCounts(NamedTuple):
    """The loss tokens that the run reported, and those that the verifier counted in the encoded examples."""

    reported: LossTokens | None
    recounted: TokenCounts | None
    per_step: bool = False
    """Whether the run reported within its steps, and so may have counted an example twice, or never."""


class LossTokenDelta(Check[MaskCounts], frozen=True):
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

    def gather(self, sources: Sources) -> MaskCounts:
        recounted = self._recount(sources)
        if recounted and sources.field.name not in sources.context.record.seen:
            return MaskCounts(None, recounted)
        seen = sources.observations()
        return MaskCounts(_reported(seen), recounted, any(one.step for one in seen))

    def _recount(self, sources: Sources) -> TokenCounts | None:
        given, own = sources.context.elsewhere.data, sources.context.files
        if own is None:
            return None
        files, is_named = given or own, bool(given or self.data)
        under = self.data.rstrip("/") + "/" if self.data and not given else ""
        total, counted = TokenCounts(), []
        for path in files.tree.sizes:
            if not (path + "/").startswith(under) or not path.endswith(SUFFIXES):
                continue
            if (is_named or role_of(path) == "shipped") and (counts := _count_file(files, path, is_named)):
                total.add(counts)
                counted.append(path)
        if counted:
            sources.cite(f"file {listed(counted, 2)}")
        elif is_named:
            sources.gap = f"no encoded examples under {files.tree.name if given else self.data}"
        return total if counted else None

    def judge(self, request: Any, evidence: MaskCounts) -> Outcome:
        reported, warning = evidence.reported, None
        stated = [reported] if reported else []
        if evidence.recounted:
            ways = _ways_to_count(evidence.recounted)
            if reported and reported not in ways and not evidence.per_step:
                if same_data := next((way for way in ways if way.without == reported.without), None):
                    held = f"its encoded examples hold {same_data.describe()}"
                    return Outcome(False, f"the run reported {reported.describe()}; {held}")
                warning = f"the encoded examples ({ways[0].describe()}) are not those that the run counted"
            stated.append(reported if reported and reported in ways else ways[0])
        wrong = [each for each in stated if not _fits(request, each)]
        counts = (wrong or stated)[0]
        figures = {"loss_tokens": {"without": counts.without, "with": counts.masked}}
        return Outcome(not wrong, counts.describe(), warning, figures)

    def failures(self, request: Any, evidence: MaskCounts) -> Iterable[Failure]:
        total = (evidence.reported or _ways_to_count(evidence.recounted or TokenCounts())[0]).without

        def keeping(tokens: int) -> MaskCounts:
            return MaskCounts(LossTokens(total, tokens), None)

        if _is_a_mask(request):
            yield Failure("a mask that removed nothing", request, keeping(total))
        else:
            yield Failure("a mask that ran although none was configured", request, keeping(total - 1))
        yield Failure("a mask that removed everything", request, keeping(0))


def _is_a_mask(request: Any) -> bool:
    return request is not False and request is not None


def _fits(request: Any, counts: LossTokens) -> bool:
    if _is_a_mask(request):
        return 0 < counts.masked < counts.without
    return 0 < counts.masked == counts.without


def _ways_to_count(counts: TokenCounts) -> list[LossTokens]:
    """Count the loss tokens without each example's first token, which is never predicted, and with it."""
    shifted = LossTokens(counts.tokens - counts.rows, counts.supervised - counts.first_supervised)
    return [shifted, LossTokens(counts.tokens, counts.supervised)]


def _count_file(files: Files, path: str, is_needed: bool) -> TokenCounts | None:
    """Count the tokens of one file. One that cannot be read is skipped, unless the user pointed to it."""
    try:
        return files.stream(path, count_tokens)
    except Unobserved:
        if is_needed:
            raise
        return None


def _reported(seen: list[Seen]) -> LossTokens:
    keys = ("without", "with")
    for one in seen:
        if not isinstance(one.value, dict) or not all(type(one.value.get(key)) is int for key in keys):
            raise Unobserved(f'{one.site.where} observed {shown(one.value)}, not {{"without": n, "with": m}}')
    return LossTokens(*(sum(one.value[key] * one.times for one in seen) for key in keys))


class MaskedTokens(NamedTuple):
    """The tokens that were fed, and the setting whose mask they are judged for."""

    setting: str
    tokens: Tokens


def _mask_may_act_later(judged: Judged[MaskedTokens]) -> None:
    """Wait for the end of the launch: a mask of rare words may have had nothing to remove yet."""
    setting, tokens = judged.evidence
    if setting not in _MASKS_THE_PROMPT and judged.sources.request and tokens.supervised == tokens.eligible:
        probes.ending(judged.sources)


def _a_configured_mask_is_wrong(judged: Judged[MaskedTokens]) -> None:
    """Abstain on `loss_mask` itself if a setting says which tokens are to carry loss, and others do."""
    if judged.evidence.setting != "loss_mask":
        return
    parts: list[tuple[str, Check[Any]]] = [
        *((setting, MaskFed()) for setting in _MASKS_THE_PROMPT),
        ("assistant_only_loss", OtherRolesMasked()),
        ("mask_history", HistoryMasked()),
        ("roles_to_train", RolesTrained()),
    ]
    context = judged.sources.context
    for setting, check in parts:
        if (field := context.by_setting.get(setting)) and (
            fault := _fault(judged, check, Sources(context, field))
        ):
            raise Unobserved(f"{fault}; see {field.name}")


def _fault(judged: Judged[MaskedTokens], check: Check[Any], sources: Sources) -> str | None:
    """Return what a check saw, if it disagrees with another field and has no excuse."""
    with suppress(NotApplicable, Unobserved):
        if not (other := judged.consult(check, sources)).outcome.agrees:
            for excuse in check.excuses:
                excuse(other)
            return other.outcome.observed
    return None


class MaskFed(Check[MaskedTokens], frozen=True):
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
    excuses = (_mask_may_act_later,)
    doubts = (_a_configured_mask_is_wrong,)

    def gather(self, sources: Sources) -> MaskedTokens:
        setting, request = sources.field.setting or "", sources.request
        masks_prompt = _MASKS_THE_PROMPT.get(setting)
        if masks_prompt is not None and request is not masks_prompt:
            others = [name for name, on in _MASKS_THE_PROMPT.items() if sources.setting(name) is on]
            if request is None or others or setting == "assistant_only_loss":
                raise NotApplicable("this setting turns no mask on, but another setting may")
        if not request and masks_prompt is None and probes.maybe(sources, CompletionMask):
            masks = probes.every(sources, CompletionMask)
            positions, supervised = sum(m.positions for m in masks), sum(m.supervised for m in masks)
            return MaskedTokens(setting, Tokens(eligible=positions, supervised=supervised))
        tokens = tokens_fed(sources)
        if not tokens.eligible:
            raise Unobserved("the batches have no labels that line up with their tokens")
        if masks_prompt is not None and tokens.supervised and not tokens.causal:
            raise Unobserved("the labels are not the next tokens, so the prompt has none to mask")
        if setting == "train_on_inputs" and has_turns(sources):
            tokens = _count_by_turns(sources, tokens)
        return MaskedTokens(setting, tokens)

    def judge(self, request: Any, evidence: MaskedTokens) -> Outcome:
        setting, tokens = evidence
        agrees = tokens.supervised > 0
        if setting in _MASKS_THE_PROMPT:
            masks_prompts = tokens.prompt_masked >= tokens.causal / 4
            agrees = agrees and masks_prompts == (request is _MASKS_THE_PROMPT[setting])
        elif request:
            agrees = agrees and tokens.supervised < tokens.eligible
        figures = {"loss_tokens": {"without": tokens.eligible, "with": tokens.supervised}}
        return Outcome(
            agrees, f"loss on {tokens.supervised:,} of {tokens.eligible:,} tokens fed", figures=figures
        )

    def failures(self, request: Any, evidence: MaskedTokens) -> Iterable[Failure]:
        setting, tokens = evidence
        yield Failure("no loss at all", request, MaskedTokens(setting, replace(tokens, supervised=0)))
        if setting in _MASKS_THE_PROMPT:
            yield Failure("the opposite setting", not request, evidence)
        elif request:
            unmasked = replace(tokens, supervised=tokens.eligible)
            yield Failure("no mask", request, MaskedTokens(setting, unmasked))

    def is_final(self, sources: Sources) -> bool:
        """Call it final when a fair sample has its prompts all masked, or none."""
        tokens = tokens_fed(sources)
        return finality.is_fair_sample(sources) and tokens.prompt_masked in (0, tokens.causal)


def _count_by_turns(sources: Sources, tokens: Tokens) -> Tokens:
    """Count the masked prompts turn by turn, and not by the first token of each text.

    A framework may train on what the user says, and still mask the header of each turn.
    """
    turns = turns_fed(sources)
    if not sources.request and {"user", "human"} & set(sources.setting("roles_to_train", [])):
        raise NotApplicable("the user's role is among those to train on")
    return replace(tokens, causal=turns.turns, prompt_masked=turns.turns - turns.prompts_with_loss)
