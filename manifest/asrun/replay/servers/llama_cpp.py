"""Asks llama.cpp's `llama-server`."""

from typing import Any

from asrun.replay.servers.openai import FORCED, LISTED, Completion, Likeliest, OpenAiServer, Prefix
from asrun_schema.probe_evidence.replay import Encoded, FixedInput, ReferenceInputs, SeenPrompt, SeenStops


class LlamaServer(OpenAiServer):
    """It shows everything, but scores only the next token, so each position takes a request."""

    kind = "llama-server"

    def bits(self) -> float | None:
        sizes = self.card.get("meta") or {}
        return 8 * sizes["size"] / sizes["n_params"] if sizes.get("n_params") else None

    def prompt(self, given: FixedInput, is_chat: bool) -> SeenPrompt:
        body = self.as_request(given, is_chat)
        text = (self.post("/apply-template", body) if is_chat else body)["prompt"]
        # The template's text lacks the BOS token, which the server adds when it encodes a chat.
        tokens = self.post("/tokenize", {"content": text, "add_special": True, "with_pieces": True})["tokens"]
        return SeenPrompt(
            len(tokens), [each["id"] for each in tokens], [str(each["piece"]) for each in tokens]
        )

    def likeliest(self, prefix: Prefix) -> Likeliest | None:
        # It lists nothing when it picks a part of a character, so it is made to pick the answer's own token.
        bias = [[prefix.given.answer.ids[prefix.position], FORCED]]
        answer = self._generate(prefix, n_predict=1, n_probs=LISTED, logit_bias=bias)
        first = next(iter(answer.get("completion_probabilities") or ()), None)
        return first and {each["id"]: each["logprob"] for each in first["top_logprobs"]}

    def complete(self, prefix: Prefix, forced: int | None) -> Completion:
        answer = self._generate(prefix, n_predict=2, logit_bias=[] if forced is None else [[forced, FORCED]])
        return Completion(
            answer["content"], answer["stop_type"] != "limit" and answer["tokens_predicted"] <= 1
        )

    def declared_stops(self, inputs: ReferenceInputs) -> SeenStops:
        """Ask it to ignore its end tokens. It then lists them all, as the tokens that it will not pick."""
        settings = self._generate(Prefix(inputs.inputs[0], 2), n_predict=1, ignore_eos=True)[
            "generation_settings"
        ]
        ids = [each["token"] for each in settings.get("logit_bias", [])]
        pieces = [self.post("/detokenize", {"tokens": [each]})["content"] for each in ids]
        return SeenStops(None, Encoded(ids, pieces), settings.get("stop", []), lists_all=bool(ids))

    def _generate(self, prefix: Prefix, **options: Any) -> Any:
        return self.post(
            "/completion", {"prompt": prefix.ids, "temperature": 0, "cache_prompt": True, **options}
        )
