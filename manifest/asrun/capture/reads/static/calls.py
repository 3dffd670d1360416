"""What becomes of a config that is passed to a function, or whose method is called."""

import ast
import dataclasses
import inspect
from collections.abc import Iterable, Iterator
from types import ModuleType

from asrun.capture.reads import classes, ledger, trails
from asrun.capture.reads.callers import words
from asrun.capture.reads.held import Held
from asrun.capture.reads.static import bindings
from asrun.capture.reads.static.bindings import Lost
from asrun.capture.reads.static.program import Function, Program, called, parameters

Flows = Iterator[tuple[ast.AST, Held]]

_COPYING = words(
    "vars dict asdict copy deepcopy model_dump to_container merge SimpleNamespace Namespace EasyDict"
)
"""Their result has the same keys."""
_SHOWING = words(
    "print pprint pp pformat debug info warning error critical log write writelines write_text dump dumps "
    "safe_dump save to_yaml model_dump_json str repr format join sorted list items keys values getattr "
    "add_text add_hparams log_hyperparams log_params ljust rjust strip replace split splitlines upper"
)
"""They print or save what they get. Their result may hold any of its values."""
_TRACKING = ("wandb.init", "wandb.config.update", "swanlab.init", "trackio.init")
_READS_A_TRACKER = r"(wandb|swanlab|trackio|run|experiment|\))\w*\.config\b(?!\.update)|import config\b"


def looks_up(call: ast.Call) -> bool:
    return isinstance(call.func, ast.Name) and call.func.id in ("getattr", "hasattr") and len(call.args) > 1


def passed(program: Program, call: ast.Call, argument: ast.AST, held: Held) -> Flows:
    callee = program.value(call.func)
    if isinstance(call.func, ast.Attribute) and called(call) == "model_validate":
        callee = program.value(call.func.value)
    is_spread = any(each.arg is None and each.value is argument for each in call.keywords)
    if (
        isinstance(callee, type)
        and held.parts is not None
        and (is_spread or called(call) == "model_validate")
    ):
        if callee in classes.watched and hasattr(callee, "model_fields"):
            return iter(())
        if dataclasses.is_dataclass(callee):
            return _as_dataclass(program, call, callee, held)
    if functions := _users_functions(program, call, callee):
        return (
            flow
            for each, skipped in functions
            for flow in _enter(program, each, call, argument, held, skipped)
        )
    if called(call) in ("spawn", "Process") and (flows := _in_a_process(program, call, argument, held)):
        return iter(flows)
    return by_a_library(program, call, held, is_spread)


def by_a_library(program: Program, call: ast.Call, held: Held, is_spread: bool = False) -> Flows:
    """Goes by the function's name, if the user has none of that name that it could be."""
    name, spelt = called(call), ast.unparse(call.func)
    owner = program.value(call.func.value) if isinstance(call.func, ast.Attribute) else None
    if not isinstance(owner, (ModuleType, type)) and program.functions(name):
        raise Lost
    if spelt in _TRACKING and not program.has(_READS_A_TRACKER):
        return
    if name in ("len", "isinstance") and held.parts is not None:
        return
    if name in _COPYING and (name != "merge" or spelt.endswith("OmegaConf.merge")):
        yield call, held
    elif name in _SHOWING and "stdin" not in spelt and (not is_spread or name == "format"):
        yield call, held.mixed()
    else:
        raise Lost


def method_of(program: Program, call: ast.Call, held: Held) -> Flows:
    if held.parts is not None and called(call) == "update":
        return iter(())
    if held.parts is not None and called(call) not in _COPYING | _SHOWING and program.functions(called(call)):
        return as_self(program, program.functions(called(call)), held)
    return by_a_library(program, call, held)


def as_self(program: Program, methods: Iterable[Function], held: Held) -> Flows:
    return ((use, held) for method in methods for use in bindings.of_parameter(program, method, 0))


def _as_dataclass(program: Program, call: ast.Call, kind: type, held: Held) -> Flows:
    initialiser = inspect.getattr_static(kind, "__init__")
    fields = {field.name for field in dataclasses.fields(kind)}
    if not initialiser.__code__.co_filename.startswith("<") or not fields.issuperset(held.children):
        raise Lost
    if hook := getattr(kind, "__post_init__", None):
        if (function := bindings.users_function(program, hook)) is None:
            raise Lost
        yield from as_self(program, [function], held)
    yield call, held


def _users_functions(program: Program, call: ast.Call, callee: object) -> list[tuple[Function, int]]:
    """The definitions that the call may reach, each with the number of parameters that it fills itself."""
    if isinstance(callee, type):
        function = bindings.users_function(program, inspect.getattr_static(callee, "__init__"))
        return [(function, 1)] if function else []
    if function := bindings.users_function(program, callee):
        return [(function, 0)]
    if isinstance(call.func, ast.Attribute) and ast.unparse(call.func.value) == "self":
        methods = [each for each in program.functions(called(call)) if parameters(each)[:1] == ["self"]]
        is_own = any(program.parent(each) in program.around(call) for each in methods)
        if is_own and not any(each.decorator_list for each in methods):
            return [(each, 1) for each in methods]
    return []


def _enter(
    program: Program, function: Function, call: ast.Call, argument: ast.AST, held: Held, skipped: int
) -> Flows:
    keyword = next((each for each in call.keywords if each.value is argument), None)
    if keyword and keyword.arg is None:
        return _spread(program, function, held)
    if any(isinstance(each, ast.Starred) for each in call.args):
        raise Lost
    which = (
        keyword.arg
        if keyword
        else skipped + next(at for at, each in enumerate(call.args) if each is argument)
    )
    assert which is not None
    return ((use, held) for use in bindings.of_parameter(program, function, which))


def _spread(program: Program, function: Function, held: Held) -> Flows:
    """For `**section`: each key goes to its parameter, and the others to `**kwargs`."""
    if held.parts is None:
        raise Lost
    rest, names = {}, parameters(function)
    for key, part in held.children.items():
        if key not in names or (function.args.kwarg and key == function.args.kwarg.arg):
            rest[key] = part
            continue
        ledger.use([str(key)], "named", program.place(function))
        if part:
            yield from ((use, part) for use in bindings.of_parameter(program, function, key))
    if rest and function.args.kwarg:
        trails.lacked(rest, set(names) - set(held.children) - {"self", function.args.kwarg.arg})
        uses = bindings.of_parameter(program, function, function.args.kwarg.arg)
        yield from ((use, Held.of(rest)) for use in uses)


def _in_a_process(
    program: Program, call: ast.Call, argument: ast.AST, held: Held
) -> list[tuple[ast.AST, Held]]:
    """`mp.spawn(work, args=(config,))`, which puts the rank first, and `Process(target=work, args=...)`."""
    given = {each.arg: each.value for each in call.keywords}
    target = given.get("target") or given.get("fn") or next(iter(call.args), None)
    function = target and bindings.users_function(program, program.value(target))
    if not function or argument is not given.get("args") or held.parts is None:
        return []
    skipped = called(call) == "spawn"
    return [
        (use, part)
        for at, part in held.children.items()
        if part
        for use in bindings.of_parameter(program, function, int(at) + skipped)
    ]
