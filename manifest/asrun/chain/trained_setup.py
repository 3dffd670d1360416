"""Works out the config, vocabulary, end tokens and chat template that a step must keep: the training's.

They are taken from the training's record and files at the first step after it, and handed on from there.
"""

import re
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from asrun.chain.inputs import files_of
from asrun.chain.lineage import step_in
from asrun.chain.step_fields import StepFields
from asrun.recorder.trial_texts import trials_of
from asrun_schema.probe_evidence.base import ProbeEvidence
from asrun_schema.probe_evidence.exports import TrainedConfig, TrainedSetup, TrialTexts
from asrun_schema.probe_evidence.tokens import Template, Vocabulary
from asrun_schema.values import Content
from asrun_verify.artifacts.gguf_files import models_in
from asrun_verify.artifacts.model_setup import ModelSetup, setup_of_folder, setups_in, vocabulary_digest
from asrun_verify.artifacts.run_directory import Directory
from asrun_verify.artifacts.tokenization import NAME_IN_GGUF, rules_in_gguf
from asrun_verify.errors import Unobserved
from asrun_verify.fields.pairing import pairing_by
from asrun_verify.record.evidence import LaunchRecord, typed
from asrun_verify.storage.parsed_files import Files

Kind = TypeVar("Kind", bound=ProbeEvidence)
_START_TOKEN = re.compile(r"\{\{-?\s*bos_token\s*-?\}\}|(?<=\{\{)\s*bos_token\s*\+\s*")
_AN_ADAPTER_MAY_CHANGE = ("vocab_size", "tie_word_embeddings", "id2label")


def hold_setup(step: StepFields, source: Path, base: Path | None = None) -> None:
    """Add a field for each part of the setup that is known of `source`. An adapter needs its `base`."""
    try:
        trained = _trained_setup(step, source, base)
    except Unobserved as reason:
        step.troubles[TrainedSetup.name] = str(reason)
        return
    step.evidence.append(trained)
    if trained.rules:
        with suppress(Unobserved):
            _try_saved_rules(step, trained)
    for name, is_known, check in (
        ("model_config", trained.config, "config_kept"),
        ("vocabulary", trained.vocabulary, "vocabulary_kept"),
        ("tokenization", trained.rules, "tokenization_kept"),
        ("eos_token", trained.stops or trained.end_token is not None, "end_tokens_kept"),
        ("chat_template", trained.templates, "template_kept"),
    ):
        if is_known:
            step.add(name, None, pairing_by([check]), None)


def _try_saved_rules(step: StepFields, trained: TrainedSetup) -> None:
    """Encode the trial texts with a saved tokenizer whose rules read otherwise than the trained ones."""
    rules = setup_of_folder(step.made).rules
    if trained.trials and not rules.items() <= trained.rules.items():
        step.evidence.append(TrialTexts(_trials(step.made)))


def _trials(files: Files) -> list[str]:
    """Try a saved tokenizer.json. The list is empty if `tokenizers` is not installed, or refuses the file."""
    with suppress(Exception):  # The library raises plain exceptions.
        from tokenizers import Tokenizer

        saved = files.document(f"{Directory(files).home}tokenizer.json")
        rules = {key: saved.get(key) for key in ("normalizer", "pre_tokenizer")}
        rules["model"] = {key: value for key, value in saved["model"].items() if key != "dropout"}
        return trials_of(Tokenizer.from_str(msgspec.json.encode(rules).decode()))
    return []


def evidence_in(record: LaunchRecord, kind: type[Kind]) -> list[Kind]:
    return [typed(one.value, kind) for one in record.seen.get(kind.name, [])]


