"""Reads YAML as plain data, within limits. Tags such as `!!python/object` construct nothing."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml

from asrun_schema.nesting import DEEPEST
from asrun_verify.errors import Unreadable
from asrun_verify.readers.text import encodable, weight_of

MOST_NODES = 100_000
MOST_EXPANDED = 1_000_000
_LONGEST_NUMBER = 400
_TOO_DEEP = f"the YAML is nested more than {DEEPEST} deep"


class Replaced(NamedTuple):
    """Says that a mapping took in another with `<<`, and gave one of its keys a value of its own."""

    template: tuple[str, ...]
    by: tuple[str, ...]
    key: str


class _Loader(yaml.SafeLoader):
    """Measures each node as it is composed, so that aliases are refused before they are expanded."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.depth = self.nodes = 0
        self.measured: dict[int, tuple[int, int]] = {}
        """The expanded size and the height of each finished node."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth, self.nodes = self.depth + 1, self.nodes + 1
        if self.depth > DEEPEST + 1:
            raise Unreadable(_TOO_DEEP)
        if self.nodes > MOST_NODES:
            raise Unreadable(f"the YAML has more than {MOST_NODES:,} nodes")
        is_alias = self.check_event(yaml.AliasEvent)
        node = super().compose_node(parent, index)
        if not is_alias:
            self.measured[id(node)] = self._measure(node)
        elif id(node) not in self.measured:
            raise Unreadable("an alias in the YAML contains itself")
        self.depth -= 1
        return node

    def _measure(self, node: Any) -> tuple[int, int]:
        if isinstance(node, yaml.ScalarNode):
            return weight_of(node.value), 0
        children = [part for item in node.value for part in (item if isinstance(item, tuple) else [item])]
        size = 1 + sum(self.measured[id(child)][0] for child in children)
        height = 1 + max((self.measured[id(child)][1] for child in children), default=0)
        if size > MOST_EXPANDED:
            raise Unreadable(f"the YAML expands to more than {MOST_EXPANDED:,} nodes")
        if height > DEEPEST:
            raise Unreadable(_TOO_DEEP)
        return size, height


def _plain(loader: Any, node: Any) -> Any:
    if isinstance(node, yaml.ScalarNode):
        return encodable(node.value)
    is_list = isinstance(node, yaml.SequenceNode)
    return loader.construct_sequence(node, deep=True) if is_list else loader.construct_mapping(node, True)


def _number(loader: Any, node: Any) -> Any:
    """Convert a YAML number.

    A long one stays a text: converting `1:1:1:...` from base 60 takes quadratic time.
    """
    is_long = len(node.value) > _LONGEST_NUMBER
    return _plain(loader, node) if is_long else yaml.SafeLoader.yaml_constructors[node.tag](loader, node)


_Loader.add_multi_constructor("", lambda loader, _suffix, node: _plain(loader, node))
for _tag in ("str", "timestamp", "binary", "set", "omap", "pairs", "int", "float"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _number if _tag in ("int", "float") else _plain)


def load(text: str) -> Any:
    try:
        return _Loader(text).get_single_data()
    except (yaml.YAMLError, ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
        raise Unreadable(f"invalid YAML: {' '.join(_without_excerpt(error).split())}") from None
    except RecursionError:
        raise Unreadable(_TOO_DEEP) from None


def replaced_keys(text: str) -> list[Replaced]:
    """List the keys that override those of a mapping merged in with `<<`.

    `load` must have accepted the text.
    """
    return list(_replaced(_Loader(text).get_single_node(), (), {})) if "<<" in text else []


def _replaced(node: Any, path: tuple[str, ...], paths: dict[int, tuple[str, ...]]) -> Iterator[Replaced]:
    if not isinstance(node, yaml.MappingNode) or id(node) in paths:
        return
    paths[id(node)] = path
    own = {str(key.value): value for key, value in node.value if not key.tag.endswith(":merge")}
    for key, value in node.value:
        if key.tag.endswith(":merge"):
            for template in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                if id(template) in paths:
                    yield from (Replaced(paths[id(template)], path, name) for name in own)
    for name, value in own.items():
        yield from _replaced(value, (*path, name), paths)


def _without_excerpt(error: Exception) -> str:
    """Describe a YAML error without the line that PyYAML quotes, which may hold a credential."""
    mark = getattr(error, "problem_mark", None)
    return f"{getattr(error, 'problem', '')} at line {mark.line + 1}" if mark else type(error).__name__
