"""Gives the checks of a replay their evidence."""

from asrun_schema.probe_evidence.replay import Origin, ReferenceInputs, Replay
from asrun_verify.context.sources import Sources
from asrun_verify.errors import Unobserved


def replay_of(sources: Sources) -> Replay:
    replay = sources.context.facts.get(Replay)
    if not isinstance(replay, Replay):
        raise Unobserved("only `manifest replay` asks a model")
    sources.cite(replay.subject)
    return replay


def inputs_of(replay: Replay, field: str) -> ReferenceInputs:
    if replay.inputs is None or not replay.inputs.inputs:
        raise Unobserved(replay.missing.get(field, "the training's tokenizer was not seen"))
    return replay.inputs


def note_origin(sources: Sources, origin: Origin) -> None:
    """Keep a model that was compared with nothing but itself from being confirmed."""
    if origin == "the subject":
        sources.echo = "the reference had to be made from these same files; replay a later step, or a server"