def _trained_setup(step: StepFields, source: Path, base: Path | None) -> TrainedSetup:
    training = None
    for maker in step.inputs.lineage_of(source):
        record = maker.record
        for handed_on in evidence_in(record, TrainedSetup):
            if handed_on.origin == "training":
                return _with_name_in_gguf(handed_on, source)
        if step_in(record) is None:
            training = record
            break
    own = next(iter(setups_in(files_of(source))), None) or setup_of_folder(files_of(source))
    if base and not own.config:
        of_base = setup_of_folder(files_of(base))
        config = {key: value for key, value in of_base.config.items() if key not in _AN_ADAPTER_MAY_CHANGE}
        own = own._replace(config=config)
    setup = _from_training(step, training, own) if training else _from_files(own, None)
    setup.rules = dict(own.rules)
    setup.trials = _trials(files_of(source)) if own.rules and not own.name else []
    return setup


def _with_name_in_gguf(setup: TrainedSetup, source: Path) -> TrainedSetup:
    """Add the name that the first conversion to GGUF gave the pre-tokenizer, which later steps must keep."""
    if setup.rules and source.suffix == ".gguf":
        with suppress(Unobserved):
            for model in models_in(files_of(source)):
                if name := rules_in_gguf(model).get(NAME_IN_GGUF):
                    setup.rules.setdefault(NAME_IN_GGUF, name)
    return setup


def _from_files(own: ModelSetup, config: TrainedConfig | None) -> TrainedSetup:
    """Take the setup from a model's files, and from the config that it was seen to train with, if any."""
    setup = TrainedSetup("source", config or (TrainedConfig(own.config) if own.config else None))
    if own.tokens:
        rows = setup.config.values.get("vocab_size") if setup.config else None
        setup.tokens = max(own.tokens) + 1
        size = min(setup.tokens, rows) if type(rows) is int else setup.tokens
        setup.vocabulary = size, vocabulary_digest(own.tokens, size)
    setup.end_token = own.end_token
    stops = config.stops if config else own.stops or []
    # A trainer keeps the base's end tokens beside the new one. Only those that end an answer matter.
    in_use = [n for n in stops if n == own.end_token or own.tokens.get(n, "\0") in (own.template or "")]
    setup.stops = in_use or stops
    if own.template:
        setup.templates = [Content.of_text(own.template.strip()).sha256]
        bare = _START_TOKEN.sub("", own.template).strip()
        setup.templates_without_start = [Content.of_text(bare).sha256] if bare != own.template.strip() else []
    return setup


def _from_training(step: StepFields, record: LaunchRecord, own: ModelSetup) -> TrainedSetup:
    """Take the setup from a training's record. Its own checks hold its saved tokenizer against that."""
    used = next(iter(evidence_in(record, Vocabulary)), None)
    if used and not own.tokens:
        own = _with_tokenizer(step, used, own)
    setup = _from_files(own, next(iter(evidence_in(record, TrainedConfig)), None))
    setup.origin = "training"
    if used and not own.tokens:
        setup.vocabulary, setup.tokens = (used.size, used.digest), used.size
    templates = evidence_in(record, Template)
    if not own.template and (
        rendered := [each for each in templates if each.role in ("rendered", "swapped")]
    ):
        alike = {each.rendering for each in rendered} - {None}
        was_swapped = any(each.role == "swapped" for each in rendered)
        same = (each for each in templates if was_swapped or each in rendered or each.rendering in alike)
        setup.templates = sorted({each.sha256 for each in same})
    return setup


def _with_tokenizer(step: StepFields, used: Vocabulary, own: ModelSetup) -> ModelSetup:
    """Find the tokens of a training that saved no tokenizer, among the tokenizers that the step had."""
    for files in (step.made, *map(files_of, step.inputs.tokenizers)):
        with suppress(Unobserved):
            tokens = {n: token for n, token in setup_of_folder(files).tokens.items() if n < used.size}
            ids = {token: number for number, token in tokens.items()}
            if Vocabulary.of(ids, None).digest == used.digest:
                return own._replace(tokens=tokens, end_token=ids.get(used.end or ""))
    return own
