import pytest

from asrun_verify.values.typos import is_typo


@pytest.mark.parametrize(
    "typed", ["lora_droput", "lora_dropuot", "lora_drapout", "lora_dropouts", "LoraDropout"]
)
def test_a_slip(typed):
    assert is_typo(typed, "lora_dropout")


@pytest.mark.parametrize(
    "names",
    ["beta1 beta2", "top_k top_p", "min_lr max_lr", "fp16 bf16", "layer layer2", "encoder decoder", "lr lr"],
)
def test_two_words(names):
    assert not is_typo(*names.split())
