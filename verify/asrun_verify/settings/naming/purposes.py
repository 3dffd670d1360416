"""What a key's name says about its purpose. It can spare a key from blame, and never confirms one."""

import re

from asrun_verify.values.patterns import Pattern

_LABEL = r"tags?|notes?|comments?|title|owner|author|description|desc|memo|experiment|(run|job)_(name|id)"
_MAY_BE_A_LABEL = rf"{_LABEL}|name|id|label|group|project|prefix|suffix|version|run|trial|nickname|team"
_NUMBERS_A_RUN = r"(run|job|trial|exp(eriment)?)(_(name|id))?"
_PLUMBING = (
    r"workers?|threads?|procs?|processes|n_jobs|prefetch|pin|compile|benchmark|devices?|cuda|gpus?|cpu|mps|tf32"
    r"|timeout|backend|port|deterministic|checkpointing|offload|overwrite|trust|resume|fused|mmap|download"
    r"|(eval|val|valid|test|predict|inference)_(batch_size|bs)|chunk_size|(use|no)_cache"
)
_FILLED_IN = Pattern(
    r"logging_dir|run_name|report_to|debug|disable_tqdm|local_rank|hub_model_id|ref_model_init_kwargs"
    r"|half_precision_backend"
    r"|lora\.(peft_type|peft_version|base_model_name_or_path|revision|auto_mapping|\w+_config|use_bdlora)"
)
_OF_ONE_RANK = Pattern(r"((local|node|machine|global)_)?rank|device|gpu(_id)?|argument \d+")
_BY_RANK = ("seed", "device_map", "_dir", "run_name")


def _words(key: str) -> str:
    return re.sub(r"[.\-/]", "_", key.lower())


def is_a_label(key: str) -> bool:
    return bool(re.fullmatch(rf"(.*_)?({_LABEL})", _words(key)))


def may_be_a_label(key: str) -> bool:
    return bool(re.fullmatch(rf"(.*_)?({_MAY_BE_A_LABEL})", _words(key)))


def asks_for_text(key: str) -> bool:
    """Tell whether a number or a switch under this key says how much is printed."""
    return bool(
        re.search(r"(^|_)(verbos\w+|quiet|silent|debug|print|show|progress|log_?level)(_|$)", _words(key))
    )


def numbers_a_run(key: str) -> bool:
    """Tell whether a whole number under this key is a label, as under `run_id` or `trial`."""
    return bool(re.fullmatch(rf"(.*_)?{_NUMBERS_A_RUN}", _words(key)))


def is_plumbing(key: str) -> bool:
    """Tell whether a key may rightly change only the speed, the memory, or what is allowed."""
    return bool(re.search(rf"(^|_)({_PLUMBING})(_|$)", _words(key.rpartition(".")[2])))


def is_filled_in(key: str) -> bool:
    """Tell whether a framework expands this key, looks it up, or fills it in from the machine."""
    return bool(_FILLED_IN.fullmatch(key))


def may_differ_by_rank(key: str) -> bool:
    """Tell whether each rank may have its own value, as of a seed, a device or an output folder."""
    return any(part in key.lower() for part in _BY_RANK) or bool(
        _OF_ONE_RANK.fullmatch(key.rpartition(".")[2])
    )
