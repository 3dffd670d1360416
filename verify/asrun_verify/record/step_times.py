"""Works out figures derived from raw step times."""

import copy
import math
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import islice, pairwise
from typing import Any

from asrun_schema.probe_evidence.training import DeviceTimes
from asrun_verify.record.evidence import Process, Steps, typed

WIDTH_RATIO = 1.25
HISTOGRAM_BINS = 12
UNKNOWN_WIDTH = -1
Buckets = dict[int, list[float]]
"""Sorted step times, by the bucket of the steps' widths."""


@lru_cache(maxsize=4096)
def bucket_of(tokens: int) -> int:
    return int(math.log(tokens, WIDTH_RATIO)) if tokens else UNKNOWN_WIDTH


def width_of(bucket: int) -> int:
    return math.ceil(WIDTH_RATIO**bucket)


def on_the_device(process: Process) -> Steps:
    """Return a process's steps, with the GPU's times where it timed all of them."""
    seconds: dict[int, float] = {}
    for one in process.seen.get(DeviceTimes.name, []):
        times = typed(one.value, DeviceTimes)
        seconds |= dict(enumerate(times.seconds, times.first_step))
    if not seconds or not seconds.keys() >= set(process.steps.numbers):
        return process.steps
    steps = copy.copy(process.steps)
    steps.seconds = array("d", map(seconds.__getitem__, steps.numbers))
    return steps


def by_width(processes: Iterable[Steps]) -> Buckets:
    """Sort the step times by the width of their batches. Each process's first step is left out: it carries
    compilation, and may not be the slowest.
    """
    buckets: Buckets = {}
    for steps in processes:
        for tokens, seconds in islice(zip(steps.tokens, steps.seconds, strict=True), 1, None):
            buckets.setdefault(bucket_of(tokens), []).append(seconds)
    return {bucket: sorted(times) for bucket, times in buckets.items()}


def pooled(buckets: Buckets) -> list[float]:
    return sorted(seconds for times in buckets.values() for seconds in times)


def percentile(times: Sequence[float], percent: int) -> float:
    """Return a percentile by the nearest rank, so that the figure is a real step's."""
    return times[max(0, -(-len(times) * percent // 100) - 1)]


def summary(buckets: Buckets) -> dict[str, Any]:
    times = pooled(buckets)
    low, high = max(times[0], 1e-9), max(times[-1], 1e-9)
    bins = HISTOGRAM_BINS if high > low else 1
    edges = [low * (high / low) ** (index / bins) for index in range(bins + 1)]
    positions = [0, *(bisect_left(times, edge) for edge in edges[1:-1]), len(times)]
    return {
        "n": len(times),
        "min": times[0],
        "p50": percentile(times, 50),
        "p99": percentile(times, 99),
        "max": times[-1],
        "histogram": {"edges": edges, "counts": [end - start for start, end in pairwise(positions)]},
        "p50_by_width": medians(buckets),
    }


def medians(buckets: Buckets) -> dict[str, float]:
    """Return the median time by each bucket's least width. The key is "0" for steps of unknown width."""
    return {
        "0" if bucket == UNKNOWN_WIDTH else str(width_of(bucket)): percentile(times, 50)
        for bucket, times in sorted(buckets.items())
    }
