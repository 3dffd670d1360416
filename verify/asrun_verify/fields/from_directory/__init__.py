"""The fields that a directory says were configured."""

from typing import Any, NamedTuple

from asrun_schema.manifest import Field, Source
from asrun_verify.artifacts.run_directory import Directory
from asrun_verify.fields.from_directory.credentials import leaked_credentials
from asrun_verify.fields.from_directory.framework_files import FrameworkSettings, framework_settings
from asrun_verify.fields.from_directory.user_config import find_config
from asrun_verify.fields.pairing import pairing_of
from asrun_verify.settings.naming.aliases import asks_nothing, default_name
from asrun_verify.storage.parsed_files import Files
from asrun_verify.values.wording import counted, listed
from asrun_verify.verdicts import Finding


class Reconstruction(NamedTuple):
    """What a directory says was configured, and what its frameworks made of that."""

    fields: list[Field]
    """The fields, with unique names and at most one for each setting."""
    resolved: dict[str, list[tuple[Any, str]]]
    """By setting: each value that a framework's file gives for it, and that file's path."""
    findings: list[Finding]


def reconstruct(files: Files, config: list[Field]) -> Reconstruction:
    """Work out the fields of a finished directory.

    `config` holds the keys of the file given with --config, which outranks the directory's own.
    """
    directory = Directory(files)
    dumps = framework_settings(directory)
    own, findings = (config, []) if config else find_config(directory, dumps)
    for dump in dumps:
        own = [dump.settle(field) for field in own]
    fields: dict[str, Field] = {}
    taken: set[str] = set()
    # A key that the user left null configures nothing, so the framework's value is used for it.
    configured = [field for field in own if not asks_nothing(field.value)]
    open_ended = [field for field in own if field.value is not None and asks_nothing(field.value)]
    for field in [
        *configured,
        *(one for dump in dumps for one in dump.fields),
        *open_ended,
        *_checked_by_default({field.name for field in (*configured, *open_ended)}),
    ]:
        if field.name not in fields and field.setting not in taken:
            fields[field.name] = field
            taken |= {field.setting} if field.setting else set()
    findings += [*_leftovers(directory), *leaked_credentials(directory)]
    return Reconstruction(list(fields.values()), _resolved(dumps, configured), findings)


def _checked_by_default(keys: set[str]) -> list[Field]:
    source = Source("checked by default")
    return [
        Field(default_name(name, keys), None, "default", source, pairing_of(name), name)
        for name in ("loss", "weights", "base_model", "eval_data")
    ]


def _resolved(dumps: list[FrameworkSettings], configured: list[Field]) -> dict[str, list[tuple[Any, str]]]:
    resolved: dict[str, list[tuple[Any, str]]] = {}
    for dump in dumps:
        for name, value in dump.statements(configured).items():
            resolved.setdefault(name, []).append((value, dump.path))
    return resolved


def _leftovers(directory: Directory) -> list[Finding]:
    folders = directory.all_checkpoints
    reasons = {folder.rstrip("/"): why for folder in folders if (why := directory.why_foreign(folder))}
    if not reasons:
        return []
    path, why = next(iter(reasons.items()))
    message = f"{counted(len(reasons), 'checkpoint')} of another run: {listed(reasons)} ({path}: {why})"
    return [Finding("leftovers", "warning", message, path=path)]
