"""Parses a directory's files into facts, and reads each file once."""

from collections.abc import Callable
from typing import Any, TypeVar

from asrun_verify.errors import Damaged, Unobserved, Unreadable
from asrun_verify.readers.documents import reader_for
from asrun_verify.storage.scan import Progress, Scanner
from asrun_verify.storage.tree import Tree

Fact = TypeVar("Fact")


class Files:
    """Runs readers over a tree. A file that is absent or unreadable raises `Unobserved`."""

    def __init__(self, tree: Tree, progress: Progress | None = None) -> None:
        self.tree = tree
        self.scanner = Scanner(tree, progress)
        self.unreadable: dict[str, str] = {}
        """The cause, by path, for each file that a reader gave up on."""
        self.damaged: set[str] = set()
        """Those of them that are cut short or malformed, and not just beyond what asrun reads."""
        self._facts: dict[tuple[str, object], Any] = {}

    def __contains__(self, path: str) -> bool:
        return path in self.tree.sizes

    def read(self, path: str, reader: Callable[[bytes], Fact]) -> Fact:
        """Run a reader on a file that is small enough to be read whole."""
        return self._once(path, reader, lambda: reader(self.tree.read(path)))

    def stream(self, path: str, reader: Callable[[Any, int], Fact]) -> Fact:
        """Run a reader on a file of any size. It gets a seekable stream and the size."""

        def work() -> Fact:
            with self.tree.open(path) as file:
                return reader(file, self.tree.sizes[path])

        return self._once(path, reader, work)

    def document(self, path: str) -> Any:
        """Read a JSON, JSON lines, YAML, TOML or CSV file, in the format that its name gives."""
        return self._once(path, reader_for, lambda: reader_for(path)(self.tree.read(path)))

    def _once(self, path: str, key: object, work: Callable[[], Fact]) -> Fact:
        if path not in self:
            raise Unobserved(f"{path} is {self.tree.refused.get(path, 'absent')}")
        if (path, key) not in self._facts:
            try:
                self._facts[path, key] = work()
            except (Unreadable, OSError) as error:
                self.unreadable[path] = str(error)
                if isinstance(error, Damaged):
                    self.damaged.add(path)
                self._facts[path, key] = Unobserved(f"{path} cannot be read: {error}")
        fact: Fact = self._facts[path, key]
        if isinstance(fact, Unobserved):
            raise fact
        return fact
