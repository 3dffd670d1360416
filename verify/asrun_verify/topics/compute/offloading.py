"""Reads what a config of DeepSpeed or FSDP asks to offload, and compares it with where things were kept."""

from typing import Any, NamedTuple

from asrun_schema.probe_evidence.shards import Layout, Offload
from asrun_verify.settings.comparisons import canonical
from asrun_verify.values.numbers import finite
from asrun_verify.values.plain_data import dig
from asrun_verify.values.wording import listed

_PARAMETERS_OF_FSDP = ("cpu_offload", "offload_params")
_ACTIVATIONS_OF_FSDP = ("activation_checkpointing_offload", "activation_cpu_offload")


class AskedOffload(NamedTuple):
    """The share of one thing that is to be offloaded, which is 0 if offloading is switched off."""

    share: float
    to_disk: bool = False

    def pieces_of(self, pieces: int) -> int:
        """Count the pieces to offload. DeepSpeed moves whole ones, and rounds their number up."""
        return pieces - int((1 - self.share) * pieces)


Asked = dict[str, AskedOffload]
Offloads = dict[str, Offload]
"""Both go by `parameters`, `optimizer` and `activations`, and leave out what is not set or not known."""


def of_deepspeed(config: Any) -> Asked:
    zero, asked = dig(config, "zero_optimization"), Asked()
    for part, key, older_key in (
        ("parameters", "offload_param", "cpu_offload_param"),
        ("optimizer", "offload_optimizer", "cpu_offload"),
    ):
        device, ratio = dig(zero, key, "device"), finite(dig(zero, key, "ratio"))
        if device in ("cpu", "nvme"):
            asked[part] = AskedOffload(1.0 if ratio is None else min(1.0, max(0.0, ratio)), device == "nvme")
        elif dig(zero, older_key) is True:
            asked[part] = AskedOffload(1.0)
        elif device == "none":
            asked[part] = AskedOffload(0.0)
    if dig(config, "activation_checkpointing", "cpu_checkpointing") is True:
        asked["activations"] = AskedOffload(1.0)
    return asked


def of_fsdp(request: Any) -> Asked:
    """Read FSDP's config, or its list of words. The optimizer works wherever the parameters are."""
    if isinstance(request, dict):
        options = {str(key).removeprefix("fsdp_"): canonical(value) for key, value in request.items()}
    else:
        words = request if isinstance(request, list) else str(request).split()
        options = (
            {"cpu_offload": True} if any(str(each).lower().endswith("offload") for each in words) else {}
        )
    asked = Asked()
    if switches := [options[key] for key in _PARAMETERS_OF_FSDP if isinstance(options.get(key), bool)]:
        asked["parameters"] = asked["optimizer"] = AskedOffload(float(any(switches)))
    if any(options.get(key) is True for key in _ACTIVATIONS_OF_FSDP):
        asked["activations"] = AskedOffload(1.0)
    return asked


def seen_in(layouts: list[Layout]) -> Offloads:
    """Return each thing as the rank that offloaded least of it had it.

    An older record says only whether all of the optimizer was on the host. One piece stands for it here.
    """
    ranks = [
        each.offloads or ({} if each.offloaded is None else {"whole optimizer": Offload(each.offloaded, 1)})
        for each in layouts
    ]
    return {
        part: min(found, key=lambda each: each.off_device / max(1, each.pieces))
        for part in {part for rank in ranks for part in rank}
        if (found := [rank[part] for rank in ranks if part in rank])
    }


def _seen(part: str, asked: AskedOffload, seen: Offloads) -> Offload | None:
    return seen.get(part) or (seen.get(f"whole {part}") if asked.share == 1 else None)


def differing(asked: Asked, seen: Offloads) -> list[str]:
    """List the things of which less was offloaded than configured, or some where none was to be."""
    return [
        part
        for part, wanted in asked.items()
        if (found := _seen(part, wanted, seen))
        and (found.off_device < wanted.pieces_of(found.pieces) if wanted.share else found.off_device > 0)
    ]


def described(asked: Asked, seen: Offloads) -> list[str]:
    found = {part: _seen(part, wanted, seen) for part, wanted in asked.items()}
    return [_described(part, offload) for part, offload in found.items() if offload]


def _described(part: str, offload: Offload) -> str:
    if 0 < offload.off_device < offload.pieces:
        return f"{offload.off_device:,} of {offload.pieces:,} pieces of the {part} offloaded"
    return f"the {part} {'offloaded' if offload.off_device else 'not offloaded'}"


def doubt(asked: Asked, seen: Offloads) -> str | None:
    """Say why the offloading cannot be confirmed in full, if it cannot."""
    if wrong := differing(asked, seen):
        return f"the offloading of the {listed(wrong)} is not as configured"
    found = {part: _seen(part, wanted, seen) for part, wanted in asked.items() if wanted.share}
    if unseen := [part for part, offload in found.items() if offload is None]:
        return f"the offloading of the {listed(unseen)} could not be seen, as it never can on a CPU"
    for part, offload in found.items():
        if asked[part].to_disk:
            return f"asrun cannot tell whether the {part} went to the disk or to host memory"
        if offload and offload.off_device > asked[part].pieces_of(offload.pieces):
            return f"more of the {part} was offloaded than the configured ratio"
    return None
