import pytest

pytest.importorskip("torch")

from rehearsing import rehearse

CHECKPOINTED = "--gradient_checkpointing"
ACCUMULATED = "--gradient_accumulation_steps=3"
CAUSAL = "causal labels_shifted rows_apart"


def test_a_healthy_decoder_holds_every_property_that_applies():
    words = f"--with=packed,live_term {CHECKPOINTED} {ACCUMULATED} --attn_implementation=sdpa --fused_norm"
    found = rehearse(f"decoder.py {words}")
    found.require(
        f"{CAUSAL} documents_apart terms_train same_recomputed same_weights same_attention same_kernels"
    )
    assert found.verdicts["attn_implementation"] == found.verdicts["gradient_checkpointing"] == "confirmed"
    assert "there is one rank" in found.observed("ranks_differ")


def test_each_fault_of_a_decoder_is_shown_with_its_experiment_and_its_module():
    faults = "packed,centred_convolution,dead_term,own_checkpoint,means_averaged,backend_scale,fused_epsilon"
    words = f"--with={faults} {CHECKPOINTED} {ACCUMULATED} --attn_implementation=sdpa --fused_norm"
    found = rehearse(f"decoder.py {words}").require(
        broken="causal documents_apart same_recomputed same_attention same_kernels",
        doubtful="terms_train same_weights",
    )
    assert "changed the prediction at position" in found.observed("causal")
    assert found.observed("causal").endswith("in the output of conv (Conv1d)")
    assert "decoder.py:" in found.observed("terms_train")
    blamed = {name for name, verdict in found.verdicts.items() if verdict == "contradicted"}
    assert blamed == {"loss", "gradient_checkpointing", "attn_implementation", "fused_norm"}
    assert found.verdicts["gradient_accumulation_steps"] == "unobserved"


@pytest.mark.slow
def test_labels_that_are_shifted_twice_are_an_error():
    found = rehearse("decoder.py --with=shifted_twice").require(broken="labels_shifted")
    assert found.observed("labels_shifted").endswith("the labels are shifted twice")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "broken", "doubtful"),
    [
        ("never_shifted", "labels_shifted", ""),
        ("never_shifted,bf16,calls_forward", "labels_shifted", ""),
        ("centred_convolution,bf16,unsteady", "causal", ""),
        ("shifted_twice,head_outside", "labels_shifted", ""),
        ("never_shifted,trimmed", "labels_shifted", ""),
        ("normalised_over_time", "causal", "padding_ignored"),
        ("packed,no_borders", "documents_apart", ""),
        ("packed,causal_convolution,bf16", "documents_apart", ""),
        (f"late_binding {CHECKPOINTED}", "same_recomputed", ""),
        (f"frozen_input {CHECKPOINTED}", "same_recomputed", "gradients_arrive"),
        (f"own_checkpoint,bf16 {CHECKPOINTED}", "same_recomputed", ""),
        ("backend_scale,bf16 --attn_implementation=sdpa", "same_attention", ""),
        ("term_as_a_number", "", "terms_train"),
        ("seeded_each_step", "draws_fresh", ""),
        (f"undivided {ACCUMULATED}", "", "same_weights"),
        (f"means_averaged,bf16 {ACCUMULATED}", "", "same_weights"),
    ],
)
def test_a_fault_in_another_form(words, broken, doubtful):
    rehearse(f"decoder.py --with={words}").require(broken=broken, doubtful=doubtful)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "held", "doubtful"),
    [
        (
            f"bf16,unsteady {ACCUMULATED} --attn_implementation=sdpa",
            f"{CAUSAL} same_weights same_attention",
            "",
        ),
        (f"reentrant,bf16,packed {CHECKPOINTED}", f"{CAUSAL} same_recomputed documents_apart", ""),
        ("calls_forward,causal_convolution", f"{CAUSAL} padding_ignored", ""),
        ("head_outside", CAUSAL, ""),
        ("corrects", "rows_apart", ""),
        ("never_shifted,trimmed,looks_both_ways", "rows_apart", "padding_ignored"),
        ("shifts_its_input", CAUSAL, ""),
        ("fourier_convolution", f"{CAUSAL} padding_ignored", ""),
        ("experts_choose", CAUSAL, "padding_ignored"),
        ("both_ways", f"{CAUSAL} terms_train", "padding_ignored"),
        ("batch_norm", "rows_apart", "causal"),
        ("autoencoder", "rows_apart", "causal padding_ignored"),
        ("only_far_head", "causal", "labels_shifted"),
    ],
)
def test_a_design_that_looks_like_a_fault_gets_no_error(words, held, doubtful):
    rehearse(f"decoder.py --with={words}").require(held, doubtful=doubtful)


@pytest.mark.slow
def test_a_model_that_needs_the_other_ranks_is_a_gap_and_no_hang():
    found = rehearse("classifier.py --with=asks_other_ranks", ranks=2)
    gaps = [each["message"] for each in found.report["findings"] if each["code"] == "not-rehearsed"]
    assert [gap.partition(" could not")[0] for gap in gaps] == [
        "rows_apart, padding_ignored, evaluation_repeats"
    ]
    assert (found.status, found.tests["ranks_differ"]["outcome"]) == (0, "held")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "held", "broken"), [("", "same_compiled", ""), (",scaled_if_compiled", "", "same_compiled")]
)
def test_compiled_code_is_compared_with_the_code_as_written(words, held, broken):
    rehearse(f"decoder.py --with=compiled{words}").require(f"causal {held}", broken)
