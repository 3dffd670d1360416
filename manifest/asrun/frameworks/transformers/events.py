"""Records the steps at which a framework logged, evaluated or saved."""

from asrun.instrument.evidence import emit
from asrun_schema.probe_evidence.evaluation import Events


class EventSteps:
    """Keeps each kind's steps as runs of first step, stride and count, so that they take little room."""

    def __init__(self) -> None:
        self.runs: dict[str, list[tuple[int, int, int]]] = {}

    def add(self, kind: str, step: int) -> None:
        runs = self.runs.setdefault(kind, [])
        first, stride, count = runs[-1] if runs else (-1, 0, 0)
        last = first + stride * (count - 1)
        if runs and step > last and (count == 1 or step == last + stride):
            runs[-1] = first, step - last, count + 1
        elif step != last:
            runs.append((step, 0, 1))

    def report(self) -> None:
        emit(Events(self.runs), "the framework's callbacks")
