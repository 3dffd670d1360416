"""Records the user's own observations, for `asrun.observe`."""

import sys
from threading import get_ident
from typing import Any

from asrun.recorder import journal
from asrun_schema.evidence import Observation, Repeat
from asrun_schema.values import LARGEST_EXACT_INTEGER, pack

_NOTHING = object()
_NUMBERS = (int, float, bool)
_FEW = 16


class _Site:
    __slots__ = ("callers", "in_step", "last", "number")

    def __init__(self, number: int, callers: int) -> None:
        self.number, self.callers, self.in_step = number, callers, False
        self.last: object = _NOTHING


def observe(name: str, value: Any) -> None:
    """Record what this process really sees for a field, from any process of the run.

    A `Path`, a long text or a large array is recorded as its digest. With no run under way this does
    nothing, and it never raises: a value that cannot be recorded leaves the field unobserved.
    """
    log = journal.current()
    if log is None or log.muted:
        return
    try:
        frame = sys._getframe(1)
        key: object = id(frame.f_code), frame.f_lasti, name, get_ident()
        site = log.sites.get(key) or _new_site(log, key, name, frame)
        if site.callers:
            site = _site_by_caller(log, key, name, frame, site.callers)
        kind, in_step = type(value), log.step is not None
        if kind is str and in_step == site.in_step and value == site.last:
            log.write(Repeat(site.number))
            return
        exact = kind in _NUMBERS and abs(value) <= LARGEST_EXACT_INTEGER
        log.write(Observation(site.number, value if exact else _packed(value, name), log.step))
        site.last, site.in_step = value if kind is str else _NOTHING, in_step
    except Exception as error:
        log.trouble(str(name), f"an observation could not be recorded: {type(error).__name__}: {error}")


def _packed(value: Any, name: str) -> Any:
    if _is_plain(value):
        return value
    from asrun.recorder.content import recordable

    return pack(recordable(value, name))


def _is_plain(value: Any) -> bool:
    """Tell whether a value is only counts or shapes, which need no hiding and no packing."""
    if type(value) is dict and all(type(key) is str and key.isidentifier() for key in value):
        value = value.values()
    elif type(value) not in (tuple, list) or len(value) > _FEW:
        return value is None
    return all(type(item) in _NUMBERS and abs(item) <= LARGEST_EXACT_INTEGER for item in value)


def _site_by_caller(log: journal.Journal, key: object, name: str, frame: Any, callers: int) -> _Site:
    """Find the site of an observation that is made in a helper.

    One helper may be given a read-back by one caller, and a real observation by another.
    """
    caller, site, climbed = frame, None, 0
    while climbed < callers and (caller := caller.f_back):
        key, climbed = (key, id(caller.f_code), caller.f_lasti), climbed + 1
        site = log.sites.get(key) or _new_site(log, key, name, frame)
        callers = site.callers
    return site or _new_site(log, key, name, frame)


def _new_site(log: journal.Journal, key: object, name: str, frame: Any) -> _Site:
    from asrun.analysis.read_back.callsite import observing

    if not isinstance(name, str) or not name:
        raise TypeError("a field's name is a string that is not empty")
    where, expression, config, callers = observing(frame, name)
    site = _Site(log.site(name, "reported", where, expression=expression, config=config), callers)
    log.sites[key] = site
    log.sites[id(frame.f_code)] = frame.f_code  # Kept alive, so that no other code takes its id.
    return site
