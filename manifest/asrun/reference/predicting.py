"""Runs a model of transformers or PEFT on the fixed inputs. Importing this imports torch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from asrun_schema.probe_evidence.replay import FixedInput, Prediction, ReferenceInputs, ReferenceOutputs
from asrun_verify.errors import Unobserved

_LIKELIEST = 10
"""A token is compared only if it is among so many that the trained model ranks first. Servers list 20."""
_TOKENS_AT_A_POSITION = 4
_CLEARLY_FIRST = 1.0
"""A token that leads the next by this many nats stays first when the model is quantised."""
_PROMPT_LENGTHS = 6
_IMAGES = 24
_VALUES_OF_AN_OUTPUT = 16


def core_of(model: Any) -> Any:
    """Return the model of transformers, which PEFT may have wrapped."""
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def writes_text(model: Any) -> bool:
    core = core_of(model)
    return bool(core.can_generate() and not getattr(core.config, "is_encoder_decoder", False))


def bits_of(model: Any) -> float:
    """Return the precision of a model's weights. Any quantisation counts as 4 bits."""
    core = core_of(model)
    return 4 if getattr(core.config, "quantization_config", None) else torch.finfo(core.dtype).bits


def take_outputs(model: Any, inputs: ReferenceInputs | None) -> ReferenceOutputs:
    """Record what the trained model makes of the fixed inputs. `add_base` completes the result."""
    found = ReferenceOutputs(type(core_of(model)).__name__, bits_of(model), [])
    with _evaluating(model):
        if inputs is None or not writes_text(model):
            found.predictions = [Prediction(*place, [], values) for place, values in _vectors(model, inputs)]
            return found
        # Naming any other token that the trained model favours would give away its training text.
        allowed = {token for each in inputs.inputs for token in (*each.prompt.ids, *each.answer.ids)}
        for number, each in enumerate(inputs.inputs):
            values, ranked = (part.tolist() for part in _log_probabilities(model, each).topk(_LIKELIEST))
            for position, (row, tokens) in enumerate(zip(values[:-1], ranked, strict=False)):
                kept = [at for at, token in enumerate(tokens) if token in allowed][:_TOKENS_AT_A_POSITION]
                if kept:
                    chosen = [tokens[at] for at in kept], _rounded([row[at] for at in kept])
                    found.predictions.append(Prediction(number, position, *chosen))
            if inputs.end and ranked[-1][:1] == inputs.end.ids:
                found.ends += [number] * (values[-1][0] - values[-1][1] > _CLEARLY_FIRST)
    return found


def add_base(outputs: ReferenceOutputs, base: Any, inputs: ReferenceInputs | None) -> None:
    for prediction, values in zip(outputs.predictions, predict(base, inputs, outputs), strict=True):
        prediction.base = values


def predict(model: Any, inputs: ReferenceInputs | None, like: ReferenceOutputs) -> list[list[float]]:
    """Return a model's values for each of a reference's predictions."""
    with _evaluating(model):
        if inputs is None or not any(each.tokens for each in like.predictions):
            return [values for _, values in _vectors(model, inputs)]
        rows = [_log_probabilities(model, each) for each in inputs.inputs]
        return [_rounded(rows[each.input][each.position, each.tokens].tolist()) for each in like.predictions]


def batch_of(model: Any, ids: Sequence[int]) -> dict[str, Any]:
    """Make a batch of one row. An id past the embedding would end the process's use of a GPU."""
    embedding = core_of(model).get_input_embeddings().weight
    if max(ids) >= len(embedding):
        raise Unobserved(
            f"the model has {len(embedding):,} embeddings, and the tokenizer gives id {max(ids):,}"
        )
    row = torch.tensor([ids], device=embedding.device)
    return {"input_ids": row, "attention_mask": torch.ones_like(row)}


def _log_probabilities(model: Any, given: FixedInput) -> Any:
    """Return a row for each token of the answer, and one for what follows it."""
    ids = _within_positions(model, given.prompt.ids + given.answer.ids)
    logits = model(**batch_of(model, ids), use_cache=False, return_dict=True).logits
    return logits[0, -len(given.answer.ids) - 1 :].float().log_softmax(-1).cpu()


def _within_positions(model: Any, ids: list[int]) -> list[int]:
    """Refuse an input that is longer than the model's table of positions, for the same reason."""
    limit = getattr(core_of(model).config, "max_position_embeddings", None)
    if isinstance(limit, int) and 0 < limit < len(ids) + 2:  # RoBERTa's positions begin at 2.
        raise Unobserved(f"the model takes {limit:,} tokens, and a fixed input has {len(ids):,}")
    return ids


def _vectors(model: Any, inputs: ReferenceInputs | None) -> Iterator[tuple[tuple[int, int], list[float]]]:
    """Yield a few values of the first output of a model that writes no text, for each of many inputs."""
    for place, batch in _batches(model, inputs):
        outputs = model(**batch, return_dict=True)
        first = next(value for value in outputs.values() if torch.is_tensor(value) and value.ndim > 1)
        values = first.float().flatten()
        yield place, _rounded(values[:: -(-len(values) // _VALUES_OF_AN_OUTPUT) | 1].tolist())


def _batches(model: Any, inputs: ReferenceInputs | None) -> Iterator[tuple[tuple[int, int], dict[str, Any]]]:
    core = core_of(model)
    size = getattr(core.config, "image_size", 224)
    if core.main_input_name == "pixel_values" and isinstance(size, int):
        shape = getattr(core.config, "num_channels", 3), size, size
        steps = torch.arange(shape[0] * size * size, dtype=torch.float64).reshape(1, *shape)
        for number in range(_IMAGES):
            stripes = torch.sin(steps * (number + 1) / 7) + torch.cos(steps / (size * (number + 2)))
            yield (number, 0), {"pixel_values": stripes.to(core.device, core.dtype)}
    elif core.main_input_name == "input_ids" and inputs:
        for number, each in enumerate(inputs.inputs):
            for position in range(_PROMPT_LENGTHS):
                rest = each.answer.ids[: position * len(each.answer.ids) // _PROMPT_LENGTHS]
                batch = batch_of(model, _within_positions(model, each.prompt.ids + rest))
                if getattr(core.config, "is_encoder_decoder", False) and core.can_generate():
                    batch["labels"] = batch["input_ids"]
                yield (number, position), batch
    else:
        raise Unobserved("asrun has fixed inputs only for models of text, with a tokenizer, and of images")


def _rounded(values: list[float]) -> list[float]:
    return [float(f"{value:.6g}") for value in values]


@contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    """Run a model as for an evaluation, and leave each module in the mode that it had."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        for module, _ in modes:
            module.training = False  # `eval()` would run whatever a class has added to it.
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes:
            module.training = mode
