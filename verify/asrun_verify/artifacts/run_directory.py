"""Decides which of a finished directory's files describe its run."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar

from asrun_verify.artifacts.weights import has_weights
from asrun_verify.errors import Unobserved
from asrun_verify.readers.arguments import Arguments, read_arguments
from asrun_verify.readers.cards import Card, read_card
from asrun_verify.readers.logs import Log, read_metrics, read_trainer_log, read_trainer_state
from asrun_verify.readers.tensors.torch_files import read_saved
from asrun_verify.storage.parsed_files import Files
from asrun_verify.values.compare import same

Fact = TypeVar("Fact")
_CHECKPOINT = re.compile(r"(?:checkpoints/)?(?:checkpoint[-_](\d{1,12})|last-checkpoint)/")
_VERSION = re.compile(r"(?:.*/)?version_(\d{1,12})/", re.DOTALL)
_DEFINE_A_RUN = [
    *("learning_rate", "lr_scheduler_type", "warmup_steps", "warmup_ratio", "max_steps"),
    *("num_train_epochs", "seed", "per_device_train_batch_size"),
    *("gradient_accumulation_steps", "weight_decay", "optim", "save_strategy"),
]


@dataclass(frozen=True)
class Found(Generic[Fact]):
    """Holds a fact, and the file that it came from."""

    path: str
    fact: Fact


class Directory:
    """Finds the model, log, arguments and checkpoints of a finished run.

    A folder is named with its final slash, and the top is the empty string.
    """

    def __init__(self, files: Files) -> None:
        self.files = files

    def first(self, paths: list[str], read: Callable[[str], Fact]) -> Found[Fact] | None:
        """Read the first of these files that can be read. `files` remembers why the others cannot."""
        for path in filter(self.files.__contains__, paths):
            try:
                return Found(path, read(path))
            except Unobserved:
                continue
        return None

    def mapping(self, path: str) -> dict[str, Any]:
        """Return a JSON or YAML file's mapping; empty if there is none."""
        found = self.first([path], self.files.document)
        return found.fact if found and isinstance(found.fact, dict) else {}

    def saved(self, paths: list[str]) -> Found[Any] | None:
        """Return what `torch.save` wrote to the first of these files."""
        return self.first(paths, lambda path: self.files.stream(path, read_saved).value)

    def absence(self, *names: str) -> Unobserved:
        """Explain why no file of these names can be used."""
        for path, cause in self.files.unreadable.items():
            if path.endswith(names):
                return Unobserved(f"{path} cannot be read: {cause}")
        return Unobserved(f"the run left no {' or '.join(names)}")

    @cached_property
    def _folders(self) -> list[str]:
        return list(dict.fromkeys(path[: path.rfind("/") + 1] for path in self.files.tree.sizes))

    @cached_property
    def all_checkpoints(self) -> dict[str, int | None]:
        """Return the step in each folder's name, newest first."""
        matches = filter(None, map(_CHECKPOINT.fullmatch, self._folders))
        steps = {match[0]: int(match[1]) if match[1] else None for match in matches}
        return dict(sorted(steps.items(), key=lambda item: -(item[1] or 10**13)))

    @cached_property
    def _export(self) -> str | None:
        """Find the folder of the exported model: the top if it has weights, or else the only folder with
        weights that is no checkpoint.
        """
        if has_weights(self.files, ""):
            return ""
        inner = [f for f in self._folders if f.count("/") == 1 and f not in self.all_checkpoints]
        exports = [folder for folder in inner if has_weights(self.files, folder)]
        return exports[0] if len(exports) == 1 else None

    @cached_property
    def home(self) -> str:
        """Return the folder whose model is saved: the export, or failing that the last checkpoint."""
        if self._export is not None:
            return self._export
        folders = ["", *self.checkpoints()]
        configured = (
            f for f in folders if f + "adapter_config.json" in self.files or f + "config.json" in self.files
        )
        return next((f for f in folders if has_weights(self.files, f)), next(configured, ""))

    def arguments_in(self, folders: list[str]) -> Found[Arguments] | None:
        paths = [folder + "training_args.bin" for folder in folders]
        return self.first(paths, lambda path: self.files.stream(path, read_arguments))

    def state_in(self, folders: list[str]) -> Found[Log] | None:
        paths = [folder + "trainer_state.json" for folder in folders]
        return self.first(paths, lambda path: self.files.read(path, read_trainer_state))

    @cached_property
    def _tops(self) -> list[str]:
        return ["", self._export or ""]

    def checkpoints(self) -> Iterator[str]:
        """Yield this run's checkpoints, newest first."""
        return (f for f in self.all_checkpoints if not self.why_foreign(f))

    def why_foreign(self, folder: str) -> str | None:
        """Explain why a checkpoint is another run's. One that the run resumed from shares its log."""
        top, step = self.state_in(self._tops), self.all_checkpoints[folder]
        if top and top.fact.ended and step and step > top.fact.step:
            return f"the run ended at step {top.fact.step:,}"
        if not (changed := self._changed_argument(folder)):
            return None
        log, own = top or self.state_in([self._newest_alike]), self.state_in([folder])
        return None if log and own and begins(own.fact, log.fact) else f"it has another {changed}"

    @cached_property
    def _newest_alike(self) -> str:
        """Find the newest checkpoint that has the run's arguments."""
        return next((f for f in self.all_checkpoints if not self._changed_argument(f)), "")

    def _changed_argument(self, folder: str) -> str | None:
        theirs = self.arguments_in([folder])
        keys = (k for k in _DEFINE_A_RUN if theirs and not same(self.argument(k), theirs.fact.values.get(k)))
        return next(keys, None)

    @cached_property
    def arguments(self) -> Found[Arguments] | None:
        return self.arguments_in([*self._tops, *self.all_checkpoints])

    def argument(self, name: str) -> Any:
        return self.arguments.fact.values.get(name) if self.arguments else None

    @cached_property
    def card(self) -> Found[Card] | None:
        return self.first(["README.md"], lambda path: self.files.read(path, read_card))

    @cached_property
    def log(self) -> Found[Log] | None:
        """Return the most complete log of the run's steps."""
        found = self.state_in(self._tops) or next(
            filter(None, (self.state_in([folder]) for folder in self.checkpoints())), None
        )
        found = found or self.first(["trainer_log.jsonl"], lambda p: self.files.read(p, read_trainer_log))
        found = found or self.first(self.lightning("metrics.csv"), lambda p: self.files.read(p, read_metrics))
        if found is None and self.card and self.card.fact.results:
            return Found(self.card.path, self.card.fact.results)
        return found

    @cached_property
    def _version(self) -> str | None:
        """Return Lightning's folder for the latest launch."""
        matches = filter(None, map(_VERSION.fullmatch, self._folders))
        with_table = [(int(m[1]), m[0] + "metrics.csv" in self.files, m[0]) for m in matches]
        return max(with_table)[2] if with_table else None

    def lightning(self, name: str) -> list[str]:
        return [name] if self._version is None else [self._version + name, name]

    @cached_property
    def lightning_checkpoint(self) -> Found[dict[str, Any]] | None:
        paths = [path for path in self.files.tree.sizes if path.endswith(".ckpt")]
        paths = [p for p in paths if not _VERSION.match(p) or p.startswith(self._version or "")]
        paths.sort(key=lambda path: ("last" in path, [int(n) for n in re.findall(r"\d{1,12}", path)]))
        found = self.saved(paths[:-4:-1])
        return found if found and isinstance(found.fact, dict) else None


def begins(earlier: Log, later: Log) -> bool:
    """Tell whether one log is the beginning of the other."""
    losses, later_losses = earlier.column("loss"), later.column("loss")
    return bool(losses) and all(same(loss, later_losses.get(step)) for step, loss in losses.items())
