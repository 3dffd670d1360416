"""Holds a later step's config, vocabulary, end tokens and chat template against the training's."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.exports import TrainedConfig, TrainedSetup, TrialTexts
from asrun_schema.probe_evidence.tokens import Vocabulary
from asrun_schema.values import Content
from asrun_verify.artifacts.model_setup import ModelSetup, setups_in, vocabulary_digest
from asrun_verify.artifacts.tokenization import MERGES, NAME_IN_GGUF, ORDER
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.context import probes
from asrun_verify.context.sources import LaunchContext, Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.values.wording import counted, listed, shown

_LENGTH = "max_position_embeddings"
_SCALED_BY_LENGTH = ("dynamic", "yarn", "longrope")


class Setups(NamedTuple):
    """What the model had in training, and what each model that the step saved has."""

    trained: TrainedSetup
    saved: list[ModelSetup]
    trials: Sequence[str] = ()
    """The digests of the ids that the saved tokenizer.json gives the trial texts, if it was tried."""

    @property
    def then(self) -> str:
        return "in training" if self.trained.origin == "training" else "in its source"

    def with_each(self, **changes: Any) -> "Setups":
        return self._replace(saved=[each._replace(**changes) for each in self.saved])


def _read(context: LaunchContext) -> list[ModelSetup]:
    if context.files is None:
        raise NotApplicable("the saved files are not at hand")
    return setups_in(context.files)


def _setups(sources: Sources, part: str, title: str) -> Setups:
    """Gather the saved models that have this part of a setup."""
    saved = [each for each in sources.once(_read) if getattr(each, part)]
    if not saved:
        raise Unobserved(f"the step saved no {title} that asrun can read")
    for each in saved:
        sources.cite(f"file {each.name}" if each.name else f"the saved {title}")
    return Setups(probes.latest(sources, TrainedSetup), saved)


def _in(saved: ModelSetup) -> str:
    return f" in {saved.name}" if saved.name else ""


def _is_same(first: Any, second: Any) -> bool:
    """Compare two values of a config. GGUF keeps its numbers as float32."""
    if isinstance(first, (list, tuple)) and isinstance(second, (list, tuple)):
        return len(first) == len(second) and all(map(_is_same, first, second))
    if isinstance(first, (int, float)) and isinstance(second, (int, float)):
        return first == second or (
            float in (type(first), type(second)) and math.isclose(first, second, rel_tol=1e-6)
        )
    return bool(first == second)


def _comparable(trained: TrainedConfig, saved: ModelSetup) -> dict[str, tuple[Any, Any]]:
    """Pair the trained values with those that a loader of the saved model would take."""
    was, now = {"rope.partial_rotary_factor": 1.0} | trained.values, saved.config
    if not saved.name:
        now = {"rope.type": "default"} | trained.defaults | now
    else:
        was = {key: value for key, value in was.items() if value is not None}
        if "num_attention_heads" in now and "rope.theta" in was:
            now = {"rope.theta": 10_000.0} | now  # llama.cpp's own default.
        if was.get("rope.type") not in ("default", "linear", "yarn") and now.get("rope.type") == "default":
            was.pop("rope.type", None)  # Other scalings become tensors, and are compared with the weights.
        if "rope.alpha" in was:  # The converter works this factor into the other rotary values.
            was = {key: value for key, value in was.items() if not key.startswith(("rope.", _LENGTH))}
    return {key: (value, now[key]) for key, value in was.items() if key in now}


class TrainedConfigKept(Check[Setups], frozen=True):
    """Each value of the saved config that acts on the outputs is the one that the model trained with: rope,
    sizes, activation, tying and the like. Dropout, the cache, the dtype and versions may differ, and
    transformers 4 and 5 may spell a value differently. A shorter context is a warning."""

    id = "config_kept"
    rules_out = "The trained tensors in another model, such as one with another `rope_theta`."
    cannot_see = "A value that only one of the two configs has, and what a GGUF architecture implies."
    next_step = (
        "Give the step the config that the training used, and remove any option that overrides this value."
    )

    def gather(self, sources: Sources) -> Setups:
        setups = _setups(sources, "config", "config")
        trained = setups.trained.config
        if not (trained and all(_comparable(trained, each) for each in setups.saved)):
            raise Unobserved("the saved config has no value in common with the trained one")
        return setups

    def judge(self, request: Any, evidence: Setups) -> Outcome:
        trained, count, warning = evidence.trained.config or TrainedConfig({}), 0, None
        for saved in evidence.saved:
            values = _comparable(trained, saved)
            if trained.values.get("rope.type") not in _SCALED_BY_LENGTH:
                was, now = values.pop(_LENGTH, (0, 0))
                if type(was) is type(now) is int and now < was:
                    warning = f"the context is {now:,} tokens{_in(saved)}, and was {was:,} {evidence.then}"
            changed = [
                f"{key.replace('rope.', 'rope_')} {shown(now)} ({shown(was)} {evidence.then})"
                for key, (was, now) in values.items()
                if not _is_same(was, now)
            ]
            if changed:
                return Outcome(False, listed(changed, 3) + _in(saved))
            count = max(count, len(values))
        return Outcome(True, f"{counted(count, 'value')} as {evidence.then}", warning)

    def failures(self, request: Any, evidence: Setups) -> Iterable[Failure]:
        saved = evidence.saved[0]
        keys = [
            key for key in _comparable(evidence.trained.config or TrainedConfig({}), saved) if key != _LENGTH
        ]
        for key in keys[:1]:
            yield Failure(
                f"another {key}", request, evidence.with_each(config=saved.config | {key: "another"})
            )


def _tokens_are_respelled(judged: Judged[Setups]) -> None:
    if any(each.respells_tokens for each in judged.evidence.saved):
        raise Unobserved("GGUF spells the tokens of this kind of tokenizer in its own way")


class TrainedVocabularyKept(Check[Setups], frozen=True):
    """Every token that the model trained with, added ones included, has the same id in the saved tokenizer.
    Further tokens are a warning."""

    id = "vocabulary_kept"
    rules_out = "The base's tokenizer in place of the one with added tokens, or another model's."
    cannot_see = "Merges, normalisers and pre-tokenizers, which `tokenization_kept` compares."
    next_step = "Save the tokenizer from the training's directory, and not the base's."
    excuses = (_tokens_are_respelled,)

    def gather(self, sources: Sources) -> Setups:
        return _setups(sources, "tokens", "vocabulary")

    def judge(self, request: Any, evidence: Setups) -> Outcome:
        (size, digest), warning = evidence.trained.vocabulary or (0, ""), None
        for saved in evidence.saved:
            ids = {token: number for number, token in saved.tokens.items() if number < size}
            # Where the trained tokenizer was never saved, only the training's own digest of it is known.
            if digest != vocabulary_digest(saved.tokens, size) and digest != Vocabulary.of(ids, None).digest:
                count = max(saved.tokens) + 1
                if count < size:
                    found = counted(count, "token")
                    if saved.padding:
                        found = f"{counted(len(saved.tokens), 'token')} and {saved.padding:,} of padding"
                    return Outcome(
                        False, f"{found}{_in(saved)}, and {counted(size, 'token')} {evidence.then}"
                    )
                return Outcome(False, f"other tokens or ids{_in(saved)} than {evidence.then}")
            if added := [
                token for number, token in saved.tokens.items() if number >= evidence.trained.tokens
            ]:
                warning = f"the tokenizer has {listed(map(shown, added), 2)}, which it lacked {evidence.then}"
        return Outcome(True, f"the ids of {counted(size, 'token')} as {evidence.then}", warning)

    def failures(self, request: Any, evidence: Setups) -> Iterable[Failure]:
        tokens = evidence.saved[0].tokens
        other = tokens | {min(tokens): tokens[min(tokens)] + " again"}
        yield Failure("another token in one place", request, evidence.with_each(tokens=other))


def _other_rules(trained: TrainedSetup, saved: ModelSetup) -> list[str]:
    """Name the rules that both tokenizers have, and that read otherwise."""
    other = [name for name, digest in saved.rules.items() if trained.rules.get(name, digest) != digest]
    return [name for name in other if name != ORDER or MERGES not in other]


def _rules_may_be_respelled(judged: Judged[Setups]) -> None:
    """Abstain if no trial text showed a difference, unless that is in rules which have only one spelling."""
    trained, saved, trials = judged.evidence
    is_certain = any(
        MERGES in (other := _other_rules(trained, each)) or (each.name and other) for each in saved
    )
    if not is_certain and (not trials or trials == trained.trials):
        why = "every trial text gets the same ids" if trials else "the tokenizers could not be tried"
        raise Unobserved(f"{judged.outcome.observed}, but it may be another spelling: {why}")


def _gguf_only_names_its_rules(judged: Judged[Setups]) -> None:
    trained, saved, _ = judged.evidence
    if any(trained.rules.keys() - {NAME_IN_GGUF} != each.rules.keys() - {NAME_IN_GGUF} for each in saved):
        raise Unobserved(
            f"{judged.outcome.observed}, but GGUF only names its pre-tokenizer, which `manifest replay` tries"
        )


class TrainedTokenizationKept(Check[Setups], frozen=True):
    """The saved tokenizer has the merges, the normaliser and the pre-tokenizer that the model trained with.
    Rules that read otherwise are contradicted if they give some fixed texts other ids, or if a merge was lost
    or added. Otherwise they may be another spelling of the same, and are unobserved."""

    id = "tokenization_kept"
    rules_out = "A tokenizer with the trained vocabulary that cuts a text into other tokens."
    cannot_see = "What llama.cpp does under a pre-tokenizer's name, and options that a loader applies itself."
    next_step = "Copy tokenizer.json from the training's directory, or save it with the same transformers."
    excuses = (_rules_may_be_respelled,)
    doubts = (_gguf_only_names_its_rules,)

    def gather(self, sources: Sources) -> Setups:
        trials = [digest for each in probes.maybe(sources, TrialTexts) for digest in each.digests]
        return _setups(sources, "rules", "tokenizer rules")._replace(trials=trials)

    def judge(self, request: Any, evidence: Setups) -> Outcome:
        trained, then = evidence.trained, evidence.then
        for saved in evidence.saved:
            if other := _other_rules(trained, saved):
                observed = f"a change of the tokenizer's {listed(other)}{_in(saved)} from that {then}"
                pairs = zip(trained.trials, () if saved.name else evidence.trials, strict=False)
                if differing := sum(was != now for was, now in pairs):
                    observed += f", with other ids for {differing} of {len(trained.trials)} trial texts"
                return Outcome(False, observed)
        is_whole = not any(each.name for each in evidence.saved)
        return Outcome(True, f"the same merges{', normaliser and pre-tokenizer' * is_whole} as {then}")

    def failures(self, request: Any, evidence: Setups) -> Iterable[Failure]:
        other = {**evidence.saved[0].rules, MERGES: "other"}
        yield Failure("other merges", request, evidence.with_each(rules=other))


class TrainedEndTokensKept(Check[Setups], frozen=True):
    """The saved tokenizer ends with the trained end token, and generation still stops at the tokens that
    ended an answer in training. More end tokens may be added."""

    id = "end_tokens_kept"
    rules_out = "A model that goes on after its answer, because the base's end token was saved."
    cannot_see = "Tokens that llama.cpp takes for an end by their text, and stop strings of a server."
    next_step = (
        "Give the tokenizer, the config and the generation config the trained end token, and save again."
    )

    def gather(self, sources: Sources) -> Setups:
        trained, saved = probes.latest(sources, TrainedSetup), sources.once(_read)
        saved = [
            each for each in saved if _has_end(trained, each) or (trained.stops and each.stops is not None)
        ]
        if not saved:
            raise Unobserved("the step saved no file that names an end token")
        sources.cite(listed(f"file {each.name}" if each.name else "the saved configs" for each in saved))
        return Setups(trained, saved)

    def judge(self, request: Any, evidence: Setups) -> Outcome:
        trained, then = evidence.trained, evidence.then
        every = list(
            dict.fromkeys([*trained.stops, *([] if trained.end_token is None else [trained.end_token])])
        )
        for saved in evidence.saved:
            if saved.name:  # GGUF has room for few, and llama.cpp knows the usual ones by their text.
                wanted = every if trained.end_token is None else [trained.end_token, *trained.stops]
                stops_there = not set(wanted).isdisjoint(saved.stops or [])
            else:
                stops_there = saved.stops is None or set(trained.stops) <= set(saved.stops)
                if _has_end(trained, saved) and saved.end_token != trained.end_token:
                    ends = f"the token {saved.end_token}, and {trained.end_token} {then}"
                    return Outcome(False, f"a tokenizer that ends with {ends}")
            if not stops_there:
                now = f"the end tokens {shown(saved.stops)}" if saved.stops else "no end token"
                return Outcome(False, f"{now}{_in(saved)}, and {shown(trained.stops or every)} {then}")
        return Outcome(True, f"ends at {listed(map(str, every))}, as {then}")

    def failures(self, request: Any, evidence: Setups) -> Iterable[Failure]:
        yield Failure("another end token", request, evidence.with_each(end_token=-1, stops=[-1]))


def _has_end(trained: TrainedSetup, saved: ModelSetup) -> bool:
    return trained.end_token is not None and (bool(saved.name) or saved.end_token is not None)


class TrainedTemplateKept(Check[Setups], frozen=True):
    """The saved chat template is the one that the model trained with, white space at its ends aside. In a
    GGUF file it may lack the BOS token, which llama.cpp adds."""

    id = "template_kept"
    rules_out = "A model that was trained with one template and will be prompted with another, or with none."
    cannot_see = (
        "A template that a server is started with, and the templates with other names than `default`."
    )
    next_step = "Save the tokenizer from the training's directory, and leave its template as it is."

    def gather(self, sources: Sources) -> Setups:
        return _setups(sources, "has_tokenizer", "tokenizer")

    def judge(self, request: Any, evidence: Setups) -> Outcome:
        trained = evidence.trained
        for saved in evidence.saved:
            if (text := saved.template) is None:
                return Outcome(False, f"no chat template{_in(saved)}")
            known = {*trained.templates, *(trained.templates_without_start if saved.adds_start else ())}
            forms = (text, text.strip(), text.strip() + "\n")
            if known.isdisjoint(Content.of_text(form).sha256 for form in forms):
                return Outcome(
                    False, f"another template in {saved.name or saved.template_path} than {evidence.then}"
                )
        return Outcome(True, f"the same template as {evidence.then}")

    def failures(self, request: Any, evidence: Setups) -> Iterable[Failure]:
        other = f"{evidence.saved[0].template}{{{{ eos_token }}}}"
        yield Failure("another template", request, evidence.with_each(template=other))
