"""How a test gives its result, or says why it has none."""

from collections.abc import Callable

from asrun_schema.probe_evidence.rehearsal import Measure, Rehearsed
from asrun_verify.checks import find
from asrun_verify.judging.crashes import cause_of, raise_if_asked
from asrun_verify.topics.rehearsal.measures import RehearsalCheck


class DoesNotApply(Exception):
    """The run's structure does not say that the property should hold. The message says why."""


class CannotTest(Exception):
    """The property may have to hold, and the test cannot be carried out. The message says why."""


def differs(test: str, measure: Measure) -> bool:
    """Ask the test's check whether a measure is beyond rounding, to know if a cause must be looked for."""
    check = find(test)()
    assert isinstance(check, RehearsalCheck)
    return check.differs(measure)


def result_of(test: str, run: Callable[[], Rehearsed]) -> Rehearsed:
    """Run a test. One that raises costs only its own result."""
    try:
        return run()
    except (DoesNotApply, CannotTest) as reason:
        return Rehearsed(test, skipped=str(reason), failed=isinstance(reason, CannotTest))
    except Exception as error:
        return Rehearsed(test, skipped=raised(error), failed=True)


def raised(error: Exception) -> str:
    """Say where an error was raised, or raise it again if the environment asks for that."""
    raise_if_asked(error)
    return place_of(error)


def place_of(error: Exception) -> str:
    """Say where an error was raised. Its own message could quote the training data."""
    return f"it raised {type(error).__name__} at {cause_of(error).rpartition(', at ')[2]}"
