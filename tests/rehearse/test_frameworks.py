import pytest

pytest.importorskip("transformers")

from rehearsing import rehearse

pytestmark = pytest.mark.slow
CAUSAL = "causal labels_shifted rows_apart"
ARCHITECTURES = [
    *("llama causal checkpointed", "qwen3 causal bf16", "gemma2 causal", "mistral causal", "phi3 causal"),
    *("gpt2 causal checkpointed bf16", "gpt_neox causal", "opt causal", "bloom causal", "falcon causal"),
    *("mixtral causal checkpointed bf16", "qwen2_moe causal", "mamba causal", "llama sequence"),
    *("bert masked checkpointed", "roberta sequence", "deberta-v2 masked", "fnet masked", "albert masked"),
    *("t5 seq2seq checkpointed", "bart seq2seq bf16", "switch_transformers seq2seq"),
    *("vit image checkpointed", "resnet image"),
]


@pytest.mark.parametrize("words", ARCHITECTURES)
def test_a_stock_architecture_gets_no_error(words):
    found = rehearse(f"architecture.py {words}")
    held = CAUSAL if "causal" in words or "seq2seq" in words else "rows_apart"
    held += " same_recomputed" * ("checkpointed" in words)
    found.require(f"{held} evaluation_repeats", doubtful=" ".join(found.having("doubtful")))
    # FNet mixes its padding in by design, and runs a pooler that its loss does not read.
    of_fnet = ["padding_ignored", "gradients_arrive"] * words.startswith("fnet")
    assert found.having("doubtful") <= {"same_weights", *of_fnet}


@pytest.mark.parametrize(
    ("words", "held", "broken"),
    [
        ("sft lora bf16", f"{CAUSAL} padding_ignored same_recomputed same_weights same_attention", ""),
        ("sft packing", "causal labels_shifted documents_apart same_recomputed same_weights", ""),
        ("sft packing mask_of_ones", "causal", "documents_apart"),
        ("sft lora shifted_twice", "causal", "labels_shifted"),
        ("sft packing bf16 sees_ahead", "", "causal"),
        ("dpo", f"{CAUSAL} padding_ignored", ""),
    ],
)
def test_trl_with_its_fused_head(words, held, broken):
    pytest.importorskip("trl", "1")
    rehearse(f"frameworks.py {words}").require(held, broken)


@pytest.mark.parametrize(
    ("words", "held", "broken", "doubtful"),
    [
        ("", f"{CAUSAL} padding_ignored evaluation_repeats draws_fresh same_attention", "", ""),
        ("last_logits", f"{CAUSAL} padding_ignored", "", ""),
        ("left", CAUSAL, "", "same_attention"),
        ("two_devices sees_ahead", "ranks_differ every_row_fed", "causal", "same_weights"),
    ],
)
def test_lightning(words, held, broken, doubtful):
    pytest.importorskip("lightning")
    rehearse(f"frameworks.py lightning {words}").require(held, broken, doubtful)


def test_fabric():
    pytest.importorskip("lightning")
    rehearse("frameworks.py fabric").require(CAUSAL)
