"""Finds out which kind of server lies at a URL, and which of its models is meant."""

from typing import Any

from asrun.replay.servers.connection import Connection
from asrun.replay.servers.llama_cpp import LlamaServer
from asrun.replay.servers.ollama import Ollama
from asrun.replay.servers.openai import OpenAiServer
from asrun.replay.servers.sglang import Sglang
from asrun.replay.servers.vllm import Vllm
from asrun_verify.errors import CannotJudge
from asrun_verify.values.wording import listed

_BY_OWNER: dict[str, type[OpenAiServer]] = {"llamacpp": LlamaServer, "vllm": Vllm, "sglang": Sglang}
"""Each of these gives its own name as the owner of the models that it lists."""


def server_at(connection: Connection, model: str | None) -> OpenAiServer:
    listing = connection.offers("/v1/models")
    if listing is None and model is None:
        raise CannotJudge(f"{connection.url} lists no models at /v1/models; check the URL, or give --model")
    cards: dict[str, dict[str, Any]] = {card["id"]: card for card in (listing or {}).get("data") or ()}
    kind = next(filter(None, (_BY_OWNER.get(card.get("owned_by", "")) for card in cards.values())), None)
    kind = kind or (Ollama if "version" in (connection.offers("/api/version") or ()) else OpenAiServer)
    if model is None and len(cards) != 1:
        raise CannotJudge(f"{connection.url} serves {listed(cards, 8) or 'no model'}; name one with --model")
    model = next(iter(cards)) if model is None else model
    # Ollama adds a tag to a name, and SGLang takes an adapter's name after the base's.
    card = next(
        (cards[name] for name in (model, f"{model}:latest", model.partition(":")[0]) if name in cards), None
    )
    if card is None and kind is not OpenAiServer:
        raise CannotJudge(
            f"{connection.url} does not serve {model}; it serves {listed(cards, 8) or 'no model'}"
        )
    return kind(connection, model, card or {})
