"""What a key's name or value suggests about kernels. It only chooses what a rehearsal tries."""

import re
from collections.abc import Iterable

_FAST_ATTENTION = r"sdpa?|flash|flex|xformers|fa\d|fused|efficient|cudnn|triton"
_PLAIN_ATTENTION = r"eager|math|naive|manual|vanilla|reference|plain|native|disabled"
_OPERATIONS = r"ce|cross_?entropy|loss|linear|kernels?|attn|attention|\w*norm|mlp|softmax|\w*glu|rope|ops?"
_KERNELS = (
    r"flash\w*|sdpa|xformers|liger|triton|cut_cross_entropy"
    rf"|(fused|chunked)_({_OPERATIONS})|use_(fused|kernels?)$"
)


def is_a_fast_attention(value: object) -> bool:
    """Tell whether a value names a backend of attention, and not a kind of it such as `local`."""
    return isinstance(value, str) and bool(re.search(_FAST_ATTENTION, value.lower()))


def plain_attention_among(choices: Iterable[object]) -> str:
    names = (each for each in choices if isinstance(each, str))
    return next((name for name in names if re.fullmatch(_PLAIN_ATTENTION, name.lower())), "eager")


def switches_a_kernel(key: str) -> bool:
    """Tell whether a switch under this key may choose between two ways to compute the same thing."""
    leaf = key.rpartition(".")[2].lower().replace("-", "_")
    return bool(re.search(rf"(^|_)({_KERNELS})(_|$)", leaf)) and not re.match(r"(no|disable)_", leaf)
