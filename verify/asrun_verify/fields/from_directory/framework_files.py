"""What frameworks wrote down of their own settings.

These stand for the configured values where nothing better is available. Otherwise they are resolved values,
to compare the user's with.
"""

from typing import Any, NamedTuple

import msgspec

from asrun_schema.manifest import Field, Origin, Source
from asrun_schema.values import pack, unpack
from asrun_verify.artifacts.run_directory import Directory, Found
from asrun_verify.artifacts.weights import entry_of
from asrun_verify.fields.from_config import fields_of, flatten
from asrun_verify.fields.pairing import pairing_or_waiver
from asrun_verify.readers.arguments import Arguments
from asrun_verify.settings.defaults import ARGUMENTS, LORA, is_default_argument, is_default_in_lora
from asrun_verify.settings.naming.aliases import is_about_training, setting_of
from asrun_verify.settings.table import row_of
from asrun_verify.values.numbers import count
from asrun_verify.values.plain_data import plain_data

_BATCH_FACTORS = ("per_device_train_batch_size", "gradient_accumulation_steps")
_CARD_SETTINGS = {"num_devices": "world_size"}


class FrameworkSettings(NamedTuple):
    """The settings in one file of a framework's."""

    path: str
    fields: list[Field]
    values: dict[str, Any]
    """The values that can be compared with a configured one, by the framework's own names."""
    devices: int = 1

    def statements(self, configured: list[Field]) -> dict[str, Any]:
        """Return the file's values by setting, and by the name of each of the user's keys that has none."""
        found = {setting_of(name) or name: value for name, value in self.values.items()}
        found |= {name: value for name, value in self.values.items() if name == setting_of(name)}
        for field in configured:
            key = field.name.rpartition(".")[2]
            if field.setting is None and key in self.values and is_about_training(field.name):
                found[field.name] = self.values[key]
        return found

    def settle(self, field: Field) -> Field:
        """Give one of the user's keys the setting that it stands for according to this file."""
        key, setting = field.name.rpartition(".")[2], field.setting
        if setting and {key, setting} <= self.values.keys() and self.values[key] != self.values[setting]:
            setting = None  # The framework has it under that very name, as DPO has label_smoothing.
        elif key in ("batch_size", "train_batch_size") and setting and self._is_whole_batch(field.value):
            setting = "total_train_batch_size"
        if setting == field.setting:
            return field
        pairing = pairing_or_waiver(field.name, unpack(field.value), setting)
        return msgspec.structs.replace(field, setting=setting, pairing=pairing)

    def _is_whole_batch(self, size: Any) -> bool:
        each, steps = (count(self.values.get(name)) or 0 for name in _BATCH_FACTORS)
        return bool(each) and count(size) != each and count(size) == each * steps * self.devices


def framework_settings(directory: Directory) -> list[FrameworkSettings]:
    """Read the frameworks' files in a directory, the most trusted first."""
    trainer = _arguments(directory, directory.arguments) if directory.arguments else _card(directory)
    return [dump for dump in (trainer, _adapter(directory), _hparams(directory), _model(directory)) if dump]


def _field(name: str, value: Any, default: bool, path: str, setting: str | None) -> Field:
    origin: Origin = "default" if default else "captured"
    pairing = pairing_or_waiver(name, value, setting, is_library_argument=True)
    return Field(name, pack(plain_data(value, name)), origin, Source(path), pairing, setting)


def _portable(values: dict[str, Any]) -> dict[str, Any]:
    return {name: plain_data(value, name) for name, value in values.items()}


def _is_listed(name: str, default: bool, values: dict[str, Any]) -> bool:
    overridden = {
        "warmup_steps": values.get("warmup_ratio"),
        "num_train_epochs": values.get("max_steps") not in (-1, None),
    }
    return not default or (row_of(name).check_default and not overridden.get(name))


def _arguments(directory: Directory, found: Found[Arguments]) -> FrameworkSettings:
    kind, values = found.fact.kind, found.fact.values
    known = {name: value for name, value in values.items() if name in ARGUMENTS}
    if "learning_rate" not in values or "output_dir" not in values:
        known = {}  # Some scripts save an object of their own under this name.
    fields = []
    for name, value in known.items():
        default = is_default_argument(kind, name, value)
        if _is_listed(name, default, known):
            setting = None if name == "label_smoothing" else setting_of(name)
            fields.append(_field(name, value, default, found.path, setting))
    # ms-swift, which has this argument, turns checkpointing on itself and then the argument off.
    by_itself = "vit_gradient_checkpointing" in values or entry_of(directory.files, directory.home, "adapter")
    unsure = _not_comparable(known, bool(by_itself))
    return FrameworkSettings(
        found.path,
        fields,
        _portable({n: v for n, v in known.items() if n not in unsure}),
        found.fact.devices or 1,
    )


