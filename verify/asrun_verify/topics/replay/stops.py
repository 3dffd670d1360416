"""Checks that an answer ends at the token that ended it in training, and at no ordinary one."""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from msgspec.structs import replace

from asrun_schema.probe_evidence.replay import Encoded, ReferenceInputs, SeenStops
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.topics.replay.evidence import inputs_of, replay_of
from asrun_verify.values.wording import listed


class Stopping(NamedTuple):
    """What ended an answer in training, and what ends one in the subject."""

    end: Encoded
    inputs: ReferenceInputs
    seen: SeenStops

    def ordinary(self) -> list[str]:
        """List the ordinary tokens and texts that end an answer."""
        inputs, tokens = self.inputs, self.seen.tokens or Encoded([], [])
        answers = [each.answer for each in inputs.inputs]
        known = {token: text for each in answers for token, text in zip(each.ids, each.pieces, strict=False)}
        found = [
            json.dumps(text or known[token]) if text or token in known else f"token {token}"
            for token, text in zip(tokens.ids, tokens.pieces, strict=False)
            if token not in self.end.ids and not any(start <= token < end for start, end in inputs.added)
        ]
        written = "".join(text for each in answers for text in each.pieces)
        return list(
            dict.fromkeys(found + [json.dumps(text) for text in self.seen.texts if text and text in written])
        )


def _not_seen_to_stop(judged: Judged[Stopping]) -> None:
    if judged.evidence.seen.at_the_end_token is None:
        raise Unobserved("the server cannot be made to write the end token, and did not write it by itself")


def _other_stops_are_unknown(judged: Judged[Stopping]) -> None:
    if not judged.evidence.seen.lists_all:
        end = judged.evidence.end.pieces[0]
        raise Unobserved(
            f"an answer ends at {end}, but the server does not list the other tokens that end one"
        )


class ReplayedStop(Check[Stopping], frozen=True):
    """The subject is made to write the token that the training's template puts after an answer, and stops
    there. All its other end tokens are special ones, and none of its stop strings is ordinary text."""

    id = "replayed_stop"
    rules_out = "A model that goes on after its answer, and one whose answers are cut short at a full stop."
    cannot_see = "Stop strings that a client sends, and a server's that no fixed answer contains."
    next_step = (
        "Make the template's end of a turn an end token (eos_token_id in generation_config.json, or in "
        "the GGUF file), and remove any ordinary one."
    )
    doubts = (_not_seen_to_stop, _other_stops_are_unknown)

    def gather(self, sources: Sources) -> Stopping:
        replay = replay_of(sources)
        if not replay.writes_text:
            raise NotApplicable("the model writes no chat")
        inputs = inputs_of(replay, "stop_token")
        if replay.stops is None or not (inputs.end and inputs.end.ids and inputs.end.pieces):
            raise Unobserved(replay.missing.get("stop_token", "the end of an answer was not seen"))
        return Stopping(inputs.end, inputs, replay.stops)

    def judge(self, request: Any, evidence: Stopping) -> Outcome:
        end = evidence.end.pieces[0]
        if ordinary := evidence.ordinary():
            return Outcome(False, f"an answer is cut short at {listed(ordinary)}, which is ordinary text")
        if evidence.seen.at_the_end_token is False:
            others = [text for text in (evidence.seen.tokens or Encoded([], [])).pieces if text]
            instead = f"; it stops at {listed(others)}" if others else ""
            if end in others:
                instead = ", although it lists that as an end token, as when it is told to ignore those"
            return Outcome(False, f"it writes on after {end}, which ended an answer in training{instead}")
        return Outcome(True, f"an answer ends at {end}, and at no ordinary token")

    def failures(self, request: Any, evidence: Stopping) -> Iterable[Failure]:
        past_added = max((end for _, end in evidence.inputs.added), default=0)
        seen, ordinary = evidence.seen, Encoded([past_added], ["."])
        yield Failure(
            "a model that writes on", request, evidence._replace(seen=replace(seen, at_the_end_token=False))
        )
        yield Failure(
            "an end at an ordinary token", request, evidence._replace(seen=replace(seen, tokens=ordinary))
        )
