"""Defines the evidence on how a training was driven and how it ended."""

from enum import Enum

from asrun_schema.probe_evidence.base import ProbeEvidence


class Ability(str, Enum):
    """What a framework does on the script's behalf. Checks ask for these, and never for its name."""

    COUNTS_STEPS = "counts_steps"
    """It numbers the optimizer steps itself, across resumes too, and counts epochs in fractions."""
    OWNS_SCHEDULE = "owns_schedule"
    """It steps the scheduler after every update, and a schedule's name means that of transformers."""
    APPLIES_DEFAULTS = "applies_defaults"
    """It builds the optimizer from its defaults. Those that the script replaced are recorded as None."""
    REPORTS_EARLY_STOP = "reports_early_stop"
    """It runs the loop, and says whether a callback or a limit ended it."""
    REPORTS_EVENTS = "reports_events"
    """It says when it logs, evaluates and saves."""
    STEPS_OVERRIDE_EPOCHS = "steps_override_epochs"
    """A limit on steps replaces the number of epochs. Otherwise the run ends at whichever comes first."""
    RESUMES_DATA = "resumes_data"
    """After a resume it skips the examples that were already trained on."""
    LOSS_FROM_LABELS = "loss_from_labels"
    """Every label but -100 carries loss."""


_WHEN_NOT_RECORDED = {"transformers": list(Ability), "lightning": [Ability.REPORTS_EARLY_STOP]}
"""The first recorder wrote only the framework's name."""


class Plan(ProbeEvidence):
    """How the training is driven, as of its first step."""

    name = "probe.plan"
    framework: str
    total_steps: int | None = None
    own_optimizer: bool = False
    """Whether the script built the optimizer, rather than the framework from its arguments."""
    own_scheduler: bool = False
    batch_scale: float = 1.0
    """What the framework multiplies the batch size by in one process, for several devices or a split."""
    abilities: list[str] | None = None
    """What the framework does on the script's behalf. A reader ignores those that it does not know."""

    def can(self, ability: Ability) -> bool:
        return ability in (
            _WHEN_NOT_RECORDED.get(self.framework, []) if self.abilities is None else self.abilities
        )


class Ending(ProbeEvidence):
    """The training loop came to its end."""

    name = "probe.ending"
    stopped_early: bool = False
    """Whether a callback or a limit ended it."""
    epochs: float | None = None
    optimizers: int = 1
    evaluated: bool = False
    schedulers_stepped: list[bool] = []
    """For each optimizer with a scheduler, whether that scheduler was ever stepped."""


class Seed(ProbeEvidence):
    """torch's seed at the first step, and that of the sampler's own generator."""

    name = "probe.seed"
    torch: int
    drew_before: bool
    """Whether random numbers were drawn, and weights that train were made, before the seed was first set."""
    sampler: int | None = None
    replaced: list[int] = []
    """The seeds that the framework replaced by itself, at a point where the script had no say."""


class PeakMemory(ProbeEvidence):
    """The most bytes that the process has held."""

    name = "probe.memory"
    host: int | None = None
    device: int | None = None
    reserved: int | None = None


class DeviceTimes(ProbeEvidence):
    """The seconds that consecutive steps of a plain loop took on the GPU, from its own clock."""

    name = "probe.device_times"
    first_step: int
    seconds: list[float]


class Captured(ProbeEvidence):
    """The loop was captured as a CUDA graph after this step. Its replays run no Python, and are not seen."""

    name = "probe.captured"
    step: int
