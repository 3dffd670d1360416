"""Reads a pickle stream as plain data: what it would import or call is only named."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from asrun_verify.errors import Damaged, Unreadable
from asrun_verify.readers.text import encodable, weight_of

LARGEST_PICKLE = 64 << 20
MOST_OPERATIONS = 1_000_000
MOST_VALUES = 1_000_000
DEEPEST = 60
_LITERALS = frozenset(
    [
        *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT", "NONE"),
        *("STRING", "BINSTRING", "SHORT_BINSTRING", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE"),
        *("BINUNICODE8", "BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
    ]
)
_LARGEST_INTEGER_BITS = 1024
_LONGEST_NAME = 500


@dataclass(frozen=True)
class Symbol:
    """Stands for a class or function that the stream names."""

    module: str
    name: str


@dataclass(eq=False)
class Call:
    """Stands for an object that the stream would make.

    `entries` and `items` are what it would then be given.
    """

    name: str
    args: tuple[Any, ...]
    state: Any = None
    entries: dict[Any, Any] = field(default_factory=dict)
    items: list[Any] = field(default_factory=list)


class _Machine:
    """Runs the pickle stack machine, with one method for each opcode that is not a literal."""

    def __init__(self) -> None:
        self.stack: list[Any] = []
        self.frames: list[list[Any]] = []
        self.memo: dict[int, Any] = {}

    def mark(self) -> None:
        self.frames.append(self.stack)
        self.stack = []

    def marked(self) -> list[Any]:
        items, self.stack = self.stack, self.frames.pop()
        return items

    def take(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def push(self, value: Any) -> None:
        self.stack.append(value)

    def extend(self, items: list[Any]) -> None:
        target = self.stack[-1]
        (target.items if isinstance(target, Call) else target).extend(items)

    def update(self, items: list[Any]) -> None:
        target = self.stack[-1]
        entries = target.entries if isinstance(target, Call) else target
        for key, value in zip(items[::2], items[1::2], strict=True):
            # Hashing a tuple can take exponential time, and so can integers chosen to collide.
            simple = isinstance(key, (str, Call)) or (isinstance(key, int) and abs(key) < 2**60)
            entries[key if simple else f"<key {len(entries)}>"] = value

    def call(self, callee: Any, args: Any, *_keywords: Any) -> None:
        name = callee.name if isinstance(callee, (Symbol, Call)) else "?"
        if name in ("OrderedDict", "defaultdict", "dict") and not (args and isinstance(args[0], list)):
            self.push(Call("dict", ()))
        else:
            self.push(Call(name, args if isinstance(args, tuple) else ()))

    def build(self, state: Any) -> None:
        if isinstance(self.stack[-1], Call):
            self.stack[-1].state = state

    def make_dict(self, items: list[Any]) -> None:
        self.push({})
        self.update(items)


def _symbol(module: Any, name: Any) -> Symbol:
    if not (isinstance(module, str) and isinstance(name, str)) or len(name) > _LONGEST_NAME:
        raise TypeError
    return Symbol(module, name)


_OPERATIONS: dict[str, Callable[[_Machine, Any], object]] = {
    name: operation
    for names, operation in {
        "PROTO FRAME": lambda m, _: None,
        "NEWTRUE": lambda m, _: m.push(True),
        "NEWFALSE": lambda m, _: m.push(False),
        "MARK": lambda m, _: m.mark(),
        "POP": lambda m, _: m.stack.pop() if m.stack else m.marked(),
        "POP_MARK": lambda m, _: m.marked(),
        "DUP": lambda m, _: m.push(m.stack[-1]),
        "PUT BINPUT LONG_BINPUT": lambda m, key: m.memo.update({key % 2**32: m.stack[-1]}),
        "MEMOIZE": lambda m, _: m.memo.update({len(m.memo): m.stack[-1]}),
        "GET BINGET LONG_BINGET": lambda m, key: m.push(m.memo[key]),
        "EMPTY_LIST EMPTY_SET": lambda m, _: m.push([]),
        "EMPTY_DICT": lambda m, _: m.push({}),
        "EMPTY_TUPLE": lambda m, _: m.push(()),
        "LIST FROZENSET": lambda m, _: m.push(m.marked()),
        "TUPLE": lambda m, _: m.push(tuple(m.marked())),
        "TUPLE1": lambda m, _: m.push(tuple(m.take(1))),
        "TUPLE2": lambda m, _: m.push(tuple(m.take(2))),
        "TUPLE3": lambda m, _: m.push(tuple(m.take(3))),
        "DICT": lambda m, _: m.make_dict(m.marked()),
        "APPEND": lambda m, _: m.extend(m.take(1)),
        "APPENDS ADDITEMS": lambda m, _: m.extend(m.marked()),
        "SETITEM": lambda m, _: m.update(m.take(2)),
        "SETITEMS": lambda m, _: m.update(m.marked()),
        "GLOBAL": lambda m, text: m.push(_symbol(*text.split(" ", 1))),
        "STACK_GLOBAL": lambda m, _: m.push(_symbol(*m.take(2))),
        "REDUCE NEWOBJ": lambda m, _: m.call(*m.take(2)),
        "NEWOBJ_EX": lambda m, _: m.call(*m.take(3)),
        "BUILD": lambda m, _: m.build(m.stack.pop()),
        "BINPERSID": lambda m, _: m.push(Call("<stored>", tuple(m.take(1)))),
    }.items()
    for name in names.split()
}


def read_pickle(stream: BinaryIO) -> Any:
    """Read the next pickle of a stream that is already in memory, with `Symbol`s and
    `Call`s for its objects.
    """
    import pickletools

    machine = _Machine()
    try:
        for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
            if count > MOST_OPERATIONS:
                raise Unreadable(f"its pickle has more than {MOST_OPERATIONS:,} operations")
            if isinstance(argument, int) and argument.bit_length() > _LARGEST_INTEGER_BITS:
                raise Unreadable(f"its pickle has an integer of more than {_LARGEST_INTEGER_BITS} bits")
            if opcode.name in _LITERALS:
                machine.stack.append(encodable(argument) if isinstance(argument, str) else argument)
            elif opcode.name != "STOP":
                _OPERATIONS[opcode.name](machine, argument)
        return machine.stack.pop()
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, MemoryError):
        raise Damaged("truncated, or not a pickle that torch.save wrote") from None


def plain(value: Any, special: Callable[[Call], Any]) -> Any:
    """Convert what a pickle holds to scalars, lists and dicts: an enum is its value, and an object the dict
    of its attributes.

    `special` may translate a call first, or return None. An object inside itself is cut short.
    """
    left, inside = MOST_VALUES, set[int]()

    def convert(value: Any) -> Any:
        nonlocal left
        left -= weight_of(value)
        if left < 0:
            raise Unreadable(f"its pickle expands to more than {MOST_VALUES:,} values")
        if not isinstance(value, (list, tuple, dict, Call)):
            return f"<{value.name}>" if isinstance(value, Symbol) else value
        if id(value) in inside:
            return "<itself>"
        if len(inside) >= DEEPEST:
            raise Unreadable(f"its pickle is nested more than {DEEPEST} deep")
        inside.add(id(value))
        if isinstance(value, Call):
            known = special(value)
            result = convert(_stands_for(value)) if known is None else known
        elif isinstance(value, dict):
            result = {_key(convert(key)): convert(item) for key, item in value.items()}
        else:
            result = [convert(item) for item in value]
        inside.discard(id(value))
        return result

    return convert(value)


def _key(key: Any) -> str | int:
    return key if isinstance(key, (str, int)) else "<object>"


def _stands_for(call: Call) -> Any:
    args = call.args
    if call.name == "dict" or call.entries:
        return call.entries
    if call.name == "getattr" and len(args) == 2 and isinstance(args[1], str):
        return args[1].lower()  # An enum's member by name; transformers spells the values in lower case.
    state = next(filter(None, call.state[:2]), None) if isinstance(call.state, tuple) else call.state
    if isinstance(state, dict):
        # OmegaConf keeps a container's members in `_content`, and a leaf's value in `_val`.
        return state.get("_content", state.get("_val", state))
    if (
        call.name.endswith("Path")
        and len(args) < 100
        and all(isinstance(a, str) and len(a) < 5000 for a in args)
    ):
        return "/".join(args).replace("//", "/", 1) if args[:1] == ("/",) else "/".join(args)
    return call.items or (args[0] if len(args) == 1 else f"<{call.name}>")
