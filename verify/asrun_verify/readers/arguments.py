"""Reads Trainer's training_args.bin."""

from typing import Any, BinaryIO, NamedTuple

from asrun_verify.errors import Unreadable
from asrun_verify.readers.tensors.torch_files import read_saved
from asrun_verify.values.numbers import count
from asrun_verify.values.plain_data import dig

# The enum members whose name is not their value. Some Pythons pickle a member by its name.
VALUE_OF_MEMBER = {
    "adamw_bnb": "adamw_bnb_8bit",
    "paged_adamw": "paged_adamw_32bit",
    "lion": "lion_32bit",
    "paged_lion": "paged_lion_32bit",
    "rmsprop_8bit": "rmsprop_bnb_8bit",
    "rmsprop_32bit": "rmsprop_bnb_32bit",
    "reduce_on_plateau": "reduce_lr_on_plateau",
}
_STATE = ("distributed_state", "deepspeed_plugin", "hf_deepspeed_config", "fsdp_plugin_args")


class Arguments(NamedTuple):
    kind: str
    """The class: `TrainingArguments`, `SFTConfig`..."""
    values: dict[str, Any]
    devices: int | None
    """Over all processes."""
    deepspeed: dict[str, Any] | None
    """DeepSpeed's own config, when it ran."""
    sharded: bool
    """Whether DeepSpeed or FSDP held the weights."""


def read_arguments(file: BinaryIO, size: int) -> Arguments:
    kind, saved = read_saved(file, size)
    if not isinstance(saved, dict):
        raise Unreadable("it holds no object with attributes")
    values = {k: v for k, v in saved.items() if isinstance(k, str) and k[:1] != "_" and k not in _STATE}
    for key in ("optim", "lr_scheduler_type"):
        if isinstance(values.get(key), str):
            values[key] = VALUE_OF_MEMBER.get(values[key], values[key])
    processes = count(dig(saved, "distributed_state", "num_processes"))
    deepspeed = dig(saved, "hf_deepspeed_config", "config") or dig(
        saved, "deepspeed_plugin", "deepspeed_config"
    )
    if not isinstance(deepspeed, dict):
        deepspeed = {"scheduler": "unknown"} if values.get("deepspeed") else None
    devices = processes and processes * (count(saved.get("_n_gpu")) or 1)
    engine = str(dig(saved, "distributed_state", "distributed_type")).lower()
    sharded = bool(deepspeed or values.get("fsdp")) or engine in ("deepspeed", "fsdp")
    return Arguments(kind, values, devices, deepspeed, sharded)
