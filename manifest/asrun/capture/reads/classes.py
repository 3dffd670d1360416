"""Sees reads through methods that it sets on a config's class, and takes off where they could be noticed.

Nothing is stored on an instance, so its type, its text and its pickles stay as they were. A read counts on
every instance of the class, which is how copies are followed.
"""

from typing import Any

from asrun.analysis.unread_keys.key_tree import Trail
from asrun.capture.reads.callers import Callers
from asrun.capture.reads.ledger import Ledger, Unwatched
from asrun.capture.reads.trails import Trails


class WatchedClass:
    """A class whose reads are seen, until it is *lost* and only the source can tell what is read."""

    def __init__(self, kind: type, methods: dict[str, Any], ledger: Ledger, trails: Trails) -> None:
        self.kind, self._methods = kind, methods
        self._ledger, self._trails = ledger, trails
        self._originals = {name: vars(kind).get(name) for name in methods}
        self.origins: list[Trail] = []
        """Where its instances came from. They are followed from there if the class is lost."""
        self.is_lost = False

    def put_on(self) -> None:
        for name, method in self._methods.items():
            setattr(self.kind, name, method)

    def take_off(self) -> None:
        """Restore each method that nobody has replaced since."""
        for name, original in self._originals.items():
            if vars(self.kind).get(name) is not self._methods[name]:
                continue
            if original is None:
                delattr(self.kind, name)
            else:
                setattr(self.kind, name, original)

    def add(self, origin: Trail) -> None:
        """Note where an instance came from."""
        if origin not in self.origins:
            self.origins.append(origin)
        if self.is_lost:
            self._trails.add(origin)
            self._ledger.add(Unwatched(sorted(origin.keys.names)))

    def lose(self) -> None:
        """Stop watching for good, and open a trail for each instance."""
        self.is_lost = True
        self.take_off()
        for origin in self.origins:
            self.add(origin)

    def pickled(self, callers: Callers) -> None:
        """Lose the class when an instance is pickled, unless that is for a checkpoint.

        The pickle may go to a worker, or be the key of a cache that spares the code which reads the config.
        """
        if not callers.called_by("torch.serialization"):
            self.lose()
