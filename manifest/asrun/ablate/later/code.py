"""The user's code that may still run."""

import ast
import builtins
import gc
import inspect
import sys
import time
import traceback
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, FunctionType, GeneratorType
from typing import Any

from asrun.capture.reads.callers import Site
from asrun.capture.reads.static.program import Function, Program, called, loaded_files
from asrun.instrument.patch import package_of
from asrun.recorder.user_code import OWN_PACKAGES, is_users_file

_STARTERS = ("absl", "click", "fire", "hydra", "jsonargparse", "runpy", "typer", "tyro", "multiprocessing")
"""These call the user's function once, and do nothing with its settings afterwards."""
_UNFOLLOWABLE = ("eval", "exec", "globals", "locals", "import_module", "system", "Popen", "check_call")
_CONSTRUCTORS = ("__init__", "__new__", "__post_init__", "model_post_init")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def is_own(value: Any) -> bool:
    is_function = type(value) is FunctionType
    module = value.__globals__.get("__name__") if is_function else type(value).__module__
    return str(module).partition(".")[0] in OWN_PACKAGES


def users_modules() -> dict[str, dict[str, Any]]:
    return {
        str(names["__name__"]): names
        for package, path, names in loaded_files()
        if package != "sitecustomize" and is_users_file(path)
    }


def is_users_code(code: CodeType) -> bool:
    return is_users_file(code.co_filename)


def frames(frame: FrameType | None) -> Iterator[FrameType]:
    """Innermost first."""
    while frame:
        if package_of(frame) not in (*OWN_PACKAGES, *_STARTERS):
            yield frame
        frame = frame.f_back


class Future:
    def __init__(self, frame: FrameType) -> None:
        self.program = Program(time.time())
        self._modules = users_modules()
        self.doubt: str | None = None
        everything = list(self.program.near(""))
        self.defined: dict[str, list[Function | ast.ClassDef]] = {}
        for node in everything:
            if isinstance(node, _DEFINITIONS):
                self.defined.setdefault(node.name, []).append(node)
        self._mentioned = {node.attr for node in everything if isinstance(node, ast.Attribute)}
        self._by_line: dict[tuple[str, int], list[ast.AST]] = {}
        for node in everything:
            if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.GeneratorExp)):
                line = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
                self._by_line.setdefault((self.program.home(node).path, line), []).append(node)
        begun: list[ast.AST] = []
        rest = list(self._callbacks(frame))
        stack = list(frames(frame))
        for at, each in enumerate(stack):
            if is_users_code(each.f_code):
                may_repeat = at + 1 < len(stack) and not is_users_code(stack[at + 1].f_code)
                self._split(each, begun, rest, may_repeat)
        self.under_way = self._with_callees(begun)
        """What the headers of running loops, and unfinished expressions, have left on the stack."""
        self.nodes = self._with_callees([*begun, *rest])
        self.doubt = self.doubt or next(filter(None, map(self._doubt_about, self.nodes)), None)

    def _definitions(self, code: CodeType) -> list[ast.AST]:
        if code.co_name == "<module>" and (source := self.program.sources.get(code.co_filename)):
            return source.nodes[:1]
        return self._by_line.get((code.co_filename, code.co_firstlineno), [])

    def _split(self, frame: FrameType, begun: list[ast.AST], rest: list[ast.AST], may_repeat: bool) -> None:
        scopes, line = self._definitions(frame.f_code), frame.f_lineno
        if not scopes and frame.f_code.co_name not in ("<listcomp>", "<dictcomp>", "<setcomp>"):
            self.doubt = "a part of the program has no source to read"
        call = self.program.expression(Site(frame.f_code, frame.f_lasti, line))
        in_the_callee = call if isinstance(call, ast.Call) and not hasattr(builtins, called(call)) else None
        for scope in scopes:
            body = getattr(scope, "body", None)
            if may_repeat or not isinstance(body, list):
                rest += ast.walk(scope)
            _from_line(body if isinstance(body, list) else [], line, in_the_callee, begun, rest)

    def _callbacks(self, frame: FrameType) -> Iterator[ast.AST]:
        """Code that can run without being named: a function that something holds, and a library's hooks."""
        objects = gc.get_objects()
        kinds = {type(each) for each in objects}
        codes = [each.gi_code for each in objects if type(each) is GeneratorType and each.gi_frame]
        functions = {
            id(f): f.__code__ for f in objects if type(f) is FunctionType and is_users_code(f.__code__)
        }
        del objects
        running = [each.f_code for each, _ in traceback.walk_stack(frame)]
        for names in self._modules.values():
            for name in list(names):
                if isinstance(names[name], type) and names[name].__module__ == names["__name__"]:
                    self._drop_methods(
                        names[name], any(names[name] in k.__mro__ for k in kinds), functions, running
                    )
                elif _is_held_only_by(names, name, running):
                    functions.pop(id(inspect.unwrap(names[name])), None)
        for thread in sys._current_frames().values():
            codes += [each.f_code for each in frames(thread) if each.f_code not in running]
        for code in filter(is_users_code, [*codes, *functions.values()]):
            if code.co_name != "<module>":  # A running module has a function too.
                yield from (node for scope in self._definitions(code) for node in ast.walk(scope))

    def _drop_methods(
        self, kind: type, is_alive: bool, functions: dict[int, CodeType], running: list[CodeType]
    ) -> None:
        """Takes out those that only the user's code calls, by their names."""
        for name in list(vars(kind)):
            bases = (base for base in kind.__mro__[1:] if base.__module__ not in self._modules)
            is_a_hook = (
                name.startswith("__") or name not in self._mentioned or any(hasattr(b, name) for b in bases)
            )
            is_idle = not is_alive or name in _CONSTRUCTORS or not is_a_hook
            is_wrapped = isinstance(vars(kind)[name], (classmethod, staticmethod))
            names = {name: vars(kind)[name].__func__} if is_wrapped else vars(kind)
            if is_idle and _is_held_only_by(names, name, running, int(is_wrapped)):
                functions.pop(id(inspect.unwrap(names[name])), None)

    def _with_callees(self, nodes: Iterable[ast.AST]) -> list[ast.AST]:
        found, names = dict.fromkeys(nodes), set[str]()
        waiting = list(found)
        while waiting:
            if (name := word_of(waiting.pop())) and name not in names:
                names.add(name)
                new = [n for each in self.defined.get(name, ()) for n in ast.walk(each) if n not in found]
                found |= dict.fromkeys(new)
                waiting += new
        return list(found)

    def _doubt_about(self, node: ast.AST) -> str | None:
        if isinstance(node, ast.Call):
            is_a_builtin = isinstance(node.func, ast.Name) or not hasattr(builtins, called(node))
            starts = ast.unparse(node.func).startswith("subprocess.")
            if starts or (is_a_builtin and called(node) in _UNFOLLOWABLE):
                return f"the code at {self.program.place(node)} is still to run, and cannot be followed"
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            modules = [getattr(node, "module", None) or alias.name for alias in node.names]
            if not all(name in sys.modules or name in sys.stdlib_module_names for name in modules):
                return f"the code that {self.program.place(node)} imports is still to run"
        return None


