"""Says which setting each of Unsloth's arguments stands for, and how they rank beside the config's."""

import re
import sys
from dataclasses import replace
from typing import Any

from asrun.frameworks.unsloth import model_parts
from asrun.recorder.setting_request import Meaning, SettingRequest, request
from asrun_verify.settings.naming.aliases import setting_of
from asrun_verify.settings.row import use
from asrun_verify.settings.table import SETTINGS
from asrun_verify.values.compare import same
from asrun_verify.values.numbers import count
from asrun_verify.values.plain_data import plain_data

ADAPTER_SEED = "adapter_seed"
_MASK = Meaning("assistant_only_loss", True)
_WAIVED = {
    "temporary_location": "says where the files go, not what is in them",
    "disable_log_stats": "changes only what is printed",
    "use_exact_model_name": "says where files are fetched from; the base model is checked separately",
    **dict.fromkeys(
        ["gpu_memory_utilization", "max_lora_rank", "offload_embedding", "unsloth_vllm_standby"],
        "changes speed or memory, and no value that is computed",
    ),
}
_TURNS_NOTHING_ON = Meaning(waiver="this value turns nothing on, so there is nothing to check")
_SWITCHES = (
    "load_in_16bit",
    "load_in_fp8",
    "fast_inference",
    "last_response_only",
    "loftq_config",
    "map_eos_token",
)
_OTHER_LIMIT = "{} is the limit that Unsloth applies, and is checked in its place"
_EMBEDDINGS = ("embed_tokens", "lm_head")
_OF_AN_MLP = re.compile(r"(gate|up|down|gate_up)_proj")


def of(
    arguments: dict[str, Any], model: Any, template: str, others: list[SettingRequest]
) -> dict[str, Meaning]:
    """Say what the user's arguments mean for this model. `others` are the training's other settings."""
    found = {name: Meaning(f"lora.{name}") for name in arguments if f"lora.{name}" in SETTINGS}
    found |= {name: Meaning(waiver=reason) for name, reason in _WAIVED.items()}
    found |= dict.fromkeys(model_parts.SWITCHES, Meaning(checks=["in_force"]))
    found |= dict.fromkeys(["train_on_responses_only", "instruction_part", "response_part"], _MASK)
    found |= {
        "model_name": _base(arguments.get("model_name"), others),
        "max_seq_length": _limit(arguments.get("max_seq_length"), others),
        "load_in_16bit": Meaning("load_in_4bit", False),
        "full_finetuning": Meaning(checks=["in_force"]),
        "use_gradient_checkpointing": Meaning(
            "gradient_checkpointing", bool(arguments.get("use_gradient_checkpointing"))
        ),
        "random_state": Meaning(checks=[use("in_force", of=ADAPTER_SEED)]),
        "target_modules": _targets(arguments.get("target_modules"), model),
        "last_response_only": Meaning("mask_history"),
        "chat_template": Meaning("chat_template", template),
        "mapping": Meaning(value=template, checks=["template_rendered"]),
        "map_eos_token": Meaning(checks=["in_force"]),
        "system_message": Meaning("system_prompt"),
    }
    return found | {name: _TURNS_NOTHING_ON for name in _SWITCHES if not arguments.get(name)}


def is_key_of(key: str, argument: SettingRequest) -> bool:
    """Tell whether a flag or a config's key has this argument's name, or another name of its setting."""
    setting = setting_of(key)
    return key.rpartition(".")[2] == argument.name or (
        setting is not None and setting == setting_of(argument.name)
    )


