"""Finds a training that died, although the command around it ended with status 0."""

from collections.abc import Iterator
from contextlib import suppress

from asrun_schema.manifest import MANIFEST_PATH
from asrun_schema.probe_evidence.deaths import Death
from asrun_verify.context.sources import LaunchContext
from asrun_verify.errors import Unobserved
from asrun_verify.record.evidence import LaunchRecord, typed
from asrun_verify.tensors.trained_model import trained_model
from asrun_verify.verdicts import Finding


def deaths(contexts: list[LaunchContext]) -> Iterator[Finding]:
    """Report each training that died, among the launches that made the saved weights. One that another took
    over from may die.
    """
    for context in contexts:
        launch = context.launch
        if launch is None or launch.exit_code or not (death := _death_in(context.record)):
            continue
        if not any(_takes_over(other, context) for other in contexts if other is not context):
            who = f"rank {death.rank}" if launch.world_size > 1 else "the training process"
            step = max((max(p.steps.numbers, default=0) for p in context.record.processes), default=0)
            message = f"{who} of launch {launch.id} {death.cause}" + f", after step {step:,}" * bool(step)
            yield Finding("training-died", "error", message, path=MANIFEST_PATH)


def _death_in(record: LaunchRecord) -> Death | None:
    for process in record.processes:
        for seen in process.seen.get(Death.name, []):
            try:
                death = typed(seen.value, Death)
            except Unobserved:
                return Death("died")
            if death.step is None or death.step >= max(process.steps.numbers, default=0):
                return death
    return None


def _takes_over(later: LaunchContext, dead: LaunchContext) -> bool:
    """Tell whether a later launch resumed the dead one, or trained on from the weights that
    it had reached.
    """
    if later.launch and dead.launch and later.launch.continues == dead.launch.id:
        return True
    with suppress(Unobserved):
        new, old = trained_model(later.record), trained_model(dead.record)
        return bool(new and old and new.builds_on(old))
    return False
