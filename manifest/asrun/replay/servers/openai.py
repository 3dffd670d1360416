"""Asks any server through OpenAI's interface. The other servers' files replace what they can do better."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from asrun.replay.servers.connection import Connection, NotOffered
from asrun.replay.subject import Scores, Subject
from asrun_schema.probe_evidence.replay import (
    Encoded,
    FixedInput,
    ReferenceInputs,
    ReferenceOutputs,
    SeenPrompt,
    SeenStops,
)
from asrun_verify.errors import Unobserved

LISTED = 20
"""The most next tokens that every server will list."""
FORCED = 100
"""A bias that makes a token certain."""
Likeliest = dict[int | str, float]
"""The log-probabilities of the likeliest next tokens: by id, or by text where a server gives no ids."""


class Prefix(NamedTuple):
    """A prompt and the first tokens of its answer."""

    given: FixedInput
    position: int

    @property
    def ids(self) -> list[int]:
        return self.given.prompt.ids + self.given.answer.ids[: self.position]

    @property
    def pieces(self) -> list[str]:
        return self.given.prompt.pieces + self.given.answer.pieces[: self.position]


class Completion(NamedTuple):
    """What a server wrote when it was allowed two tokens."""

    text: str
    stopped: bool
    """Whether the first token ended the answer."""


class OpenAiServer(Subject):
    """A server that speaks OpenAI's interface."""

    kind = "the server"

    def __init__(self, connection: Connection, model: str, card: dict[str, Any]) -> None:
        self.connection, self.model, self.card = connection, model, card
        self.name = f"{model} on {self.kind} at {connection.url}"
        self._takes_ids = True

    def bits(self) -> float | None:
        return None

    def prompt(self, given: FixedInput, is_chat: bool) -> SeenPrompt:
        """Return the prompt's length, which is all that this interface shows."""
        route, body = "/v1/completions", self.as_request(given, is_chat)
        answer = self.post("/v1/chat/completions" if is_chat else route, body | {"max_tokens": 1})
        if not (count := (answer.get("usage") or {}).get("prompt_tokens")):
            raise Unobserved("the server shows neither a prompt's tokens nor their number")
        return SeenPrompt(count)

    def likeliest(self, prefix: Prefix) -> Likeliest | None:
        """List the likeliest next tokens. Return None if the server has none at this one position."""
        answer = self.completion(prefix, {"max_tokens": 1, "logprobs": LISTED})
        found = answer["choices"][0].get("logprobs") or {}
        if found.get("content"):
            return by_text(found["content"][0]["top_logprobs"])
        return dict(found["top_logprobs"][0]) if found.get("top_logprobs") else None

    def complete(self, prefix: Prefix, forced: int | None) -> Completion:
        """Let the server write its likeliest tokens, or one that it is made to choose."""
        bias = {} if forced is None else {"logit_bias": {str(forced): FORCED}}
        answer = self.completion(prefix, {"max_tokens": 2, **bias})
        choice, count = answer["choices"][0], (answer.get("usage") or {}).get("completion_tokens", 0)
        return Completion(choice["text"], choice["finish_reason"] == "stop" and count <= 1)

    def declared_stops(self, inputs: ReferenceInputs) -> SeenStops:
        """Return the tokens and texts at which the server says that it stops."""
        return SeenStops()

    def scores(self, inputs: ReferenceInputs | None, outputs: ReferenceOutputs) -> Iterator[Scores]:
        if inputs is None or not any(each.tokens for each in outputs.predictions):
            raise Unobserved("a server is asked only for text; replay this model without --url")
        texts, has_any = _texts_of(inputs), False
        for number, prediction in enumerate(outputs.predictions):
            found = self.likeliest(Prefix(inputs.inputs[prediction.input], prediction.position)) or {}
            if not (has_any := has_any or bool(found)) and number >= 3:
                raise Unobserved("the server gives no log-probabilities")
            values = [found.get(token, found.get(texts.get(token, ""))) for token in prediction.tokens]
            yield (values, min(found.values())) if found else ([], None)

    def stops(self, inputs: ReferenceInputs, outputs: ReferenceOutputs | None) -> SeenStops:
        """Make the server write the end token and some punctuation, or else let it finish an answer."""
        if inputs.end is None:
            raise Unobserved("the training's tokenizer has no end token")
        seen, texts = self.declared_stops(inputs), _texts_of(inputs)
        middle = Prefix(inputs.inputs[0], 2)
        unlikely = max(texts, key=lambda token: len(texts[token]) * texts[token].strip().isalpha())
        if self.complete(middle, unlikely).text.strip().startswith(texts[unlikely].strip()):
            seen.at_the_end_token = self.complete(middle, inputs.end.ids[0]).stopped
            seen.tokens = seen.tokens or Encoded([], [])
            for token, text in texts.items():
                if len(text) <= 2 and not text.strip().isalnum() and self.complete(middle, token).stopped:
                    seen.tokens.ids.append(token)
                    seen.tokens.pieces.append(text)
            return seen
        for given in (inputs.inputs[number] for number in (outputs.ends if outputs else ())):
            written = self.complete(Prefix(given, len(given.answer.ids)), None)
            if written.stopped or written.text.startswith(inputs.end.pieces[0]):
                seen.at_the_end_token = written.stopped
                break
        return seen

    def as_request(self, given: FixedInput, is_chat: bool) -> dict[str, Any]:
        return {"messages": given.messages} if is_chat else {"prompt": given.messages[-1]["content"]}

    def post(self, route: str, body: dict[str, Any]) -> Any:
        """Ask about the model. A request that the server does not take is something that it cannot show."""
        try:
            return self.connection.ask(route, {"model": self.model, **body})
        except NotOffered as refusal:
            raise Unobserved(str(refusal)) from None

    def completion(self, prefix: Prefix, options: dict[str, Any]) -> Any:
        """Continue a prefix: from its ids, or from its text if the server takes no ids."""

        def send(prompt: list[int] | str) -> Any:
            return self.post("/v1/completions", {"prompt": prompt, "temperature": 0, **options})

        if self._takes_ids:
            try:
                return send(prefix.ids)
            except Unobserved:
                self._takes_ids = False
        for text in texts_for(prefix):
            answer = send(text)
            if (answer.get("usage") or {}).get("prompt_tokens") == len(prefix.ids):
                return answer
        raise Unobserved("the server takes no token ids, and cuts the text into other tokens")


def texts_for(prefix: Prefix) -> list[str]:
    """Spell a prefix as it is, and without its first token, for a server that adds a BOS token itself."""
    return ["".join(prefix.pieces), "".join(prefix.pieces[1:])]


def by_text(listed: list[dict[str, Any]]) -> Likeliest:
    """Read a list of tokens and log-probabilities. Of two tokens with one text, the likelier counts."""
    return {each["token"]: each["logprob"] for each in reversed(listed)}


def _texts_of(inputs: ReferenceInputs) -> dict[int, str]:
    parts = (part for each in inputs.inputs for part in (each.prompt, each.answer))
    return {token: text for part in parts for token, text in zip(part.ids, part.pieces, strict=True)}
