"""Records the config that the model trains with, so that later steps can be held against it."""

import inspect
from typing import Any

from asrun.instrument.evidence import emit
from asrun.instrument.probe import Probe
from asrun_schema.probe_evidence.exports import TrainedConfig
from asrun_verify.artifacts.model_config import acting_values
from asrun_verify.artifacts.model_setup import ids_in

_TIED = "tie_word_embeddings"
_MUST_BE_STATED = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "hidden_act"),
    *("rms_norm_eps", "layer_norm_eps", "rope.theta", _TIED),
)
"""Every release saves these unless they are the defaults, so a config without one means the default."""


class ConfigProbe(Probe):
    """Reads the config and the end tokens of a transformers model. An adapter is saved with neither."""

    evidence = (TrainedConfig,)

    def on_start(self, model: Any) -> None:
        if model is None or self.training.log.stamp.rank:
            return
        inner = next((each for each in model.modules() if _has_config(each)), None)
        if inner is None:
            return
        values = acting_values(inner.config.to_dict())
        if values.get(_TIED) and not _has_one_embedding(inner):
            del values[_TIED]  # An adapter has parted the two, and its merge may have to save them apart.
        defaults = _defaults(inner.config)
        generation = vars(inner).get("generation_config")
        emit(
            TrainedConfig(
                values,
                {
                    k: defaults[k]
                    for k in _MUST_BE_STATED
                    if k in values and defaults.get(k) not in (None, values[k])
                },
                ids_in(getattr(generation, "eos_token_id", None)),
            ),
            "the trained model's config",
        )


def _has_config(module: Any) -> bool:
    """Tell whether a module is a transformers model itself, and no wrapper that passes attributes on."""
    return hasattr(type(module), "config_class") and hasattr(vars(module).get("config"), "to_dict")


def _has_one_embedding(model: Any) -> bool:
    """Tell whether the head and the embedding are plain layers that share their weight."""
    try:
        layers = model.get_input_embeddings(), model.get_output_embeddings()
    except (AttributeError, NotImplementedError):
        return False
    weights = [
        vars(layer).get("_parameters", {}).get("weight") if layer is not None else None for layer in layers
    ]
    return weights[0] is not None and weights[0] is weights[1]


def _defaults(config: Any) -> dict[str, Any]:
    """Read the defaults of the language model's config from its class, without making another."""
    text = vars(config).get("text_config")
    kind = type(text if hasattr(text, "to_dict") else config)
    parameters = inspect.signature(kind.__init__).parameters.values()
    stated = {each.name: each.default for each in parameters if each.default is not each.empty}
    if kind is not type(config):
        stated.pop(_TIED, None)
    return acting_values({"rope_theta": getattr(kind, "default_theta", None)} | stated)
