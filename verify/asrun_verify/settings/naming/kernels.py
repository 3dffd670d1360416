"""What a key's name or value suggests about kernels and packing. It only steers a rehearsal."""

import re
from collections.abc import Iterable

_FAST_ATTENTION = r"sdpa?|flash|flex|xformers|fa\d|fused|efficient|cudnn|triton"
_PLAIN = r"eager|math|naive|manual|vanilla|reference|plain|native|disabled|(py)?torch|standard|unfused"
_OPERATIONS = r"ce|cross_?entropy|loss|linear|kernels?|attn|attention|\w*norm|mlp|softmax|\w*glu|rope|ops?"
_KERNEL_NAMES = r"flash\w*|sdpa|xformers|liger|triton|cut_cross_entropy"
_KERNELS = rf"{_KERNEL_NAMES}|(fused?|chunked)_({_OPERATIONS})|use_(fused|kernels?)$"


def _leaf(key: str) -> str:
    return key.rpartition(".")[2].lower().replace("-", "_")


def names_a_fast_attention(key: str, value: object) -> bool:
    """Tell whether a key chooses a backend of attention, and not a kind of it such as `local`."""
    is_fast = isinstance(value, str) and re.search(_FAST_ATTENTION, value.lower())
    return bool(is_fast and re.search("attn|attention", key.lower()))


def plain_among(choices: Iterable[object]) -> str | None:
    """Find the choice that names the plain way to compute something."""
    names = (each for each in choices if isinstance(each, str))
    return next((name for name in names if re.fullmatch(_PLAIN, name.lower())), None)


def without_its_kernel(key: str, value: object, choices: Iterable[object]) -> object:
    """Return the value that turns off the kernel which a key seems to turn on, or None if it turns none
    on."""
    if isinstance(value, str):
        is_a_kernel = re.fullmatch(rf"({_KERNEL_NAMES}|fused|chunked)\w*", value.lower())
        return plain_among(choices) if is_a_kernel and not names_a_fast_attention(key, value) else None
    is_a_switch = re.search(rf"(^|_)({_KERNELS})(_|$)", _leaf(key)) and not re.match(
        "(no|disable)_", _leaf(key)
    )
    return False if value is True and is_a_switch else None


def speaks_of_packing(key: str) -> bool:
    return bool(re.search(r"(^|_)(pack(s|ed|ing)?|padding_free)(_|$)", _leaf(key)))
