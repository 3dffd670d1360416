"""Asks vLLM. This follows its documentation and its source, and has not been run against it."""

from asrun.replay.servers.openai import LISTED, Likeliest, OpenAiServer, Prefix
from asrun_schema.probe_evidence.replay import FixedInput, SeenPrompt


class Vllm(OpenAiServer):
    """An adapter is served under a name of its own, and the base's name serves the base."""

    kind = "vLLM"

    def prompt(self, given: FixedInput, is_chat: bool) -> SeenPrompt:
        answer = self.post("/tokenize", self.as_request(given, is_chat) | {"return_token_strs": True})
        return SeenPrompt(len(answer["tokens"]), answer["tokens"], answer.get("token_strs"))

    def likeliest(self, prefix: Prefix) -> Likeliest | None:
        answer = self.completion(
            prefix, {"max_tokens": 1, "logprobs": LISTED, "return_tokens_as_token_ids": True}
        )
        listed = (answer["choices"][0].get("logprobs") or {}).get("top_logprobs")
        return (
            {int(key.removeprefix("token_id:")): value for key, value in listed[0].items()}
            if listed
            else None
        )
