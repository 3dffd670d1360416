"""Gathers what the user set from wherever it was set, and writes it when the training begins."""

from collections.abc import Container
from typing import Any, NamedTuple

from asrun.capture.config_files import RunConfigs
from asrun.capture.typed import user_set_requests
from asrun.instrument.evidence import evidence_missing, guarded, log
from asrun.instrument.session import SESSION
from asrun.recorder.setting_request import UNNAMED, Meaning, SettingRequest, request
from asrun_schema.evidence import Request, Resolved
from asrun_schema.probe_evidence.base import ARGUMENTS, REQUESTS, effective
from asrun_verify.settings.naming.aliases import default_name, is_about_training, setting_of
from asrun_verify.settings.naming.waivers import suggested_reason
from asrun_verify.settings.table import row_of
from asrun_verify.values.compare import same
from asrun_verify.values.plain_data import plain_data

_BY_DEFAULT = ("base_model", "chat_template", "loss_mask", "train_data", "eval_data", "loss", "weights")
_NO_NAME = "asrun cannot tell which setting this word is; give it a name, as in --name=value"


class _ResolvedRequest(NamedTuple):
    """Pairs the name of a user-set value with the framework's argument that it became."""

    name: str
    became: SettingRequest


class _MergedRequests(NamedTuple):
    requests: list[SettingRequest]
    resolved: list[_ResolvedRequest]


def add_config(path: str) -> bool:
    """Take a file as a config, and tell whether it is one. It is read before the script can change it."""
    return SESSION.watcher(RunConfigs).add(path)


def typed_names() -> set[str]:
    """Return the live set of every dotted part of the flags and keys that were seen so far."""
    return SESSION.watcher(RunConfigs).names


def by_default(setting: str, keys: Container[str] = ()) -> SettingRequest:
    """Make the request for a setting that is checked even if nobody configured it."""
    return request(default_name(setting, keys), None, "checked by default", "default", setting)


def value_of(setting: str, others: list[SettingRequest]) -> Any:
    """Return a setting's value from the command line or a config, or else from `others`."""
    stated = (each for each in _merged(others).requests if each.value is not None)
    return next((each.meant for each in stated if each.setting == setting), None)


def write(others: list[SettingRequest]) -> None:
    """Write every setting to the journal.

    `others` were passed to a framework or left at its defaults, and come in the order of their precedence.
    """
    requests, resolved = with_defaults(others)
    if any(each.unnamed for each in requests):
        evidence_missing(effective(UNNAMED), _NO_NAME)
    for each in requests:
        with guarded(REQUESTS):  # One value that cannot be read must not cost the other fields.
            log().write(Request(each.field()))
    for name, became in resolved:
        log().write(Resolved(name, became.field().value, became.source.where))


def with_defaults(others: list[SettingRequest]) -> _MergedRequests:
    """Merge the user-set values with `others`, and add what every run asks without saying."""
    requests, resolved = _merged(others)
    settings, keys = {each.setting for each in requests}, {each.name for each in requests}
    requests += [by_default(name, keys) for name in _BY_DEFAULT if name not in settings]
    return _MergedRequests(requests, resolved)


def typed() -> dict[str, SettingRequest]:
    """Return the user-set flags and keys by name, each with the meaning that its framework gives it."""
    requests = {each.name: each for each in user_set_requests()}
    values = {name: each.value for name, each in requests.items() if each.value is not None}
    for framework in SESSION.frameworks:
        with guarded(ARGUMENTS):
            for name, meaning in framework.meanings(values).items() if framework.meanings else ():
                if name in values:
                    requests[name].mean(meaning)
    return requests


def _merged(others: list[SettingRequest]) -> _MergedRequests:
    """Merge the user-set values with a framework's arguments and defaults.

    What a framework got under the name of a user-set value is no setting of its own: it is what that value
    was resolved to.
    """
    requests = typed()
    by_setting = {each.setting: each for each in requests.values() if each.setting and each.value is not None}
    plain = [
        each for each in requests.values() if is_about_training(each.name) and not suggested_reason(each.name)
    ]
    unknown = [each for each in plain if not setting_of(each.name) and not each.waiver]
    by_leaf = {each.name.rpartition(".")[2]: each for each in reversed(unknown)}
    written = {(each.name.rpartition(".")[2], repr(plain_data(each.value))) for each in requests.values()}
    taken, resolved = set(by_setting), []
    for other in _without_unset(others):
        first = by_setting.get(other.setting or "") or requests.get(other.name) or by_leaf.get(other.name)
        if first and first.meaning != Meaning() and first.setting != other.setting:
            continue  # The framework has an argument of that name, for another purpose.
        if (
            first
            and first.name.rpartition(".")[2] == other.name.rpartition(".")[2]
            and other.value is not None
        ):
            is_claim = first.origin != "default"
            if is_claim and (other.origin == "captured" or not row_of(other.setting).script_may_apply):
                resolved.append(_ResolvedRequest(first.name, other))
        elif not other.setting and (other.name, repr(plain_data(other.value))) in written:
            continue
        elif other.name not in requests and _adds_something(other, first, taken):
            requests[other.name] = other
            taken.add(other.setting or other.name)
    return _MergedRequests(list(requests.values()), resolved)


def _without_unset(others: list[SettingRequest]) -> list[SettingRequest]:
    """Drop each argument that was left at None, if another request gives its setting a value.

    `chat_template_path=None` means that the tokenizer's template is used, so that template is the field.
    """
    stated = {each.setting for each in others if each.setting and each.value is not None}
    return [each for each in others if each.value is not None or each.setting not in stated]


def _adds_something(other: SettingRequest, first: SettingRequest | None, taken: set[str]) -> bool:
    """Tell whether a framework's argument needs a field beside those that are already taken.

    A key may have been converted under another name, as a global batch size is. Both are then judged. So
    is each argument that an adapter gave a meaning, as when two calls of the user's each set a length limit.
    """
    if other.setting not in taken or (first is None and other.meaning != Meaning()):
        return True
    return (
        first is not None
        and other.origin == "captured"
        and not same(plain_data(first.meant), plain_data(other.value), 1e-9)
    )
