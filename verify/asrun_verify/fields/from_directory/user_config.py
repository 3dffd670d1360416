"""The user's own config, where a copy of it lies in the directory."""

import re
from typing import Any

from asrun_schema.manifest import Field, Origin, Source
from asrun_schema.values import unpack
from asrun_verify.artifacts.run_directory import Directory
from asrun_verify.fields.from_config import fields_of, flatten, without_replaced
from asrun_verify.fields.from_directory.framework_files import FrameworkSettings
from asrun_verify.fields.interpolation import interpolated
from asrun_verify.settings.defaults import ARGUMENTS, is_dump
from asrun_verify.settings.naming.aliases import settings_of
from asrun_verify.settings.rewrites import is_rewrite
from asrun_verify.values.wording import listed
from asrun_verify.verdicts import Finding

LARGEST_CONFIG = 256 << 10
_FEWEST_SETTINGS = 2
_CANDIDATE = re.compile(
    r"\.hydra/config\.yaml|(?!hparams\.|llamaboard_)[^/]*\.ya?ml"
    r"|((train(ing)?|run|sft|experiment)[_-](config|args|params)|args|hyperparam(eter)?s)\.(json|toml)|config\.toml",
    re.IGNORECASE,
)


def find_config(directory: Directory, dumps: list[FrameworkSettings]) -> tuple[list[Field], list[Finding]]:
    """Find the run's config, and name the files that are too large to be tried."""
    fields, findings = _likeliest(directory, dumps)
    if large := [
        path for path in _candidates(directory) if directory.files.tree.sizes[path] > LARGEST_CONFIG
    ]:
        message = f"over {LARGEST_CONFIG >> 10} KiB, and so not tried as the run's config: {listed(large)}"
        findings.append(Finding("not-searched", "note", message, path=large[0]))
    return fields, findings


def _candidates(directory: Directory) -> list[str]:
    return [path for path in directory.files.tree.sizes if path.count("/") < 2 and _CANDIDATE.fullmatch(path)]


def _likeliest(directory: Directory, dumps: list[FrameworkSettings]) -> tuple[list[Field], list[Finding]]:
    """Of several configs, choose the one that the frameworks' files agree with most."""
    configs = {
        path: fields for path, document in _documents(directory) if (fields := _fields(path, document))
    }
    # A dump of every argument stands in only where nothing else says what was configured.
    written = {path: fields for path, fields in configs.items() if fields[0].origin != "default"}
    configs = written if written or any(dump.values for dump in dumps) else configs
    if len(configs) < 2:
        return next(iter(configs.values()), []), []
    if not any(dump.values for dump in dumps):
        message = f"none of {listed(configs)} was taken for the run's config; name it with --config"
        return [], [Finding("several-configs", "warning", message, path=next(iter(configs)))]
    path = max(configs, key=lambda path: _agreement(configs[path], dumps))
    message = f"of {listed(configs)}, {path} was taken for the run's config; name another with --config"
    return configs[path], [Finding("several-configs", "note", message, path=path)]


def _documents(directory: Directory) -> list[tuple[str, dict[Any, Any]]]:
    paths = [path for path in _candidates(directory) if directory.files.tree.sizes[path] <= LARGEST_CONFIG]
    if ".hydra/config.yaml" in paths:  # Hydra wrote it for this very launch.
        paths = [".hydra/config.yaml"]
    documents = [(path, _as_composed(directory, path)) for path in paths]
    card = directory.card
    if card and card.fact.config and not any(_fields(*document) for document in documents):
        return [(f"the axolotl config in {card.path}", card.fact.config)]
    return documents


def _as_composed(directory: Directory, path: str) -> dict[Any, Any]:
    document = directory.mapping(path)
    if document and path.lower().endswith((".yaml", ".yml")):
        return without_replaced(dict(flatten(document)), directory.files.read(path, bytes))
    return document


def _fields(path: str, document: dict[Any, Any]) -> list[Field]:
    values = interpolated(dict(flatten(document)))
    settings = set(settings_of(values).values())
    is_config = len(settings & ARGUMENTS.keys()) >= _FEWEST_SETTINGS or path.startswith(".hydra")
    origin: Origin = "default" if is_dump(values) and not path.startswith(".hydra") else "captured"
    return fields_of(values, origin, Source(path)) if is_config else []


def _agreement(fields: list[Field], dumps: list[FrameworkSettings]) -> int:
    score = 0
    for dump in dumps:
        statements = dump.statements(fields)
        for field in fields:
            if (name := field.setting or field.name) in statements:
                score += 1 if is_rewrite(name, unpack(field.value), statements[name]) else -3
    return score
