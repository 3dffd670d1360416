"""Defines what a loaded model or a server must offer, and puts the reference's questions to it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from asrun_schema.probe_evidence.replay import (
    FixedInput,
    ReferenceInputs,
    ReferenceOutputs,
    Replay,
    SeenPrompt,
    SeenStops,
)
from asrun_verify.errors import Unobserved
from asrun_verify.topics.replay.prompts import PromptPair

Say = Callable[[str], None]
"""Shows the user what is being done."""
Scores = tuple[list[float | None], float | None]
"""The values of one prediction, and the lowest log-probability that was listed with them."""
_KEPT_PAST_A_DIFFERENCE = 6


class Subject(ABC):
    """Something that claims to be the trained model. A method raises `Unobserved` for what it cannot show."""

    name: str

    @abstractmethod
    def bits(self) -> float | None:
        """Return the precision of its weights, if it tells."""

    @abstractmethod
    def prompt(self, given: FixedInput, is_chat: bool) -> SeenPrompt:
        """Return what it makes of a chat, or of a plain text."""

    @abstractmethod
    def stops(self, inputs: ReferenceInputs, outputs: ReferenceOutputs | None) -> SeenStops:
        """Find out what ends an answer."""

    @abstractmethod
    def scores(self, inputs: ReferenceInputs | None, outputs: ReferenceOutputs) -> Iterator[Scores]:
        """Yield its values for each of the reference's predictions."""


def ask(subject: Subject, replay: Replay, say: Say) -> None:
    """Fill in a replay with the subject's answers, or with the reasons why it has none."""
    inputs, outputs = replay.inputs, replay.outputs
    replay.subject, replay.bits = subject.name, subject.bits()
    say(f"asking {subject.name}")
    if inputs:
        with _or_why_not(replay, "prompt_tokens"):
            pairs = [PromptPair(each, subject.prompt(each, inputs.is_chat)) for each in inputs.inputs]
            replay.prompts = [_shortened(pair) for pair in pairs]
    if inputs and replay.writes_text:
        with _or_why_not(replay, "stop_token"):
            replay.stops = subject.stops(inputs, outputs)
    if outputs:
        with _or_why_not(replay, "outputs"):
            found, count = [], len(outputs.predictions)
            for done, scores in enumerate(subject.scores(inputs, outputs), 1):
                found.append(scores)
                if done % -(-count // 4) == 0 and scores[1] is not None:  # Only a server takes a while.
                    say(f"{done} of {count} predictions")
            replay.values, replay.floors = [row for row, _ in found], [floor for _, floor in found]


@contextmanager
def _or_why_not(replay: Replay, field: str) -> Iterator[None]:
    try:
        yield
    except Unobserved as reason:
        replay.missing[field] = str(reason)


def _shortened(pair: PromptPair) -> SeenPrompt:
    """Cut a prompt off soon after it differs. The rest may be a server's private system prompt."""
    seen, difference = pair.seen, pair.difference()
    if difference is None:
        return seen
    end = difference.token + _KEPT_PAST_A_DIFFERENCE
    text = seen.text and seen.text[: difference.character + 4 * _KEPT_PAST_A_DIFFERENCE]
    return SeenPrompt(seen.count, seen.ids and seen.ids[:end], seen.pieces and seen.pieces[:end], text)
