"""Records the most memory that this process has held."""

import re
import sys
from contextlib import suppress
from pathlib import Path

from asrun.recorder.journal import Journal
from asrun_schema.probe_evidence.training import PeakMemory


def record_peak(log: Journal) -> None:
    """Record the peak from counters alone.

    It starts no CUDA context, waits for no device and resets nothing.
    """
    peaks: dict[str, int] = {}
    with suppress(Exception):
        peaks["host"] = _resident()
    with suppress(Exception):
        peaks |= _on_devices()
    if peaks:
        log.probe(PeakMemory.name, peaks)


def _resident() -> int:
    # On Linux, getrusage carries the launcher's peak across exec, and VmHWM does not.
    with suppress(OSError):
        if found := re.search(rb"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_bytes()):
            return int(found[1]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _on_devices() -> dict[str, int]:
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return {}
    devices = range(torch.cuda.device_count())
    return {
        "device": max(map(torch.cuda.max_memory_allocated, devices)),
        "reserved": max(map(torch.cuda.max_memory_reserved, devices)),
    }
