"""Finds a script of the project that reads a config's key which the training itself never reads."""

import ast
import os
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from asrun.analysis.syntax import called

_LARGEST = 1 << 20


class _Script:
    """One Python file, which is parsed only if it has the words of a key."""

    def __init__(self, path: Path) -> None:
        self.path, self._text = path, ""
        with suppress(OSError):
            if path.stat().st_size <= _LARGEST:
                self._text = path.read_text(errors="replace")

    @cached_property
    def _lookups(self) -> dict[str, bool]:
        """Give each name that it looks up in something, and whether the result is handed to a call whole."""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                nodes = list(ast.walk(ast.parse(self._text)))
        except (SyntaxError, ValueError, RecursionError):
            return {}
        calls = [node for node in nodes if isinstance(node, ast.Call)]
        functions = {call.func for call in calls}
        arguments = {each for call in calls for each in (*call.args, *(word.value for word in call.keywords))}
        options = (_text_of(each) for call in calls if called(call) == "add_argument" for each in call.args)
        own_flags = {option.lstrip("-").replace("-", "_") for option in options}
        found: dict[str, bool] = {}
        for node in (node for node in nodes if node not in functions):
            name = _looked_up(node)
            if not (isinstance(node, ast.Attribute) and name in own_flags):
                found |= {part: found.get(part, False) for part in name.split(".")}
                found[name.rpartition(".")[2]] |= node in arguments
        return found

    def looks_up(self, name: str) -> bool:
        return name in self._text and name in self._lookups

    def hands_on(self, name: str) -> bool:
        return self.looks_up(name) and self._lookups[name]


def _text_of(node: ast.AST) -> str:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def _looked_up(node: ast.AST) -> str:
    """Return the key that an expression reads, as in `cfg.rows`, `cfg["rows"]` or `cfg.get("rows")`."""
    match node:
        case ast.Attribute(attr=name, ctx=ast.Load()):
            return name
        case ast.Subscript(slice=index, ctx=ast.Load()):
            return _text_of(index)
        case ast.Call(args=arguments) if called(node) in ("get", "pop", "getattr", "select"):
            return next(filter(None, map(_text_of, arguments[:2])), "")
    return ""


def _python_files(top: Path) -> Iterator[Path]:
    for folder, inner, names in os.walk(top):
        is_environment = "pyvenv.cfg" in names or "conda-meta" in inner
        inner[:] = sorted(name for name in inner if not (is_environment or name.startswith(".")))
        yield from (Path(folder, name) for name in sorted(names) if name.endswith(".py"))


def _reads(scripts: Collection[_Script], parts: list[str]) -> bool:
    return all(any(script.looks_up(part) for script in scripts) for part in parts)


def readers_of(keys: Collection[str], sources: Iterable[str]) -> dict[str, str]:
    """Name another script that reads each of these dotted keys. `sources` are the training's own files."""
    if not keys:
        return {}
    here, loaded = Path.cwd(), {Path(path).resolve() for path in sources}
    own = [_Script(path) for path in loaded]
    top = next((folder for folder in (here, *here.parents) if (folder / ".git").exists()), here)
    others = [_Script(path) for path in _python_files(top) if path.resolve() not in loaded]
    found = {}
    for key in keys:
        parts = key.split(".")
        unused_sections = [parts[:end] for end in range(1, len(parts)) if not _reads(own, parts[:end])]
        for script in () if _reads(own, parts) else others:
            takes_a_section = any(
                _reads([script], each) and script.hands_on(each[-1]) for each in unused_sections
            )
            if takes_a_section or _reads([script], parts):
                found[key] = script.path.relative_to(top).as_posix()
                break
    return found
