"""What asrun knows about one setting."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from asrun_verify.settings.comparisons import is_equal, never
from asrun_verify.values.compare import another

UNSET = ()
"""The `defaults` of a setting that the framework leaves at None, False, 0 or empty."""


class CheckUse(NamedTuple):
    """A check and its parameters. It is named by its id, so that it is imported only when it is needed."""

    check: str
    params: dict[str, Any]


def use(check: str, **params: Any) -> CheckUse:
    return CheckUse(check, params)


class InUse(NamedTuple):
    """How the check `in_force` compares the configured value with the one that a probe saw in use."""

    matches: Callable[[Any, Any], bool] = is_equal
    other: Callable[[Any], Any] = another
    """A function that turns the configured value into one that must not match."""
    may_differ: Callable[[Any], bool] = never
    """Whether a healthy run with this value may show another: the framework decides, or never needs it."""
    left_to_choose: Any = "auto"
    unneeded: str = ""
    """Why a healthy run may have no use for it at all."""


class Setting(NamedTuple):
    """One row of the table of settings.

    A setting has the name that transformers, TRL or PEFT gives it. PEFT's names start with `lora.`.
    """

    name: str
    aliases: str = ""
    """Its other names, separated by spaces."""
    loose_aliases: str = ""
    """Names that mean something else beside a more exact one, as `batch_size` beside `micro_batch_size`."""
    live: Sequence[str | CheckUse] = ()
    """Checks on what the probes saw. Any of them, or of `saved`, can confirm it. Guards only contradict."""
    saved: Sequence[str | CheckUse] = ()
    """Checks on the saved files."""
    required: Sequence[str | CheckUse] = ()
    """Further parts of the claim, in a run with probes. Each that applies must confirm as well."""
    in_use: InUse = InUse()
    rewritten: Callable[[Any, Any], bool] = never
    """Whether a framework documents that it turns the first value into the second."""
    defaults: Sequence[Any] | None = None
    """Its defaults in the releases of transformers or PEFT; None if it is no argument of theirs."""
    trl_defaults: Sequence[Any] = ()
    check_default: bool = False
    """Whether a finished directory can show that the default held."""
    script_may_apply: bool = False
    """Whether a script may correctly act on it itself, and leave the framework's argument at its default."""
    only_if_meant: bool = False
    """Whether its name is too common to go by, so a key has it only if a framework's adapter says so."""
    may_be_a_file: bool = False
    """Whether its value may be given as the path of a file that holds it."""
    shapes_cache: bool = False
    """Whether encoded examples go stale when it changes."""
    memory: Literal["grows", "changes"] | None = None
    """How a run's peak memory depends on it."""
