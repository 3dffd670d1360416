"""The exceptions, grouped by what the caller does next."""


class CannotJudge(Exception):
    """Bad usage or input: fix it and try again. The command exits 2."""


class Unreadable(Exception):
    """One file cannot be read as what it should be. Only the checks that needed it are lost."""


class Damaged(Unreadable):
    """A file is cut short or malformed, so that its own loader would refuse it too."""


class Unobserved(Exception):
    """A check has no evidence to judge. The message says why."""


class NeverReached(Unobserved):
    """The run was seen in full, and never came to the point at which the setting acts.

    The field is unobserved, but no better evidence could exist, so `--strict` lets it pass.
    """


class NotApplicable(Exception):
    """A check does not apply to this launch or this value, and is left out."""