def merged(users: list[SettingRequest], others: list[SettingRequest], model: Any) -> list[SettingRequest]:
    """List the user's arguments to Unsloth, and then the other settings that these did not become.

    A value that the user also set elsewhere, such as in the trainer's config, stays a claim of its own.
    """
    stated = {each.setting for each in users} - {None, "base_model"}
    values = {each.name: plain_data(each.value) for each in users}
    kept = []
    for each in others:
        name = each.name.removeprefix("lora.")
        if each.origin == "default":
            kept += [each] * (name not in values and each.setting not in stated)
        elif name not in values or not same(values[name], plain_data(each.value)):
            kept.append(replace(each, name=f"{each.source.where}.{name}") if each.name in values else each)
    limit = next((count(each.value) for each in users if each.setting == "max_length"), None)
    for each in kept:
        if each.setting == "max_length" and limit and limit < (count(each.value) or 0):
            each.mean(Meaning(waiver=_OTHER_LIMIT.format("max_seq_length")))
        elif each.origin == "captured" and each.setting in stated:
            each.mean(Meaning(each.setting))
    return [*users, *_own_checkpointing(users, kept, model), *kept]


def _own_checkpointing(
    users: list[SettingRequest], others: list[SettingRequest], model: Any
) -> list[SettingRequest]:
    """State Unsloth's default for checkpointing, which it applies whatever the config's default is."""
    is_set = any(
        each.setting == "gradient_checkpointing" and each.origin == "captured" for each in (*users, *others)
    )
    if is_set or not getattr(model, "_unsloth_gradient_checkpointing", None):
        return []
    return [request("gradient_checkpointing", True, "Unsloth's default", "default")]


def _base(name: Any, others: list[SettingRequest]) -> Meaning:
    """Let a model's name stand for the copy that Unsloth's own tables put in its place, such as a 4-bit one.

    If something else was loaded, as for the name of an adapter, the name is left unpaired.
    """
    loaded = next((each.value for each in others if each.name == "base_model"), None)
    if loaded is None or str(name) == loaded:
        return Meaning("base_model")
    mapper = vars(sys.modules.get("unsloth.models.mapper", sys))
    tables = [table for key, table in mapper.items() if "_TO_" in key and key[0] != "_"]
    copies = {str(name).lower()}
    for _ in range(2):
        copies |= {str(table[each]).lower() for table in tables for each in copies if each in table}
    plain = {re.sub(r"(-unsloth)?-bnb-4bit$", "", each) for each in copies}
    return Meaning("base_model", loaded) if loaded.lower() in copies | plain else Meaning()


def _limit(limit: Any, others: list[SettingRequest]) -> Meaning:
    """Give `max_seq_length` its meaning: Unsloth cuts examples at the lower of that and `max_length`.

    Its CPU backend goes by any `max_length` that the user set. Under a trainer that has no limit of its own,
    it cuts nothing.
    """
    limits = [each for each in others if each.setting == "max_length"]
    is_on_cpu = "unsloth._cpu_init" in sys.modules
    for each in limits:
        other = count(each.value) if each.origin == "captured" else None
        if other and other != count(limit) and (is_on_cpu or other < (count(limit) or 0)):
            return Meaning(waiver=_OTHER_LIMIT.format(each.name))
    return Meaning("max_length") if limits else Meaning()


def _targets(names: Any, model: Any) -> Meaning:
    """Give a list of targets the meaning that Unsloth documents for embeddings and for experts.

    It trains the embeddings whole, as `modules_to_save`, and takes an MLP's names for those of the experts.
    """
    config = next(iter(getattr(model, "peft_config", {}).values()), None)
    if not isinstance(names, list) or config is None:
        return Meaning("lora.target_modules")
    saved = {name.rpartition(".")[2] for name in config.modules_to_save or ()}
    whole = _EMBEDDINGS if saved & {*_EMBEDDINGS} and getattr(config, "ensure_weight_tying", False) else saved
    meant = [name for name in names if not (name in _EMBEDDINGS and name in whole)]
    if experts := model_parts.adapted_experts(model):
        adapted = {name.rpartition(".")[2] for name in model_parts.adapted(model)}
        meant = [name for name in meant if name in adapted or not _OF_AN_MLP.fullmatch(name)]
        meant += [name for name in experts if name not in meant]
    return Meaning("lora.target_modules") if meant == names else Meaning("lora.target_modules", meant)
