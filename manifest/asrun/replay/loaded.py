"""Loads a saved model as its users would, with transformers or PEFT. Importing this imports both of those."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers

from asrun.reference import predicting
from asrun.reference.encoding import Encoder
from asrun.reference.loading import make_room_for
from asrun.replay.loader import Job
from asrun.replay.subject import Scores, Subject
from asrun_schema.probe_evidence.replay import (
    Encoded,
    FixedInput,
    ReferenceInputs,
    ReferenceOutputs,
    SeenPrompt,
    SeenStops,
)
from asrun_verify.errors import CannotJudge, Unobserved
from asrun_verify.values.plain_data import publishable

_LARGEST_IN_FLOAT32 = 1 << 30
"""A model with fewer parameters is run in float32, where less rounding hides a small fine-tune."""
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "vocab.json", "vocab.txt")
_OF_A_TASK = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}


class LoadedModel(Subject):
    """A model in a folder, or on the Hub. It is loaded when it is first needed."""

    def __init__(self, source: str, job: Job) -> None:
        self._source, self._job, self._adapter = source, job, None
        self._options = {"trust_remote_code": job.trust_remote_code}
        if Path(source, "adapter_config.json").is_file():
            import peft

            self._adapter = peft.PeftConfig.from_pretrained(source)
        self.name = f"{Path(source).name}, loaded by {'PEFT' if self._adapter else 'transformers'}"

    @property
    def base(self) -> str | None:
        """The base that the user named, or else the one that an adapter or the record names."""
        named = self._adapter.base_model_name_or_path if self._adapter else None
        return self._job.base or named or self._job.recorded_base

    @cached_property
    def model(self) -> Any:
        """Raises `CannotJudge` with the library's own message."""
        try:
            return (self._with_adapter(self._adapter) if self._adapter else self._load(self._source)).eval()
        except Exception as error:
            about = f"; its base is {self.base}, and --base names another place" if self._adapter else ""
            cause = cause_of(error)
            about = (
                "; --trust-remote-code lets it run its own code"
                if "trust_remote_code" in str(error)
                else about
            )
            raise CannotJudge(f"{Path(self._source).name} does not load: {cause}{about}") from None

    @cached_property
    def tokenizer(self) -> Any:
        """The folder's tokenizer. An adapter that has none is used with its base's."""
        has_one = any(Path(self._source, name).is_file() for name in _TOKENIZER_FILES)
        source = self._source if has_one else self.base if self._adapter else None
        return transformers.AutoTokenizer.from_pretrained(source, **self._options) if source else None

    def _with_adapter(self, config: Any) -> Any:
        import peft

        options, task = {"revision": config.revision}, getattr(config.task_type, "value", config.task_type)
        if task in ("SEQ_CLS", "TOKEN_CLS"):
            saved = peft.load_peft_weights(self._source, device="cpu").items()
            heads = [len(t) for name, t in saved if t.ndim == 2 and name.split(".")[-2] in _heads_of(config)]
            options |= {"num_labels": heads[-1]} if heads else {}
        trained_as = outputs.model_class if (outputs := self._job.replay.outputs) else None
        base = self._load(str(self.base), trained_as, _OF_A_TASK.get(task), **options)
        if base.main_input_name == "input_ids" and self.tokenizer:
            make_room_for(base, len(self.tokenizer))
        return peft.PeftModel.from_pretrained(base, self._source)

    def _load(self, source: str, *classes: str | None, **options: Any) -> Any:
        """Load into the first of these classes that transformers has. No name makes it import other code."""
        config = transformers.AutoConfig.from_pretrained(
            source, revision=options.get("revision"), **self._options
        )
        remote = [name for name in getattr(config, "auto_map", ()) if name.startswith("AutoModel")]
        names = (*classes, *(config.architectures or ()), *reversed(remote), "AutoModelForCausalLM")
        kinds = (getattr(transformers, name or "", None) for name in names)
        kind = next(each for each in kinds if isinstance(each, type) and hasattr(each, "from_pretrained"))
        options |= {"device_map": "auto"} if torch.cuda.is_available() else {}
        model = kind.from_pretrained(source, dtype="auto", **self._options, **options)
        is_small = predicting.bits_of(model) >= 16 and model.num_parameters() < _LARGEST_IN_FLOAT32
        return model.float() if is_small else model

    def bits(self) -> float | None:
        return predicting.bits_of(self.model)

    def prompt(self, given: FixedInput, is_chat: bool) -> SeenPrompt:
        if self.tokenizer is None:
            raise Unobserved("the folder has no tokenizer")
        encoder = Encoder(self.tokenizer)
        ids = encoder.prompt(given.messages, is_chat) or []
        return SeenPrompt(len(ids), ids, encoder.pieces(ids))

    def stops(self, inputs: ReferenceInputs, outputs: ReferenceOutputs | None) -> SeenStops:
        """Make `generate` write the end token, and see whether it goes on."""
        if inputs.end is None:
            raise Unobserved("the training's tokenizer has no end token")
        prompt, (end,) = inputs.inputs[0].prompt.ids, inputs.end.ids
        predicting.batch_of(self.model, [end])

        def choose_the_end(_ids: Any, scores: Any) -> Any:
            return torch.zeros_like(scores).index_fill(1, torch.tensor([end], device=scores.device), 1.0)

        config = self.model.generation_config
        texts = config.stop_strings or []
        written = self.model.generate(
            **predicting.batch_of(self.model, prompt),
            max_new_tokens=2,
            do_sample=False,
            logits_processor=[choose_the_end],
            **{"tokenizer": self.tokenizer} if texts else {},
        )
        ids = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
        ids = [each for each in ids if each is not None]
        pieces = [self.tokenizer.decode([each]) if self.tokenizer else "" for each in ids]
        has_stopped = written.shape[1] == len(prompt) + 1
        return SeenStops(
            has_stopped, Encoded(ids, pieces), [texts] if isinstance(texts, str) else texts, True
        )

    def scores(self, inputs: ReferenceInputs | None, outputs: ReferenceOutputs) -> Iterator[Scores]:
        return (([*values], None) for values in predicting.predict(self.model, inputs, outputs))


def _heads_of(config: Any) -> list[str]:
    return [*(config.modules_to_save or ()), "out_proj"]


def cause_of(error: Exception) -> str:
    """Give a library's message on one short line, with no home path in it."""
    return publishable(" ".join(str(error).split())[:300] or type(error).__name__)
