"""Whether the training changed when a key did."""

from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from asrun_schema.probe_evidence.experiments import Experiment, Reading
from asrun_schema.values import Content
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.settings.naming.purposes import (
    asks_for_text,
    is_a_label,
    is_plumbing,
    may_be_a_label,
    numbers_a_run,
)
from asrun_verify.topics.experiments.reads import BY_KEY, reading
from asrun_verify.topics.experiments.trials import acting, differs, is_noisy, ran
from asrun_verify.values.compare import same
from asrun_verify.values.numbers import count, number
from asrun_verify.values.wording import counted, listed


def _trials_prove_nothing(judged: Judged[Experiment]) -> None:
    if doubt := doubt_about(judged.evidence):
        raise Unobserved(doubt)


def _key_was_read_later(judged: Judged[Experiment]) -> None:
    if doubt := _read_later(judged.sources, judged.evidence):
        raise Unobserved(doubt)


class KeyActs(Check[Experiment], frozen=True):
    """`manifest ablate` ran the command with another value of the key, and the gradients, the weights or the
    saved tensors changed by more than they do between unchanged runs. A key that changes nothing is
    contradicted only if it cannot act later: the trials ran to the end, or no code that is still to run uses
    what is kept of it. A text that is only printed is waived as a label, and so is a key that
    changes the figures that are reported. A number or a switch that is only announced is not.
    """

    id = "key_acts"
    rules_out = "A key that is misspelt, overwritten, dropped on its way, or hidden by a stale cache."
    cannot_see = "Whether the key acts rightly, and an effect that only a value which was not tried has."
    next_step = (
        "Follow the key from where it is parsed to where it should act: look for a cache whose name omits "
        "it, a misspelling, a result that is thrown away, or a branch that is switched off."
    )
    excuses = (_trials_prove_nothing, _key_was_read_later)

    def gather(self, sources: Sources) -> Experiment:
        by_key: dict[str, tuple[Experiment, str]] = sources.context.facts.get(BY_KEY, {})
        experiment, source = by_key.get(sources.field.name, (None, ""))
        if experiment is None or not same(experiment.asked, sources.request):
            raise NotApplicable("no experiment was run with this value")
        sources.cite(source)
        return experiment

    def judge(self, request: Any, evidence: Experiment) -> Outcome:
        if found := acting(evidence):
            trial, first = found
            noise = ", beyond the spread of unchanged runs" if any(map(is_noisy, trial.readings)) else ""
            return Outcome(True, f"with {trial.value} instead, {_change(first)}{noise}")
        return Outcome(False, f"{_no_change(evidence)}{_why_final(evidence)}")

    def failures(self, request: Any, evidence: Experiment) -> Iterable[Failure]:
        trials = [
            replace(trial, readings=[replace(each, changed=each.unchanged[:1]) for each in trial.readings])
            for trial in evidence.trials
        ]
        yield Failure("a run that another value leaves as it is", request, replace(evidence, trials=trials))


def _change(first: Reading) -> str:
    verb = "differs" if first.stage in ("loss", "number of steps") else "differ"
    at_a_step = first.stage not in ("initial weights", "number of steps", "saved tensors")
    return f"the {first.stage} {verb}" + (f" at step {first.step:,}" if at_a_step else "")


def _is_whole(experiment: Experiment) -> bool:
    return all(trial.finished for trial in ran(experiment))


def _no_change(experiment: Experiment) -> str:
    length = "the whole run" if _is_whole(experiment) else counted(experiment.steps, "step")
    values = listed(trial.value for trial in ran(experiment))
    return f"the same training over {length} with {values} instead"


def _why_final(experiment: Experiment) -> str:
    moved = [each.stage for trial in ran(experiment) for each in trial.readings if differs(each)]
    upstream = f" (a change in the {moved[0]} reaches no gradient)" if moved else ""
    return upstream + ("" if _is_whole(experiment) else "; nothing uses it after those")


