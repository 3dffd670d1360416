"""What a key's name says about its purpose. It can spare a key from blame, and never confirms one."""

import re

_LABEL = r"tags?|notes?|comments?|title|owner|author|description|desc|memo|experiment|(run|job)_(name|id)"
_MAY_BE_A_LABEL = rf"{_LABEL}|name|id|label|group|project|prefix|suffix|version|run|trial|nickname|team"
_PLUMBING = (
    r"workers?|threads?|procs?|processes|n_jobs|prefetch|pin|compile|benchmark|devices?|cuda|gpus?|cpu|mps|tf32"
    r"|timeout|backend|port|deterministic|checkpointing|offload|overwrite|trust|resume|fused|mmap|download"
    r"|(eval|val|valid|test|predict|inference)_(batch_size|bs)|chunk_size|(use|no)_cache"
)


def _words(key: str) -> str:
    return re.sub(r"[.\-/]", "_", key.lower())


def is_a_label(key: str) -> bool:
    return bool(re.fullmatch(rf"(.*_)?({_LABEL})", _words(key)))


def may_be_a_label(key: str) -> bool:
    return bool(re.fullmatch(rf"(.*_)?({_MAY_BE_A_LABEL})", _words(key)))


def is_plumbing(key: str) -> bool:
    """Whether it may rightly change only the speed, the memory, or what is allowed."""
    return bool(re.search(rf"(^|_)({_PLUMBING})(_|$)", _words(key.rpartition(".")[2])))