def _not_comparable(values: dict[str, Any], checkpoints_itself: bool) -> set[str]:
    """Name the arguments that, given the others, do not hold what was configured."""
    conditions = {
        "warmup_ratio": values.get("warmup_steps") and not values.get("warmup_ratio"),
        "warmup_steps": values.get("warmup_ratio") and not values.get("warmup_steps"),
        "per_device_train_batch_size": values.get("auto_find_batch_size"),
        "num_train_epochs": count(values.get("max_steps")),
        "optim": values.get("optim") == "adafactor",
        "eval_steps": values.get("eval_steps") is None,
        "evaluation_strategy": "eval_strategy" in values,
        "max_seq_length": values.get("max_seq_length") is None,
        # Preparing a quantized model switches checkpointing on, and the argument off.
        "gradient_checkpointing": checkpoints_itself and not values.get("gradient_checkpointing"),
        "activation_checkpointing": checkpoints_itself and not values.get("activation_checkpointing"),
    }
    return {name for name, holds in conditions.items() if holds}


def _card(directory: Directory) -> FrameworkSettings | None:
    if directory.card is None:
        return None
    path, values = directory.card.path, directory.card.fact.hyperparameters
    settings = {name: _CARD_SETTINGS.get(name) or setting_of(name) for name in values}
    fields = [
        _field(name, value, is_default_argument("", setting, value) and setting in ARGUMENTS, path, setting)
        for name, value in values.items()
        if (setting := settings[name])
    ]
    # The card's batch sizes count all of one process's devices, and its warmup may be given either way.
    sure = {n: v for n, v in values.items() if settings[n] and "batch_size" not in n and "warmup" not in n}
    if {"optimizer", "lr_scheduler_type"} <= values.keys() and not any("warmup" in name for name in values):
        sure |= {"warmup_steps": 0, "warmup_ratio": 0}  # The Trainer lists a warmup unless it is 0.
    return FrameworkSettings(path, fields, _portable(sure))


def _adapter(directory: Directory) -> FrameworkSettings | None:
    paths = (f + "adapter_config.json" for f in (directory.home, *directory.checkpoints()))
    path = next(filter(directory.files.__contains__, paths), "")
    config = directory.mapping(path) if path else {}
    if str(config.get("peft_type")).strip().upper() != "LORA":
        return None
    values = {name: _in_order(config[name]) for name in LORA if name in config}
    fields = [
        _field(f"lora.{name}", value, default, path, f"lora.{name}")
        for name, value in values.items()
        if _is_listed(f"lora.{name}", default := is_default_in_lora(name, value), {})
    ]
    fields.append(_field("base_model", config.get("base_model_name_or_path"), True, path, "base_model"))
    return FrameworkSettings(
        path, fields, _portable({f"lora.{name}": value for name, value in values.items()})
    )


def _in_order(value: Any) -> Any:
    """Sort a list of names, since PEFT writes its sets in an order that changes between processes."""
    return sorted(value) if isinstance(value, list) and all(isinstance(v, str) for v in value) else value


def _hparams(directory: Directory) -> FrameworkSettings | None:
    path = next(filter(directory.files.__contains__, directory.lightning("hparams.yaml")), None)
    saved: Any = directory.mapping(path) if path else None
    if not saved and (checkpoint := directory.lightning_checkpoint):
        path, saved = checkpoint.path, checkpoint.fact.get("hyper_parameters")
    if not (path and saved and isinstance(saved, dict)):
        return None
    values = {name: value for name, value in flatten(saved) if value is not None}
    fields = fields_of(values, "captured", Source(path))
    return FrameworkSettings(
        path,
        fields,
        _portable({f.setting: values[f.name] for f in fields if f.setting and f.setting in ARGUMENTS}),
    )


def _model(directory: Directory) -> FrameworkSettings | None:
    path = directory.home + "config.json"
    config = directory.mapping(path) if entry_of(directory.files, directory.home, "model") else {}
    name = next((name for name in ("dtype", "torch_dtype") if config.get(name)), None)
    return FrameworkSettings(path, [_field(name, config[name], True, path, "dtype")], {}) if name else None
