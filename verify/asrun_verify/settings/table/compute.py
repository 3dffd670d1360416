"""Kernels, precision, devices and ranks."""

from typing import Any

from asrun_verify.settings.comparisons import (
    always,
    canonical,
    has_count,
    has_options,
    is_switch,
    other_options,
    switched_on,
)
from asrun_verify.settings.row import UNSET, InUse, Setting, use

# A tiny model's steps on a busy machine differ threefold, and the graph is the direct evidence here.
STEP_TIMES = use("step_time", slowdown=8.0)
_WHEN_ON = InUse(matches=is_switch, may_differ=lambda configured: configured is not True)


def _places_on(configured: Any, device: Any) -> bool:
    """Tell whether a device map puts everything on this device. A number stands for an accelerator."""
    places = list(configured.values()) if isinstance(configured, dict) else [configured]
    return all(device != "cpu" if type(each) is int else str(each).startswith(device) for each in places)


ROWS = [
    Setting(
        "attn_implementation",
        aliases="attention attention_implementation attn_impl",
        live=["attention_kernel", STEP_TIMES],
        memory="changes",
    ),
    Setting(
        "torch_compile",
        aliases="compile torchcompile compile_model use_compile",
        live=["compiled", STEP_TIMES],
        rewritten=switched_on,
        defaults=UNSET,
        script_may_apply=True,
    ),
    Setting("torch_compile_backend", aliases="compile_backend", live=["in_force"]),
    Setting(
        "torch_compile_mode", aliases="compile_mode torchcompile_mode", live=["in_force"], defaults=UNSET
    ),
    Setting(
        "use_liger_kernel",
        aliases="enable_liger_kernel",
        live=[use("function_ran", named="Liger")],
        defaults=UNSET,
    ),
    Setting(
        "gradient_checkpointing",
        aliases="activation_checkpointing use_gradient_checkpointing grad_checkpointing grad_checkpoint",
        live=["recomputed"],
        rewritten=lambda configured, resolved: isinstance(canonical(configured), str) and resolved is True,
        defaults=UNSET,
        trl_defaults=[True],
        script_may_apply=True,
        memory="changes",
    ),
    Setting(
        "gradient_checkpointing_kwargs",
        aliases="activation_checkpointing_kwargs",
        live=["reentrant"],
        defaults=UNSET,
        trl_defaults=[{"use_reentrant": False}],
    ),
    Setting(
        "bf16", aliases="use_bf16", live=["autocast"], defaults=UNSET, trl_defaults=[True], memory="changes"
    ),
    Setting("fp16", aliases="use_fp16", live=["autocast"], defaults=UNSET, memory="changes"),
    Setting(
        "tf32",
        aliases="allow_tf32",
        live=["in_force"],
        in_use=InUse(matches=is_switch, unneeded="the run had no GPU"),
        defaults=UNSET,
    ),
    Setting("precision", aliases="mixed_precision", live=["autocast"]),
    Setting("amp", aliases="use_amp autocast", live=["autocast"]),
    Setting("amp_dtype", aliases="autocast_dtype", live=["autocast"]),
    Setting("drop_rate", aliases="drop", live=["dropout_active"]),
    Setting("drop_path", aliases="drop_path_rate", live=["dropout_active"]),
    Setting("full_determinism", live=["in_force"], in_use=_WHEN_ON, defaults=UNSET),
    Setting(
        "deterministic", aliases="torch_deterministic cudnn_deterministic", live=["in_force"], in_use=_WHEN_ON
    ),
    Setting("benchmark", aliases="cudnn_benchmark", live=["in_force"]),
    Setting(
        "use_cpu",
        aliases="no_accel",
        live=[use("in_force", of="accelerator")],
        in_use=InUse(
            matches=lambda configured, device: configured == (device == "cpu"),
            may_differ=lambda configured: configured is not True,
        ),
        rewritten=switched_on,
        defaults=UNSET,
    ),
    Setting(
        "accelerator",
        live=["in_force"],
        in_use=InUse(
            matches=lambda configured, device: (
                configured == device or (configured == "gpu" and device in ("cuda", "mps"))
            )
        ),
    ),
    Setting(
        "device",
        live=[use("in_force", of="accelerator")],
        in_use=InUse(
            matches=lambda configured, device: str(configured).partition(":")[0] == device,
            other=lambda configured: "cuda" if configured == "cpu" else "cpu",
            may_differ=lambda configured: not str(configured).startswith(("cpu", "cuda", "mps", "xpu")),
        ),
    ),
    Setting(
        "device_map",
        live=[use("in_force", of="accelerator")],
        in_use=InUse(matches=_places_on, other=lambda _: "another", may_differ=always),
    ),
    Setting("devices", live=["in_force"], in_use=InUse(matches=has_count, left_to_choose=-1)),
    Setting("num_nodes", live=["in_force"]),
    Setting(
        "strategy",
        live=["in_force"],
        in_use=InUse(
            matches=lambda configured, seen: str(configured).startswith("ddp") == (seen == "ddp"),
            other=lambda configured: "auto" if str(configured).startswith("ddp") else "ddp",
            may_differ=always,
        ),
    ),
    Setting("world_size", live=["ranks_disjoint", "ranks_agree"]),
    Setting(
        "ddp_backend",
        live=["in_force"],
        in_use=InUse(matches=lambda configured, seen: str(configured).lower() in seen.lower()),
        defaults=UNSET,
    ),
    Setting("ddp_find_unused_parameters", live=["in_force"], rewritten=switched_on),
    Setting("ddp_broadcast_buffers", live=["in_force"]),
    Setting("ddp_static_graph", live=["in_force"]),
    Setting(
        "deepspeed",
        live=[use("sharding", of="deepspeed")],
        rewritten=always,
        defaults=UNSET,
        may_be_a_file=True,
    ),
    Setting("fsdp", live=[use("sharding", of="fsdp")], rewritten=always, defaults=UNSET),
    Setting("fsdp_config", live=[use("sharding", of="fsdp")], rewritten=always, may_be_a_file=True),
    Setting(
        "accelerator_config",
        live=["in_force"],
        in_use=InUse(matches=has_options, other=other_options, may_differ=always),
        may_be_a_file=True,
    ),
    Setting("parallelism_config", live=[use("sharding", of="parallelism")], rewritten=always),
]
