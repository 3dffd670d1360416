"""The tokens that the model was fed, and which of them carried loss."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import msgspec

from asrun_schema import probe_evidence as seen
from asrun_schema.probe_evidence import Tokens
from asrun_verify import sightings as probes
from asrun_verify.checks.artifacts.defaults import amount_of
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.checks.probes.share import FewFlawed, Share
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.subject import Sources

_MASKS_THE_PROMPT = {"assistant_only_loss": True, "completion_only_loss": True, "train_on_inputs": False}
_MOSTLY_PADDING = 0.75
_ENOUGH_TEXTS = 200


def fed(sources: Sources) -> Tokens:
    """The counts of all ranks, added up."""
    total, lengths = Tokens(), Counter[int]()
    for part in probes.every(sources, Tokens):
        lengths.update(part.lengths)
        total.beyond_vocabulary = max(total.beyond_vocabulary, part.beyond_vocabulary)
        for name in set(Tokens.__struct_fields__) - {"lengths", "beyond_vocabulary"}:
            setattr(total, name, getattr(total, name) + getattr(part, name))
    total.lengths = {max(lengths): lengths[max(lengths)]} if lengths else {}
    return total


def _causal(sources: Sources) -> Tokens:
    tokens = fed(sources)
    if not tokens.causal or tokens.causal < 0.9 * (tokens.texts - tokens.without_loss):
        raise NotApplicable("the labels are not the next tokens")
    return tokens


class MaskFed(Check[tuple[str, Tokens]], frozen=True):
    """The batches that the model was fed carry loss on some tokens, and not on those that the request masks.

    A request that keeps prompts out of the loss needs texts whose loss begins late. Padding and the first
    token of a text never carry loss, so they are not counted as masked.
    """

    id = "mask_fed"
    rules_out = "A mask that never ran, that a collator overwrote, or that left nothing to learn from."
    cannot_see = "Which mask ran, and labels that a loss function masks by itself."
    next_step = (
        "Look at the labels of one collated batch: pre-tokenized rows and collators often drop a mask."
    )

    def gather(self, sources: Sources) -> tuple[str, Tokens]:
        setting, request = sources.field.setting or "", sources.request
        masks_prompt = _MASKS_THE_PROMPT.get(setting)
        if masks_prompt is not None and request is not masks_prompt:
            others = [name for name, on in _MASKS_THE_PROMPT.items() if sources.setting(name) is on]
            if request is None or others or setting == "assistant_only_loss":
                raise NotApplicable("it asks for no mask, and another setting may")
        tokens = fed(sources)
        if not tokens.eligible:
            raise Unobserved("the batches have no labels that line up with their tokens")
        if masks_prompt is None and request and tokens.supervised == tokens.eligible:
            probes.ending(sources)  # A mask of rare words may have had nothing to remove yet.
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
            yield Failure("the opposite request", not request, evidence)
        elif request:
            yield Failure(
                "no mask", request, (setting, msgspec.structs.replace(tokens, supervised=tokens.eligible))
            )


class EndSupervised(FewFlawed, frozen=True):
    """The token that ends a turn carries loss, so that the model learns to stop.

    Answers that have no such token at all are a warning: nothing asked for one.
    """

    id = "end_supervised"
    rules_out = "An end-of-turn token that is masked, as when it is also the pad token."
    cannot_see = "An end-of-turn token that the tokenizer does not mark as one."
    next_step = "Give the tokenizer a pad token of its own, and keep the end of the turn inside the mask."

    def gather(self, sources: Sources) -> Share:
        tokens = _causal(sources)
        if tokens.end_supervised or tokens.end_masked:
            flawed = tokens.end_masked if tokens.end_supervised < tokens.end_masked / 2 else 0
            return Share(
                flawed, flawed + tokens.end_supervised, "texts that end a turn have no loss on that token"
            )
        if sources.field.setting == "add_eos_token" and sources.request:
            return Share(tokens.causal, tokens.causal, "texts have no end-of-turn token")
        if tokens.prompt_masked < tokens.causal / 2:
            raise Unobserved("no text holds an end-of-turn token")
        return Share(
            tokens.causal, tokens.causal, "answers have no end-of-turn token to learn to stop from", True
        )


class SinglePrefix(FewFlawed, frozen=True):
    """Texts begin with the beginning-of-sequence token once, and not twice."""

    id = "single_prefix"
    rules_out = "Templated text that was tokenized with special tokens again."
    cannot_see = "A doubled prefix that is not the tokenizer's BOS or CLS token."
    next_step = "Tokenize templated text with `add_special_tokens=False`."

    def gather(self, sources: Sources) -> Share:
        tokens = fed(sources)
        if not tokens.prefixed:
            raise Unobserved("no text begins with such a token")
        return Share(tokens.doubled_prefix, tokens.prefixed, "texts begin with it twice")


class PaddingMasked(FewFlawed, frozen=True):
    """Padding carries no loss. Batches that are over three quarters padding are a warning."""

    id = "padding_masked"
    tolerated = 0.1
    noted = 0.0
    rules_out = "Labels that were copied from the padded ids."
    cannot_see = "A loss that ignores the pad id by itself, so outside Trainer this only warns."
    next_step = "Set the labels to -100 wherever the attention mask is 0."

    def gather(self, sources: Sources) -> Share:
        tokens = fed(sources)
        padding = max(tokens.padding, tokens.padding_supervised)
        if not padding or not tokens.eligible:
            raise Unobserved("no batch with labels had padding")
        excused = bool(tokens.padding_supervised) and probes.plan(sources).framework != "transformers"
        share = (
            f"padding tokens carry loss ({tokens.padding / (tokens.padding + tokens.tokens):.0%} "
            "of the input is padding)"
        )
        return Share(tokens.padding_supervised, padding, share, excused)


class PaddingShare(Check[Tokens], frozen=True):
    """A request for no padding left almost none. Otherwise, input that is over 75% padding is a warning."""

    id = "padding_share"
    rules_out = "Padding-free batches that are padded."
    cannot_see = "Padding in batches that have neither an attention mask nor a pad id."
    next_step = "Check that the collator is the trainer's own."

    def gather(self, sources: Sources) -> Tokens:
        if sources.field.setting == "padding_free" and not sources.request:
            raise NotApplicable("padding is allowed")
        return fed(sources)

    def judge(self, request: Any, evidence: Tokens) -> Outcome:
        share = evidence.padding / max(1, evidence.padding + evidence.tokens)
        observed = f"{share:.0%} of the input is padding"
        flat = evidence.packed_rows > 0 or share < 0.01
        return Outcome(request is not True or flat, observed, observed if share > _MOSTLY_PADDING else None)

    def failures(self, request: Any, evidence: Tokens) -> Iterable[Failure]:
        yield Failure(
            "padded rows", request, msgspec.structs.replace(evidence, padding=evidence.tokens, packed_rows=0)
        )


class BoundariesFed(FewFlawed, frozen=True):
    """Rows that were joined into one came with position ids, or other marks of their edges."""

    id = "boundaries_fed"
    guard = True
    rules_out = "A collator that flattens a batch and drops its boundaries, so that texts see one another."
    cannot_see = "Batches of one row, and an attention kernel that ignores the marks."
    next_step = "Keep the position ids that the flattening collator returns, and add no attention mask."

    def gather(self, sources: Sources) -> Share:
        if sources.request is not True:
            raise NotApplicable("nothing is asked")
        loader, tokens = probes.latest(sources, seen.Loader), fed(sources)
        joined = set(loader.fed_sizes) == {1} and max(loader.sizes, default=1) > 1
        if not joined or seen.IN_FORCE + "boundary_marks" in sources.subject.record.seen:
            raise NotApplicable("the rows were not joined, or their edges are marked in another way")
        return Share(tokens.rows - tokens.packed_rows, tokens.rows, "joined rows have no boundaries")


class LengthLimit(Check[Tokens], frozen=True):
    """The longest text that was fed is exactly as long as the limit. A limit that none reached is
    unobserved."""

    id = "length_limit"
    rules_out = "A limit that was not applied, or a lower one that cut the texts instead."
    cannot_see = "Limits on a part of a text, such as the prompt."
    next_step = "Check the key's name for this version, and any limit in the tokenizer or the collator."

    def gather(self, sources: Sources) -> Tokens:
        limit, tokens = amount_of(sources.request), fed(sources)
        ((longest, count),) = tokens.lengths.items()
        # Many texts of one length that lack the ending which the others have were cut there.
        cut = count >= max(8, tokens.texts / 5) and tokens.ends_in_eos <= tokens.texts - 0.8 * count
        if longest < limit and not (
            cut and tokens.ends_in_eos and not tokens.packed_rows and not sources.setting("packing")
        ):
            raise Unobserved(f"no text reached the limit; the longest had {longest:,} tokens")
        if sources.field.origin == "default" and longest != limit:
            raise Unobserved("left at its default, and the script prepared the rows itself")
        return tokens

    def judge(self, request: Any, evidence: Tokens) -> Outcome:
        ((longest, count),) = evidence.lengths.items()
        return Outcome(
            0 <= longest - float(request) <= 1,
            f"{count:,} of {evidence.texts:,} texts at the greatest length, {longest:,}",
        )


class RowsKept(FewFlawed, frozen=True):
    """Few rows were dropped by TRL's preparation, or were fed with no token that carries loss."""

    id = "rows_kept"
    guard = True
    tolerated = 0.25
    noted = 0.02
    rules_out = "A length limit that cuts off the whole answer."
    cannot_see = "Rows that the script filters out itself."
    next_step = "Raise the length limit, or shorten the prompts."

    def gather(self, sources: Sources) -> Share:
        prepared = [p for p in probes.maybe(sources, seen.Prepared) if p.label == "train" and not p.packed]
        if prepared and prepared[-1].after < prepared[-1].before:
            sources.cite("probe SFTTrainer's prepared rows")
            return Share(prepared[-1].before - prepared[-1].after, prepared[-1].before, "rows were dropped")
        tokens = _causal(sources)
        if tokens.texts < _ENOUGH_TEXTS:
            probes.ending(sources)
        return Share(tokens.without_loss, tokens.texts, "texts were fed with no loss")


