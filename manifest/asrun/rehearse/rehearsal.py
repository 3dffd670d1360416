"""Runs one `manifest rehearse`: its trials, and the report of their results."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import msgspec

from asrun.ablate import reporting
from asrun.ablate.comparison import failure_of
from asrun.ablate.inquiry import Inquiry
from asrun.ablate.messages import Design, FirstStep, Order, Tested, TrialResult
from asrun.ablate.running.hosts import Hosts
from asrun.recorder import studies
from asrun.rehearse import equivalences
from asrun.rehearse.equivalences.variants import Unchanged, apart, compared
from asrun.rehearse.results import CannotTest, result_of
from asrun_schema.probe_evidence.rehearsal import Rehearsed
from asrun_verify.context.sources import LaunchContext
from asrun_verify.errors import CannotJudge
from asrun_verify.judging import findings
from asrun_verify.judging.find_policy import find_policy
from asrun_verify.judging.rehearsals import judge_rehearsal
from asrun_verify.report import Report
from asrun_verify.topics import rehearsal
from asrun_verify.topics.experiments.trials import typed_results
from asrun_verify.verify import Options

_TESTS = " ".join(rehearsal.IDS.values()).split()


@dataclass
class Rehearsal:
    """One call of `manifest rehearse`, with its options."""

    command: list[str]
    directory: Path | None
    config: str | None
    options: Options
    say: Callable[[str], None]

    def run(self) -> Report:
        policy = find_policy(self.options.policy, self.directory)
        inquiry = Inquiry(studies.Subject(self.command, self.config, Rehearsed), self.directory, self.say)
        if (study := inquiry.earlier()) and not any(
            each.get("failed") for each in study.experiments.values()
        ):
            self.say("the code, config and inputs are as they were, so the earlier results stand")
        else:
            inquiry.keep(study := self._rehearse(inquiry))
        results = list(study.experiments.values())
        if inquiry.recorded:
            return reporting.after_the_run(inquiry.recorded.directory, Rehearsed, results, self.options)
        report = Report("error", "rehearsal", "before the launch")
        cited = [(each, "a rehearsal") for each in typed_results(results, Rehearsed)]
        warnings = judge_rehearsal(report, LaunchContext(study.configured, None), cited)
        errors = [field for field in report.fields if field.verdict == "contradicted"]
        report.findings = [*findings.of_fields(errors, strict=False), *warnings]
        return reporting.concluded(report, policy, "No test applies to this training; --all says why.")

    def _rehearse(self, inquiry: Inquiry) -> studies.Study:
        with inquiry.hosts() as hosts:
            self.say("running the first steps, and testing the model and the data")
            order = Order(self.command, None, self.config, rehearsal="tests")
            first = inquiry.first_run(hosts, order)
            steps = first.rows(FirstStep)
            if not steps or first.start is None:
                raise CannotJudge("the first rank took no optimizer step that asrun could see")
            order.seconds = 600 + 10 * first.seconds
            design = next(iter(first.rows(Design)), Design())
            unchanged = Unchanged(order, first.start, steps[0], next(iter(steps[1:]), None), design)
            found = {row.result.test: row.result for row in first.rows(Tested)}
            noise = cache(partial(self._rounding_noise, hosts, unchanged))
            for test in equivalences.ALL:
                found[test.ID] = result_of(test.ID, partial(self._compare, hosts, test, unchanged, noise))
        study = inquiry.study_of(first)
        study.configured = steps[0].fields
        unfinished = partial(Rehearsed, skipped="the trial ended before it", failed=True)
        study.experiments = {
            test: msgspec.to_builtins(found.get(test) or unfinished(test)) for test in _TESTS
        }
        return study

    def _compare(
        self, hosts: Hosts, test: equivalences.Equivalence, unchanged: Unchanged, noise: Any
    ) -> Rehearsed:
        variant = test.plan(unchanged)
        self.say(f"taking the first step with {variant.change}")
        return compared(
            test.ID, variant, unchanged, _first_step(hosts.run_cold(variant.order), variant.change), noise
        )

    def _rounding_noise(self, hosts: Hosts, unchanged: Unchanged) -> float:
        """Measure how far the first gradient moves when every layer rounds in another way."""
        self.say("taking the first step with other rounding errors, to see what rounding explains")
        rounded = _first_step(hosts.run_cold(unchanged.varied("rounded")), "other rounding errors")
        return apart(unchanged.first.gradients, rounded.gradients)


def _first_step(result: TrialResult, change: str) -> FirstStep:
    if steps := result.rows(FirstStep):
        return steps[0]
    raise CannotTest(f"with {change}, {failure_of(result, [])[0]}")
