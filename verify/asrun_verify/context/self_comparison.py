"""Applies the three rules that find evidence to be only a copy of the configured value. They look at stamps,
never at values.
"""

import re
from collections.abc import Iterator
from typing import Any

from asrun_schema.manifest import PROVENANCE, Field
from asrun_schema.values import Content, unpack
from asrun_verify.record.evidence import LaunchRecord, Seen
from asrun_verify.storage.parsed_files import Files

_DUMP_NAME = re.compile(
    r"(.*[/_.-])?(configs?|cfg|args|arguments|hparams|hyperparam(eter)?s|params|settings|options|overrides)\.\w+",
    re.IGNORECASE,
)
_CONFIG_READ = (
    r"(?<![\w'\"])\w*(?<![a-z])(cfg|conf|config|args|hparams|settings|opts|FLAGS)"
    r"(\.(?!\w+\()\w|\.get\(|\[(?!-?\d))"
)
_CHAIN = re.compile(r"((float|int|str|bool|list|tuple|dict|getattr)\()*[\w.]*?" + _CONFIG_READ)
_FEWEST_DUMPED_FIELDS = 3
_DUMPED_SHARE = 0.8


def in_artifact(asked: Field, path: str, document: Any, files: Files, fields: list[Field]) -> str | None:
    """Explain why a file is the source of the configured value itself, if it is. This is rule 1."""
    if path.startswith(PROVENANCE + "/"):
        return f"{path} is asrun's own record of the configured value"
    value = unpack(asked.value)
    own = {asked.source.sha256, value.sha256 if isinstance(value, Content) else None} - {None}
    if own and files.scanner.scan([path], whole=True)[path].sha256 in own:
        return f"{path} is the file that the configured value came from, or a duplicate of it"
    if _DUMP_NAME.fullmatch(path) or _names_the_config(document, fields):
        return f"{path} is a dump of the config"
    return None


def _names_the_config(document: Any, fields: list[Field]) -> bool:
    """Tell whether the document has a key for nearly every field, those observed elsewhere included."""
    recorded = [asked for asked in fields if asked.launch and asked.origin != "default"]
    names = {asked.name.rpartition(".")[2] for asked in recorded}
    read_here = {asked.name.rpartition(".")[2] for asked in recorded if "'json_value'" in repr(asked.pairing)}
    held = names & set(_keys(document, 6))
    return len(held) >= max(_FEWEST_DUMPED_FIELDS, _DUMPED_SHARE * len(names)) and bool(held - read_here)


def _keys(document: Any, depth: int) -> Iterator[str]:
    if isinstance(document, dict) and depth:
        for key, value in document.items():
            yield str(key).rpartition(".")[2]
            yield from _keys(value, depth - 1)


def in_observations(asked: Field, seen: list[Seen], where: str, record: LaunchRecord) -> str | None:
    """Explain why none of the observations is independent of the configured value, or
    return None if any is.
    """
    configured_by = record.configured_by.get(asked.name, set())
    request, reason = unpack(asked.value), None
    for one in seen:
        at_home = one.stamp.id in configured_by and not one.site.relayed
        reason = (
            _same_file(request, one) or _wrong_side(one, where, at_home) or _read_back(asked, one, at_home)
        )
        if reason is None:
            break
    return reason


def _same_file(request: Any, one: Seen) -> str | None:
    """Explain why an observed file is the configured file itself, if it is. This is rule 1."""
    if isinstance(request, Content) and isinstance(one.value, Content) and request.inode:
        return (
            f"{one.site.where} observes the configured file itself"
            if one.value.inode == request.inode
            else None
        )
    return None


def _wrong_side(one: Seen, where: str, at_home: bool) -> str | None:
    """Explain why the evidence was not taken where the failure lives, if its stamp shows that. This is rule
    2.
    """
    if where == "worker" and at_home:
        return f"it was observed at {one.site.where} in the process that configured it, not in a worker"
    if where == "step" and one.step is None:
        return f"it was observed at {one.site.where}, outside any step"
    return None


def reads_config(expression: str) -> bool:
    """Tell by its names whether an expression reads a config, as `cfg.lr` and `model.config.dropout` do."""
    return bool(_CHAIN.match(expression))


def _dotted(expression: str) -> str:
    return re.sub(r"\['(\w+)'\]", r".\1", expression)


def _read_back(asked: Field, one: Seen, at_home: bool) -> str | None:
    """Explain why an observation only reads the configured expression or a config object back, if it does.
    This is rule 3.
    """
    expression = one.site.expression
    if not at_home or not expression:
        return None
    if _dotted(expression) == _dotted(asked.source.expression or ""):
        shown = re.sub(r" \(line \d+\)$", "", expression)
        return f"{one.site.where} observes `{shown}`, the very expression that was configured"
    if one.site.config or reads_config(expression):
        return f"{one.site.where} observes `{expression}`, which reads a config object"
    return None
