"""Finds in the Hub's cache which commit of a repository a model was loaded from. Nothing is downloaded."""

import filecmp
import os
import sys
from pathlib import Path
from typing import Any

from asrun_schema.probe_evidence.adapter import BaseRevision
from asrun_verify.values.plain_data import plain_data


def loaded_revision(name: str, options: dict[str, Any]) -> BaseRevision | None:
    """Describe the commit that `from_pretrained` has just read. Return None if it read none of the cache."""
    if os.path.isdir(name) or (hub := sys.modules.get("huggingface_hub")) is None:
        return None
    subfolder, asked = options.get("subfolder") or "", str(options.get("revision") or "main")
    path = f"{subfolder}/config.json".lstrip("/")
    found = hub.try_to_load_from_cache(name, path, cache_dir=options.get("cache_dir"), revision=asked)
    if not isinstance(found, str):
        return None
    snapshot = Path(found).parents[path.count("/")]
    refs = snapshot.parent.with_name("refs")
    commits = {each.name: each.name for each in snapshot.parent.iterdir()} | {
        each.relative_to(refs).as_posix(): each.read_text().strip()
        for each in refs.rglob("*")
        if each.is_file()
    }
    alike = {
        commit: commit == snapshot.name
        or _same_weights(snapshot / subfolder, snapshot.parent / commit / subfolder)
        for commit in set(commits.values())
    }
    same, other = (
        sorted(ref for ref in commits if alike[commits[ref]] is wanted) for wanted in (True, False)
    )
    return BaseRevision(plain_data(name), asked, snapshot.name, same, other)


def _same_weights(loaded: Path, other: Path) -> bool | None:
    """Tell whether two snapshots have the same weights files. Return None if one was not fetched in full.

    The cache stores each content once, and links to it. Where it cannot link, the files are compared.
    """
    own = [each for each in loaded.iterdir() if each.suffix in (".safetensors", ".bin")]
    pairs = [(each, other / each.name) for each in own if (other / each.name).is_file()]
    for first, second in pairs:
        are_links = first.is_symlink() and second.is_symlink()
        if not (first.samefile(second) or (not are_links and filecmp.cmp(first, second, shallow=False))):
            return False
    return True if pairs and len(pairs) == len(own) else None
