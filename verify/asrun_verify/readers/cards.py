"""Reads the model card that the Trainer or sentence-transformers writes: hyperparameters,
results, a config.
"""

import re
from typing import Any, NamedTuple

from asrun_verify.errors import Unreadable
from asrun_verify.readers.arguments import VALUE_OF_MEMBER
from asrun_verify.readers.documents import read_yaml
from asrun_verify.readers.logs import CARD_TABLE, Log, with_trainer_names
from asrun_verify.readers.text import decode
from asrun_verify.values.numbers import count, finite, number

_LIST = re.compile(
    r"(?:hyperparameters were used during training:|#### Non-Default Hyperparameters)\s*\n((?:[-*] .*\n?)+)"
)
_ITEM = re.compile(r"^[-*] `?(\w+)`?: (.*)$", re.MULTILINE)
_TABLE = re.compile(r"### Training (?:results|logs)", re.IGNORECASE)
_FAILED_LOSS = re.compile(r"results on the evaluation set:\s*\n[-*] Loss: (nan|inf)")
_OPTIMIZER = re.compile(r"betas=\(([^,()]+),([^,()]+)\) and epsilon=(\S+)")


class Card(NamedTuple):
    hyperparameters: dict[str, Any]
    results: Log | None
    config: dict[Any, Any] | None


def read_card(data: bytes) -> Card:
    text = decode(data)
    return Card(_hyperparameters(text), _results(text), _config(text))


def _hyperparameters(text: str) -> dict[str, Any]:
    found = _LIST.search(text)
    values = {key: _cell(value) for key, value in _ITEM.findall(found[1] if found else "")}
    optimizer = str(values.pop("optimizer", ""))
    if named := re.match(r"Use (?:OptimizerNames\.)?(\w+)", optimizer):
        values["optimizer"] = VALUE_OF_MEMBER.get(named[1].lower(), named[1].lower())
    if moments := _OPTIMIZER.search(optimizer):
        values |= zip(("adam_beta1", "adam_beta2", "adam_epsilon"), map(_cell, moments.groups()), strict=True)
    return values


def _cell(text: str) -> Any:
    plain = text.strip().strip("*")  # The row of the saved checkpoint is in bold.
    return {"True": True, "False": False}.get(plain, plain) if number(plain) is None else number(plain)


def _results(text: str) -> Log | None:
    section = "".join(_TABLE.split(text, 1)[1:]).partition("\n#")[0]
    table = [line.strip().strip("|").split("|") for line in section.split("\n") if line.startswith("|")]
    header = [name.strip().lower() for name in table[0]] if table else []
    rows = [dict(zip(header, map(_cell, cells), strict=False)) for cells in table[2:]]
    rows = with_trainer_names([row for row in rows if count(row.get("step")) is not None])
    if not rows and (final := _FAILED_LOSS.search(text)):
        return Log(
            CARD_TABLE, [{"step": 1, "eval_loss": _cell(final[1])}], 0
        )  # It does not say at which step.
    return Log(CARD_TABLE, rows, int(rows[-1]["step"]), epoch=finite(rows[-1].get("epoch"))) if rows else None


def _config(text: str) -> dict[Any, Any] | None:
    block = text.partition("See axolotl config")[2].partition("```yaml\n")[2].partition("\n```")[0]
    try:
        config = read_yaml(block.encode()) if block else None
    except Unreadable:  # A card is edited by hand, and its list and table are still of use.
        return None
    return config if isinstance(config, dict) else None