class Packing(Check[tuple[bool, Tokens]], frozen=True):
    """Rows are packed if and only if that was asked, and the texts of a packed row cannot see one another.

    Loss on the first token of a later text in a row is a warning.
    """

    id = "packing"
    rules_out = "Packing that did not happen, or an attention mask that erases its boundaries."
    cannot_see = "An attention kernel that ignores the position ids which mark the boundaries."
    next_step = "Feed packed rows with position ids and without a plain attention mask."

    def gather(self, sources: Sources) -> tuple[bool, Tokens]:
        label = "eval" if sources.field.setting == "eval_packing" else "train"
        prepared = [
            p for p in probes.maybe(sources, seen.Prepared) if (p.label == "train") == (label == "train")
        ]
        if label == "eval" and (sources.request is None or not prepared):
            raise NotApplicable("no evaluation set was prepared under it")
        tokens = fed(sources) if label == "train" else Tokens()
        packed = any(p.packed for p in prepared) or bool(tokens.packed_rows)
        if any(not one.boundaries for one in probes.maybe(sources, seen.Forwarded)):
            tokens.packed_under_mask = tokens.packed_rows
        if not isinstance(sources.request, bool) or (
            packed and not sources.request and not any(p.packed for p in prepared)
        ):
            if not tokens.packed_under_mask:
                raise NotApplicable("nothing is asked")
        elif sources.request and not packed and not tokens.padding:
            raise Unobserved("the rows are full, and show no boundaries")
        return packed, tokens

    def judge(self, request: Any, evidence: tuple[bool, Tokens]) -> Outcome:
        packed, tokens = evidence
        if tokens.packed_under_mask:
            return Outcome(
                False,
                f"{tokens.packed_under_mask:,} packed rows reached the model without their boundaries",
            )
        crossing = f"{tokens.boundaries_supervised:,} texts are predicted from the end of the one before"
        observed = (
            f"{tokens.texts:,} texts in {tokens.rows:,} rows"
            if tokens.rows
            else "packed rows"
            if packed
            else "plain rows"
        )
        return Outcome(request == packed, observed, crossing if tokens.boundaries_supervised else None)
