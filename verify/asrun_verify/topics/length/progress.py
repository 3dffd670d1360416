"""Reads how far a run got, and how many batches went into a step."""

from collections import Counter

from asrun_schema.probe_evidence.data import Loader
from asrun_verify.context import resumes
from asrun_verify.context.directory import directory_of, log_of
from asrun_verify.context.sources import Sources
from asrun_verify.errors import Unobserved
from asrun_verify.readers.logs import METRICS_TABLE, Log
from asrun_verify.record.evidence import typed
from asrun_verify.values.numbers import count, finite
from asrun_verify.values.plain_data import dig


def logged_progress(sources: Sources) -> Log:
    """Return the log, or a stand-in with the last step and epoch of Lightning's checkpoint.

    Lightning's table is sparse, so its checkpoint may know of later steps.
    """
    directory = directory_of(sources)
    checkpoint = directory.lightning_checkpoint
    if checkpoint and (directory.log is None or directory.log.fact.format == METRICS_TABLE):
        step = count(checkpoint.fact.get("global_step")) or 0
        if directory.log is None or step >= directory.log.fact.step:
            sources.cite(f"file {checkpoint.path}")
            epochs = dig(checkpoint.fact, "loops", "fit_loop", "epoch_progress", "total", "processed")
            logged = directory.log.fact.epoch if directory.log else None
            return Log(METRICS_TABLE, [], step, epoch=max(count(epochs) or 0, logged or 0))
    return log_of(sources)


def all_steps(sources: Sources) -> int:
    """Count the optimizer steps of the whole training, with those of the launches that this one continues."""
    return sources.steps()[0].numbers[-1] + resumes.uncounted_steps(sources.context)


def step_limit(sources: Sources) -> float:
    """Return the limit on steps, or 0 for none. A launcher may set one that the config does not have."""
    limits = (directory_of(sources).argument("max_steps"), sources.setting("max_steps"))
    return max(0, *(finite(limit) or 0 for limit in limits))


def backward_passes_a_step(sources: Sources) -> int:
    """Return the largest number of backward passes that many steps had. An epoch's last may have fewer."""
    counts = Counter(count for count in sources.steps()[0].figures.get("passes", ()) if count > 0)
    if not counts:
        raise Unobserved("no backward pass was seen in the steps")
    return int(max(count for count, steps in counts.items() if steps >= 0.2 * max(counts.values())))


def passes_a_batch(sources: Sources) -> float:
    """Return the mean number of backward passes for a batch.

    It is above 1 for a loop with several losses, or a loss that caches its gradients in chunks.
    """
    if not (reports := sources.context.record.seen.get(Loader.name)):
        return 1.0
    # In a launch that was cut short, the batches were last counted some steps before its end.
    last = [one for one in reports if one.stamp.rank == reports[0].stamp.rank][-1]
    steps, fed = sources.steps()[0], sum(typed(last.value, Loader).fed_sizes.values())
    counted = zip(steps.numbers, steps.figures.get("passes", ()), strict=False)
    passes = sum(count for step, count in counted if count > 0 and step <= (last.step or 0))
    return passes / fed if 0 < fed < 0.75 * passes else 1.0


def micro_batches_a_step(sources: Sources) -> int:
    """Return the batches in a step. Where no batches were seen, each backward pass counts as one."""
    return max(1, round(backward_passes_a_step(sources) / passes_a_batch(sources)))
