"""Reads training logs into one form, whoever wrote them."""

import re
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.training import Ability
from asrun_verify.errors import Unreadable
from asrun_verify.readers.documents import read_csv, read_json, read_jsonl
from asrun_verify.values.numbers import count, finite, number

_TRAINING_LOSS = re.compile(r"(train(ing)?[_/ ]?)?loss([_/]train)?(_step|_epoch)?", re.IGNORECASE)
_EVAL_LOSS = re.compile(r"(val(id(ation)?)?|eval)[_/ ]?loss(_epoch)?|loss[_/]val", re.IGNORECASE)


class LogFormat(NamedTuple):
    """Says what a kind of log can be relied on for."""

    abilities: frozenset[Ability] = frozenset()
    """Those of the framework that writes it."""
    may_end_early: bool = False
    """Whether its last row may come before the last step."""
    whole_epochs: bool = False
    named_by_script: bool = False
    """Whether the script chooses the names of the columns and of the hyperparameters."""


TRAINER_STATE = LogFormat(frozenset(Ability))
METRICS_TABLE = LogFormat(whole_epochs=True, named_by_script=True)
CARD_TABLE = LogFormat(may_end_early=True)


class Log(NamedTuple):
    """Holds a training log.

    Every row has a `step`: the optimizer steps that were done. Columns have the Trainer's names.
    """

    format: LogFormat
    rows: list[dict[str, Any]]
    step: int
    planned: int | None = None
    epoch: float | None = None
    planned_epochs: float | None = None
    best: str | None = None
    """The name of the best checkpoint's folder."""
    batch: int | None = None
    """The rows that the Trainer says one process took at a time, over all of its devices."""

    def can(self, ability: Ability) -> bool:
        return ability in self.format.abilities

    def column(self, name: str) -> dict[int, float]:
        """Return a column's numbers by step, in order.

        A step that was replayed counts once, as it last ran.
        """
        cells = {row["step"]: row[name] for row in self.rows if name in row}
        numbers = (
            (step, cell if type(cell) is float else number(cell)) for step, cell in sorted(cells.items())
        )
        return {step: cell for step, cell in numbers if cell is not None}

    @property
    def summary(self) -> dict[str, Any] | None:
        """Return the row that the Trainer adds when training returns."""
        return next((row for row in self.rows[:-20:-1] if "train_runtime" in row), None)

    @property
    def ended(self) -> bool:
        return self.step == self.planned or (self.summary or {}).get("step") == self.step


def _with_steps(rows: list[Any], key: str = "step", offset: int = 0) -> list[dict[str, Any]]:
    steps = [count(row.get(key)) if isinstance(row, dict) else None for row in rows]
    return [row | {"step": step + offset} for row, step in zip(rows, steps, strict=True) if step is not None]


def read_trainer_state(data: bytes) -> Log:
    state = read_json(data)
    if not isinstance(state, dict) or not isinstance(state.get("log_history"), list):
        raise Unreadable("it has no log_history list, so it is not a Trainer's state")
    rows = _with_steps(state["log_history"])
    best = state.get("best_model_checkpoint")
    return Log(
        TRAINER_STATE,
        rows,
        count(state.get("global_step")) or (rows[-1]["step"] if rows else 0),
        count(state.get("max_steps")) or None,
        finite(state.get("epoch")),
        finite(state.get("num_train_epochs")) or None,
        re.split(r"[/\\]", best.rstrip("/\\"))[-1] if isinstance(best, str) else None,
        count(state.get("train_batch_size")),
    )


def read_trainer_log(data: bytes) -> Log:
    """Read LLaMA-Factory's trainer_log.jsonl, which is appended to by every run in the folder."""
    rows = _with_steps(read_jsonl(data), "current_steps")
    if not rows:
        raise Unreadable("it has no row with current_steps")
    starts = [i for i in range(1, len(rows)) if rows[i]["step"] < rows[i - 1]["step"]]
    rows = [{"learning_rate": row.get("lr")} | row for row in rows[max(starts, default=0) :]]
    last = rows[-1]
    return Log(TRAINER_STATE, rows, last["step"], count(last.get("total_steps")), finite(last.get("epoch")))


def read_metrics(data: bytes) -> Log:
    """Read Lightning's metrics.csv, whose steps and epochs count from 0."""
    table = [{name.lower(): cell for name, cell in row.items()} for row in read_csv(data, header_has="step")]
    rows = _with_steps(table, offset=1)
    if table and not rows:
        raise Unreadable("it has no column of whole numbers named step")
    rows = with_trainer_names(rows)
    epochs = [epoch for row in rows if "loss" in row and (epoch := count(row.get("epoch"))) is not None]
    steps = [row["step"] for row in rows if "loss" in row]
    return Log(METRICS_TABLE, rows, max(steps, default=0), epoch=max(epochs) + 1 if epochs else None)


def with_trainer_names(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    names = list(dict.fromkeys(name for row in rows for name in row))
    for pattern, ours in ((_TRAINING_LOSS, "loss"), (_EVAL_LOSS, "eval_loss")):
        for theirs in filter(pattern.fullmatch, names):
            for row in rows:
                if theirs in row:
                    row.setdefault(ours, row[theirs])
    return rows
