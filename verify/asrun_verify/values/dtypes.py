"""Recognises floating-point dtypes, however a config spells them."""

from typing import Any

_DTYPES = {
    **dict.fromkeys(["float32", "fp32", "float", "f32"], "float32"),
    **dict.fromkeys(["float16", "fp16", "half", "f16"], "float16"),
    **dict.fromkeys(["bfloat16", "bf16"], "bfloat16"),
    **dict.fromkeys(["float64", "fp64", "double"], "float64"),
}


def dtype_of(value: Any) -> str | None:
    """Return torch's name for a floating-point dtype, however it is spelled."""
    return _DTYPES.get(str(value).lower().removeprefix("torch."))
