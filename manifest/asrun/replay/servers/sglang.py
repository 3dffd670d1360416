"""Asks SGLang. This follows its documentation and its source, and has not been run against it."""

from asrun.replay.servers.openai import LISTED, Likeliest, OpenAiServer, Prefix
from asrun_schema.probe_evidence.replay import FixedInput, SeenPrompt


class Sglang(OpenAiServer):
    """An adapter is named as `base:adapter`."""

    kind = "SGLang"

    def prompt(self, given: FixedInput, is_chat: bool) -> SeenPrompt:
        ids = self.post("/tokenize", self.as_request(given, is_chat))["tokens"]
        return SeenPrompt(len(ids), ids)

    def likeliest(self, prefix: Prefix) -> Likeliest | None:
        body = {
            "input_ids": prefix.ids,
            "sampling_params": {"max_new_tokens": 1, "temperature": 0},
            "return_logprob": True,
            "top_logprobs_num": LISTED,
            "lora_path": self.model.partition(":")[2] or None,
        }
        listed = self.post("/generate", body)["meta_info"].get("output_top_logprobs")
        return {token: value for value, token, *_ in listed[0]} if listed else None
