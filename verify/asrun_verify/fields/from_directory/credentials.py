"""Credentials that were left in a directory's arguments, configs, card and logs."""

import json
import re
from collections.abc import Iterator
from typing import Any

from asrun_verify.artifacts.run_directory import Directory
from asrun_verify.errors import Unreadable
from asrun_verify.fields.from_config import flatten
from asrun_verify.values.secret_names import is_secret_name
from asrun_verify.values.secrets import SHAPES, redact
from asrun_verify.values.wording import counted, listed
from asrun_verify.verdicts import Finding

MOST_FILES = 200
MOST_BYTES = 1 << 20
"""How much is read of all files together, the smallest first."""
_TEXT = (".json", ".yaml", ".yml", ".toml", ".md", ".txt", ".log", ".sh", ".py", ".env", ".cfg", ".ini")
_DATA = ("tokenizer.json", "vocab.json", "vocab.txt", "merges.txt", "trainer_state.json", ".index.json")
_KEY_AND_VALUE = re.compile(
    r"""^[ \t]*(?:export )?["']?([\w.-]{1,60})["']?[ \t]*[:=][ \t]*["']?([\w+/=-]{16,200})["']?,?[ \t]*$""",
    re.MULTILINE,
)
# Searching for a literal is many times faster than trying every shape at every position.
_HINTS = ["hf_", "api_org_", "ghp_", "gho_", "ghu_", "ghs_", "ghr_", "github_pat_", "glpat-", "AKIA", "ASIA"]
_HINTS += ["AIza", "sk-", "wandb_v1_", "xox", "PRIVATE KEY", "@"]


def leaked_credentials(directory: Directory) -> Iterator[Finding]:
    skipped = []
    for path, text in _texts(directory):
        if text is None:
            skipped.append(path)
        elif kind := _shape_in(text):
            yield _finding(path, kind, True)
        elif name := next(
            (k for k, v in _KEY_AND_VALUE.findall(text) if is_secret_name(k) and _is_real(v)), None
        ):
            yield _finding(path, f"what may be a credential, under {redact(name)}", name == "hub_token")
    if skipped:
        message = f"{counted(len(skipped), 'text file')} went unsearched for credentials: {listed(skipped)}"
        yield Finding("not-searched", "note", message, path=skipped[0])


def _finding(path: str, what: str, sure: bool) -> Finding:
    return Finding("credential", "error" if sure else "warning", f"{path} holds {what}", path=path)


def _shape_in(text: str) -> str | None:
    if not any(hint in text for hint in _HINTS):
        return None
    lines = "\n".join(line for line in text.split("\n") if any(hint in line for hint in _HINTS))
    for kind, shape in SHAPES.items():
        if any(_is_real(match[0].rpartition(":")[2]) for match in re.finditer(shape, lines)):
            return kind
    return None


def _is_real(secret: str) -> bool:
    """Tell a credential from a placeholder, a variable, a model's name, and one that was overwritten."""
    placeholder = re.search(
        r"[<>${}*]|(.)\1{5}|your|example|redacted|^pass(word)?$", secret.replace("-", ""), re.IGNORECASE
    )
    words = secret.startswith("sk-") and not re.search(r"[A-Za-z0-9]{16}", secret)
    return not (placeholder or words) and not re.fullmatch(r"[A-Z_]+", secret)


def _texts(directory: Directory) -> Iterator[tuple[str, str | None]]:
    """Yield each file's text, or None for one that lies beyond what is read."""
    for folder in dict.fromkeys(["", directory.home, *directory.all_checkpoints]):
        if found := directory.arguments_in([folder]):
            yield found.path, _as_lines(found.fact.values)
    if checkpoint := directory.lightning_checkpoint:
        yield checkpoint.path, _as_lines({"saved": checkpoint.fact.get("hyper_parameters")})
    tree, left = directory.files.tree, MOST_BYTES
    paths = [
        p
        for p in tree.sizes
        if p.endswith(_TEXT) and not p.endswith(_DATA) and not p.startswith("provenance/")
    ]
    for count, path in enumerate(sorted(paths, key=lambda path: (path.count("/"), tree.sizes[path]))):
        if count >= MOST_FILES or tree.sizes[path] > left:
            yield path, None
        else:
            left -= tree.sizes[path]
            try:
                data = tree.read(path)
                # A credential is ASCII, and must be found in a log with stray bytes too.
                yield path, data.decode(json.detect_encoding(data), "replace").replace("\r", "\n")
            except (Unreadable, OSError):
                continue


def _as_lines(values: dict[str, Any]) -> str:
    leaves = ((name.rpartition(".")[2], value) for name, value in flatten(values))
    return "\n".join(f"{name}: {value}" for name, value in leaves if isinstance(value, (str, list, dict)))
