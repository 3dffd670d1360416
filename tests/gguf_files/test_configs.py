"""Which differences between two configs, vocabularies or sets of end tokens matter."""

import pytest

from asrun_schema.probe_evidence.exports import TrainedConfig, TrainedSetup
from asrun_verify.artifacts.model_config import acting_values
from asrun_verify.artifacts.model_setup import ModelSetup
from asrun_verify.errors import Unreadable
from asrun_verify.readers.sentencepiece import read_pieces
from asrun_verify.topics.exports.setup import Setups, TrainedConfigKept, TrainedVocabularyKept

SIZES = {"hidden_size": 64, "num_attention_heads": 4, "hidden_act": "silu", "max_position_embeddings": 512}
IN_5 = SIZES | {
    "head_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    "dtype": "float32",
}
IN_4 = SIZES | {"head_dim": None, "rope_theta": 1000000, "rope_scaling": None, "torch_dtype": "bfloat16"}
LAYERED = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
LAYERED_IN_4 = IN_4 | {"rope_scaling": {"type": "linear", "factor": 8}, "rope_local_base_freq": 1e4}


def outcome(trained, saved):
    config = TrainedConfig(acting_values(trained), defaults={"rope.theta": 1e4})
    setup = ModelSetup("", acting_values(saved), {}, None, None, None, False)
    return TrainedConfigKept().judge(None, Setups(TrainedSetup("training", config), [setup]))


@pytest.mark.parametrize(
    ("trained", "saved"),
    [
        (IN_5, IN_4),
        (IN_4, IN_5),
        (IN_5 | {"rope_parameters": LAYERED}, LAYERED_IN_4),
        ({"text_config": IN_5}, IN_4 | {"hidden_act": "swish"}),
        (
            IN_5 | {"use_cache": False, "attention_dropout": 0.1},
            IN_5 | {"use_cache": True, "attention_dropout": 0},
        ),
        (IN_5 | {"sliding_window": None}, IN_4 | {"sliding_window": 4096, "use_sliding_window": False}),
        (
            IN_5 | {"quantization_config": {"load_in_4bit": True}, "pad_token_id": 1},
            IN_5 | {"pad_token_id": 2},
        ),
    ],
)
def test_the_same_model_spelled_otherwise(trained, saved):
    found = outcome(trained, saved)
    assert (found.agrees, found.warning) == (True, None), found.observed


@pytest.mark.parametrize(
    ("trained", "saved", "named"),
    [
        (IN_5, IN_4 | {"rope_theta": 1e4}, "rope_theta"),
        (IN_5, SIZES, "rope_theta"),
        (IN_5, IN_4 | {"rope_scaling": {"type": "yarn", "factor": 4}}, "rope_type"),
        (IN_5, IN_4 | {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (IN_5 | {"rope_parameters": LAYERED}, LAYERED_IN_4 | {"rope_local_base_freq": 1e6}, "sliding"),
        (IN_5, IN_5 | {"hidden_act": "gelu"}, "hidden_act"),
        (IN_5 | {"tie_word_embeddings": False}, IN_5 | {"tie_word_embeddings": True}, "tie_word_embeddings"),
        (IN_5 | {"logit_scale": 0.25}, IN_5 | {"logit_scale": 1}, "logit_scale"),
        (IN_5 | {"id2label": {0: "no", 1: "yes"}}, IN_5 | {"id2label": {"0": "yes", "1": "no"}}, "id2label"),
    ],
)
def test_another_model(trained, saved, named):
    found = outcome(trained, saved)
    assert (found.agrees, named in found.observed) == (False, True), found.observed


def test_placeholders_are_counted_apart_from_the_tokens():
    setup = ModelSetup("m.gguf", {}, {0: "a", 1: "b"}, None, None, None, True, padding=1)
    trained = TrainedSetup("training", None, vocabulary=(3, "another"))
    found = TrainedVocabularyKept().judge(None, Setups(trained, [setup]))
    assert found.observed == "2 tokens and 1 of padding in m.gguf, and 3 tokens in training"


def test_a_shorter_context_is_a_warning():
    assert "128 tokens" in outcome(IN_5, IN_5 | {"max_position_embeddings": 128}).warning


def test_no_path_or_free_text_of_a_config_is_kept():
    assert (
        acting_values({"_name_or_path": "/home/me/base", "note": "private", "vision_tower": "/home/me/t"})
        == {}
    )


def test_the_tokens_of_a_sentencepiece_model():
    data = (
        b"".join(b"\x0a\x08\x0a\x01" + piece + b"\x15\0\0\0\0" for piece in (b"a", b"b"))
        + b"\x12\x02\x18\x01"
    )
    assert read_pieces(data) == ["a", "b"]
    for cut in (data[:5], b"", b"not a model"):
        with pytest.raises(Unreadable):
            read_pieces(cut)
