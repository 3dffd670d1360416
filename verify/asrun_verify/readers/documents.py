"""Reads JSON, JSON lines, YAML, TOML and CSV as plain data."""

import json
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from asrun_schema.nesting import DEEPEST, MOST_VALUES, has_too_many, is_too_deep
from asrun_verify.errors import Unreadable
from asrun_verify.readers.python_config import PythonConfig
from asrun_verify.readers.text import decode, encodable
from asrun_verify.values.numbers import number

LARGEST_CONFIG = 4 << 20
"""Of YAML and TOML, whose parsers are slow."""
_DELIMITERS = "\t;,|"
_LONGEST_SNIFFED = 1000
_TOO_DEEP = f"is nested more than {DEEPEST} deep"


def _refuse_many(data: bytes, separators: bytes) -> None:
    if has_too_many(data, separators):
        raise Unreadable(f"it has more than {MOST_VALUES:,} values")


def read_json(data: bytes) -> Any:
    """Read a JSON document. Bare NaN and Infinity are accepted: Python's own writer emits them."""
    _refuse_many(data, b",[{")
    with suppress(msgspec.DecodeError, RecursionError, ValueError):
        if not is_too_deep(data):
            return msgspec.json.decode(data)
    return _loads(decode(data), 0)


def read_jsonl(data: bytes) -> list[Any]:
    _refuse_many(data, b",[{\n")
    return [_loads(line, index) for index, line in enumerate(decode(data).split("\n")) if line.strip()]


def _loads(text: str, lines_before: int) -> Any:
    if len(text) > DEEPEST and is_too_deep(text.encode()):
        raise Unreadable(f"the JSON {_TOO_DEEP}")
    try:
        value = json.loads(text)
        halves = re.search(r"\\u[dD][89a-fA-F]", text)
        return json.loads(encodable(json.dumps(value, ensure_ascii=False))) if halves else value
    except json.JSONDecodeError as error:
        place = f"line {lines_before + error.lineno}, column {error.colno}"
        raise Unreadable(f"invalid JSON at {place}: {error.msg}") from None
    except RecursionError:
        raise Unreadable(f"the JSON {_TOO_DEEP}") from None
    except ValueError as error:
        raise Unreadable(f"invalid JSON: {error}") from None


def _config_text(data: bytes, language: str) -> str:
    if len(data) > LARGEST_CONFIG:
        raise Unreadable(f"{len(data):,} bytes is over the limit of {LARGEST_CONFIG:,} for {language}")
    return decode(data)


def read_yaml(data: bytes) -> Any:
    from asrun_verify.readers.yaml_loader import load

    return load(_config_text(data, "YAML"))


def read_python(data: bytes) -> PythonConfig:
    return PythonConfig(_config_text(data, "Python"))


def read_toml(data: bytes) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    text = _config_text(data, "TOML")
    # A dotted key costs the parser the square of its length.
    part = r"""[ \t]*(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')[ \t]*"""
    if re.search(rf"(?m)(?:^[ \t]*\[\[?|^|[{{,])(?:{part}\.){{{DEEPEST}}}", text):
        raise Unreadable(f"the TOML {_TOO_DEEP}")
    try:
        document = tomllib.loads(text)
        as_json = json.dumps(document, default=str)
    except RecursionError:
        raise Unreadable(f"the TOML {_TOO_DEEP}") from None
    except ValueError as error:
        raise Unreadable(f"invalid TOML: {error}") from None
    if is_too_deep(as_json.encode()):
        raise Unreadable(f"the TOML {_TOO_DEEP}")
    return document


def read_csv(data: bytes, header_has: str | None = None) -> list[dict[str, Any]]:
    """Read a table as one dict a row, without its empty cells. Cells that spell numbers become numbers.

    `header_has` names a column, by which the header is found below a title, and in any case.
    """
    import csv
    import io

    _refuse_many(data, b",;\t|\r\n")
    text = decode(data).lstrip("\n")
    if header_has:
        cell = rf'(?:^|[,;\t|]) *"?{header_has}"? *(?:[,;\t|]|$)'
        found = re.search(cell, text, re.IGNORECASE | re.MULTILINE)
        text = text[text.rfind("\n", 0, found.start() + 1) + 1 :] if found else text
    # The header alone decides, since cells may have decimal commas. The bar gives one column a dialect too.
    names, sniffer = re.sub('"[^"]*"', "name", text[:_LONGEST_SNIFFED].partition("\n")[0]), csv.Sniffer()
    sniffer.preferred = list(_DELIMITERS)
    try:
        delimiter = sniffer.sniff(names + "|", _DELIMITERS).delimiter
        rows = [row for row in csv.reader(io.StringIO(text), delimiter=delimiter) if any(map(str.strip, row))]
    except csv.Error as error:
        raise Unreadable(f"invalid CSV: {error}") from None
    header = [name.strip() for name in rows[0]] if rows else []
    for index, row in enumerate(rows):
        if any(map(str.strip, row[len(header) :])):
            raise Unreadable(f"row {index + 1} has {len(row)} cells, and the header has {len(header)}")
    return [
        {
            name: _cell(cell.strip(), delimiter)
            for name, cell in zip(header, row, strict=False)
            if cell.strip()
        }
        for row in rows[1:]
    ]


def _cell(text: str, delimiter: str) -> Any:
    # Spreadsheets separate with semicolons where the comma is the decimal mark.
    value = number(text.replace(",", ".") if delimiter == ";" else text)
    return text if value is None else value


_READERS: dict[str, Callable[[bytes], Any]] = {
    "json": read_json,
    "jsonl": read_jsonl,
    "ndjson": read_jsonl,
    "yaml": read_yaml,
    "yml": read_yaml,
    "toml": read_toml,
    "csv": read_csv,
    "tsv": read_csv,
}


def reader_for(name: str) -> Callable[[bytes], Any]:
    try:
        return _READERS[name.rpartition(".")[2].lower()]
    except KeyError:
        raise Unreadable(f"its name ends in none of {', '.join(_READERS)}") from None
