"""Lists the library calls whose effect on a value is known from their last name alone.

A row also says which analyses rely on it, because a name can be safe for one and too vague for another.
`create` is a copy where `OmegaConf.create` is read back, but a config that is passed to some other `create`
may well be used. Adding an analysis to a row can change verdicts.
"""

import re
from enum import Enum, Flag, auto


class Effect(Enum):
    COPY = "returns something with the same keys"
    LIST = "returns the items in another container or order"
    CONVERT = "returns the same value as another type"
    TEXT = "returns text that shows the value"
    COMPUTE = "returns the result of arithmetic"
    GET_ITEM = "looks up a key"
    GET_ATTRIBUTE = "looks up an attribute"
    PRINT = "prints, logs or writes the value"
    SAVE = "saves the value, or uses it as a path to save to"
    LOAD = "makes a config from a file or from the command line"


class Analysis(Flag):
    READ_BACK = auto()
    UNREAD_KEYS = auto()
    LATER_USES = auto()


_BACK, _UNREAD, _LATER = Analysis
_ALL = _BACK | _UNREAD | _LATER
_TABLE: list[tuple[Effect, Analysis, str]] = [
    (Effect.COPY, _ALL, "vars|dict|asdict|copy|deepcopy|model_dump|to_container"),
    (Effect.COPY, _BACK | _UNREAD, "Namespace|SimpleNamespace|EasyDict"),
    (Effect.COPY, _BACK | _LATER, "to_dict|_asdict"),
    (Effect.COPY, _BACK, "to_object|as_dict|OrderedDict|create"),
    (Effect.COPY, _UNREAD, "merge"),
    (Effect.LIST, _BACK | _UNREAD, "list|sorted"),
    (Effect.LIST, _UNREAD | _LATER, "items"),
    (Effect.LIST, _BACK, "tuple|reversed|iter|tolist"),
    (Effect.LIST, _UNREAD, "keys|values"),
    (Effect.CONVERT, _BACK | _LATER, "Path"),
    (Effect.CONVERT, _BACK, "item|float|int|bool|tensor|as_tensor|array|asarray|float32|float64"),
    (Effect.TEXT, _ALL, "str"),
    (Effect.TEXT, _UNREAD | _LATER, "repr|format|join|dumps|to_yaml"),
    (Effect.TEXT, _UNREAD, "pformat|model_dump_json|ljust|rjust|strip|replace|split|splitlines|upper"),
    (Effect.COMPUTE, _BACK | _LATER, "round"),
    (Effect.COMPUTE, _BACK, "min|max|abs|len|sum|ceil|floor"),
    (Effect.GET_ITEM, _ALL, "get|pop|setdefault"),
    (Effect.GET_ITEM, _BACK, "select"),
    (Effect.GET_ATTRIBUTE, _ALL, "getattr"),
    (Effect.PRINT, _UNREAD | _LATER, "print|pprint|debug|info|warning|write|write_text|dump|safe_dump"),
    (Effect.PRINT, _UNREAD, "pp|error|critical|log|writelines"),
    (Effect.PRINT, _UNREAD, "add_text|add_hparams|log_hyperparams|log_params"),
    (Effect.PRINT, _LATER, "warn|set_description|set_postfix"),
    (Effect.SAVE, _UNREAD | _LATER, "save"),
    (Effect.SAVE, _LATER, r"save_\w+|mkdir|makedirs"),
    (Effect.LOAD, _UNREAD | _LATER, r"(\w+_)?loads?|parse_\w+"),
    (Effect.LOAD, _UNREAD, "cli|from_cli|from_dotlist|model_validate|model_validate_json"),
    (Effect.LOAD, _LATER, "argv"),
]


class KnownCalls:
    """The names that one analysis takes to have one of these effects. Test a name with `in`."""

    def __init__(self, analysis: Analysis, *effects: Effect) -> None:
        self._pattern = "|".join(
            names for effect, known_to, names in _TABLE if effect in effects and analysis in known_to
        )

    def __contains__(self, name: str | None) -> bool:
        return bool(name and re.fullmatch(self._pattern, name))