def doubt_about(experiment: Experiment) -> str | None:
    """Explain why it proves nothing that the training stayed the same, if it does not."""
    trials, failed = ran(experiment), [trial for trial in experiment.trials if trial.failure]
    crashed = [trial for trial in failed if not trial.refused]
    if crashed or (failed and not trials):
        first = (crashed or failed)[0]
        return f"with {first.value} instead, {first.failure}"
    if not trials:
        return experiment.untried or "no other value was tried"
    if later := next((trial.later for trial in trials if trial.later), None):
        return f"{_no_change(experiment)}, but {later}"
    if any(any(map(is_noisy, trial.readings)) for trial in trials):
        return "unchanged runs differ among themselves, by enough to hide what the key may do"
    if label_reason(experiment):
        return None
    if experiment.read_by:
        return f"{_no_change(experiment)}, but {experiment.read_by} reads it"
    if experiment.is_made_up:
        return (
            f"{_no_change(experiment)}; give a value that the program knows, with --key "
            f"{experiment.key}=VALUE"
        )
    if _is_shown_as_a_label(experiment) or any(trial.only_announces for trial in trials):
        return (
            f"{_no_change(experiment)}, and it is printed: it may be a label, or a setting that does nothing"
        )
    if is_plumbing(experiment.key):
        return f"{_no_change(experiment)}, as is right if it only sets how or where the work is done"
    return None


def _read_later(sources: Sources, experiment: Experiment) -> str | None:
    """Explain how the key may act after the trials ended.

    The recorded run has the last word on whether the key was read again.
    """
    uses = sources.once(reading).uses(sources.field)
    is_read = uses is None or any(use.last_step is None or use.last_step >= experiment.steps for use in uses)
    if is_read and (place := next((trial.read_later for trial in ran(experiment) if trial.read_later), None)):
        return f"{_no_change(experiment)}, but {place}"
    if not _is_whole(experiment) and all(trial.text == "same" for trial in experiment.trials):
        for use in uses or []:
            if use.how == "read" and (use.last_step or 0) >= experiment.steps:
                return f"{_no_change(experiment)}, but the recorded run read it after step {use.last_step:,}"
    return None


def _is_shown_as_a_label(experiment: Experiment) -> bool:
    """Tell whether a key whose name may be a label's shows in what is printed or in a file's name."""
    is_shown = {trial.text for trial in ran(experiment)} != {"same"}
    return is_shown and may_be_a_label(experiment.key) and not experiment.is_choice


def _has_a_labels_value(key: str, value: Any) -> bool:
    """Tell whether a value is text or a run's number, which the number under `layer_id` is not."""
    if isinstance(value, list):
        return all(_has_a_labels_value(key, each) for each in value)
    if number(value) is not None:
        return count(value) is not None and numbers_a_run(key)
    return isinstance(value, (str, Content))


def label_reason(experiment: Experiment) -> str | None:
    """Explain why a key that changes no tensor was never meant to, if it was not."""
    key, value, seen = experiment.key, experiment.asked, {trial.text for trial in ran(experiment)}
    names_a_file = isinstance(value, Content) and value.name
    is_text = isinstance(value, (str, Content)) and number(value) is None and not names_a_file
    is_free_text = is_text and not experiment.is_choice
    is_shown = _is_shown_as_a_label(experiment) and _has_a_labels_value(key, value)
    changes_a_report = any(trial.text == "differs" and not trial.only_announces for trial in ran(experiment))
    is_printed = not seen.isdisjoint(["repeats", "differs"])
    sets_the_text = asks_for_text(key) and ("differs" in seen or isinstance(value, bool))
    if changes_a_report or (is_printed and (is_free_text or sets_the_text)) or is_shown:
        return "by experiment, it changes only what is printed or logged, or a file's name"
    return "a label: by experiment, it changes nothing" if is_free_text and is_a_label(key) else None