def word_of(node: ast.AST) -> str | None:
    """The name that a node spells."""
    word = node.value if isinstance(node, ast.Constant) else getattr(node, "attr", getattr(node, "id", None))
    return word if isinstance(word, str) else None


def _is_held_only_by(names: Any, name: str, running: list[CodeType], wrappers: int = 0) -> bool:
    """By its count of references, since a library can keep a callback where no walk would find it."""
    if type(names[name]) is not FunctionType:
        return False
    control = {name: lambda: None}
    in_frames = running.count(names[name].__code__) * (sys.version_info >= (3, 11))
    return sys.getrefcount(names[name]) - in_frames - wrappers <= sys.getrefcount(control[name])


def _from_line(
    body: list[Any], line: int, call: ast.AST | None, begun: list[ast.AST], rest: list[ast.AST]
) -> None:
    """`call` is under way. Its arguments are not looked at again: the callee's frame has them."""
    for statement in body:
        if statement.lineno > line:
            rest += ast.walk(statement)
        elif statement.end_lineno >= line:
            blocks = [getattr(statement, name, []) for name in ("body", "orelse", "finalbody")]
            blocks += [each.body for name in ("handlers", "cases") for each in getattr(statement, name, [])]
            inside = {node for block in blocks for each in block for node in ast.walk(each)}
            header = [node for node in ast.walk(statement) if node not in inside]
            passed = set(ast.walk(call)) - {call} if call in header and call else set()
            repeats = isinstance(statement, (ast.For, ast.AsyncFor, ast.While))
            if not isinstance(statement, (ast.If, ast.While)) or not inside or blocks[0][0].lineno > line:
                begun += (node for node in header if node not in passed)
            rest += ast.walk(statement) if repeats else ()
            for block in () if repeats else blocks:
                _from_line(block, line, call, begun, rest)
