"""Asks Ollama, which takes and gives text, and never token ids."""

import json
import re
from functools import cached_property
from typing import Any

from asrun.replay.servers.openai import (
    LISTED,
    Completion,
    Likeliest,
    OpenAiServer,
    Prefix,
    by_text,
    texts_for,
)
from asrun_schema.probe_evidence.replay import Encoded, FixedInput, ReferenceInputs, SeenPrompt, SeenStops

_GREEDY = {"temperature": 0, "repeat_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}


class Ollama(OpenAiServer):
    """A text stands for the training's ids only if Ollama also counts as many tokens in it."""

    kind = "Ollama"
    _adds_bos = False

    @cached_property
    def _shown(self) -> Any:
        return self.connection.ask("/api/show", {"model": self.model})

    def bits(self) -> float | None:
        found = re.search(r"\d+", self._shown.get("details", {}).get("quantization_level", ""))
        return int(found[0]) if found else None

    def prompt(self, given: FixedInput, is_chat: bool) -> SeenPrompt:
        route = "/api/chat" if is_chat else "/api/generate"
        body = self.as_request(given, is_chat) | {"stream": False, "options": {"num_predict": 1}}
        rendered = self.post(route, body | {"_debug_render_only": True}).get("_debug_info", {})
        return SeenPrompt(self.post(route, body)["prompt_eval_count"], text=rendered.get("rendered_template"))

    def likeliest(self, prefix: Prefix) -> Likeliest | None:
        answer = self._generate(prefix, 1, logprobs=True, top_logprobs=LISTED)
        # It lists nothing where it would end the answer.
        return by_text(answer["logprobs"][0]["top_logprobs"]) if answer.get("logprobs") else None

    def complete(self, prefix: Prefix, forced: int | None) -> Completion:
        """Let it write. It cannot be made to choose a token."""
        answer = self._generate(prefix, 2)
        stopped = answer.get("done_reason") == "stop" and answer.get("eval_count", 0) <= 1
        return Completion(answer.get("response", ""), stopped)

    def declared_stops(self, inputs: ReferenceInputs) -> SeenStops:
        described = self._shown.get("model_info", {}).items()
        ends = (
            value for key, value in described if re.fullmatch(r"tokenizer\.ggml\.eo[stm]_token_ids?", key)
        )
        ids = [
            token
            for value in ends
            if value is not None
            for token in (value if isinstance(value, list) else [value])
        ]
        quoted = re.findall(r'^stop +(".*")$', self._shown.get("parameters", ""), re.MULTILINE)
        texts = [json.loads(each) for each in quoted]
        return SeenStops(None, Encoded(ids, [""] * len(ids)), texts, lists_all=bool(ids))

    def _generate(self, prefix: Prefix, count: int, **extra: Any) -> Any:
        """Continue a prefix with no template. The answer is empty if the text became other tokens."""
        for adds_bos in (self._adds_bos, not self._adds_bos):
            body = {"prompt": texts_for(prefix)[adds_bos], "raw": True, "stream": False, **extra}
            answer = self.post("/api/generate", body | {"options": _GREEDY | {"num_predict": count}})
            if answer.get("prompt_eval_count") == len(prefix.ids):
                self._adds_bos = adds_bos
                return answer
        return {}
