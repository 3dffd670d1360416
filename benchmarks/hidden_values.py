"""Counts the generated keys that a record would show, and the ordinary values that it would hide.

The keys lie under a name that says nothing, so only their shape can hide them. The ordinary values are the
texts and lists in the YAML, TOML and config files under the folders that are given as arguments.
"""

import random
import string
import sys
from contextlib import suppress
from pathlib import Path

from asrun_verify.errors import CannotJudge
from asrun_verify.fields.from_config import ConfigFile
from asrun_verify.values.plain_data import plain_data
from asrun_verify.values.secrets import REDACTED

DRAWS = 5000
LENGTHS = (8, 12, 16, 20, 32, 40)
ALPHABETS = {
    "hex": "0123456789abcdef",
    "letters and digits": string.ascii_letters + string.digits,
    "lower case and digits": string.ascii_lowercase + string.digits,
    "base64": string.ascii_letters + string.digits + "+/",
    "with signs": string.ascii_letters + string.digits + "!@#$%^&*",
}


def share_shown(alphabet: str, length: int) -> float:
    choose = random.Random(0)
    keys = ("".join(choose.choices(alphabet, k=length)) for _ in range(DRAWS))
    return sum(plain_data(key, "extra") == key for key in keys) / DRAWS


def ordinary_values(folders: list[str]) -> dict[tuple[str, str], object]:
    found = {}
    for path in (path for folder in folders for path in Path(folder).rglob("*")):
        if path.name.endswith((".yaml", ".yml", ".toml", "config.json")):
            with suppress(CannotJudge):
                values = ConfigFile.read(path).values.items()
                found |= {
                    (name, repr(value)): value for name, value in values if isinstance(value, (str, list))
                }
    return found


if __name__ == "__main__":
    print("length".ljust(22), *(f"{length:>6}" for length in LENGTHS))
    for title, alphabet in ALPHABETS.items():
        print(title.ljust(22), *(f"{share_shown(alphabet, length):>6.1%}" for length in LENGTHS))
    values = ordinary_values(sys.argv[1:])
    hidden = [name for (name, _), value in values.items() if REDACTED in repr(plain_data(value, name))]
    print(f"{len(hidden)} of {len(values):,} ordinary values are hidden, whole or in part:", *hidden)
