"""The checks by id and version. A module is imported only when one of its checks is needed."""

from collections.abc import Iterable, Iterator
from functools import cache
from importlib import import_module
from typing import Any

import msgspec

from asrun_schema.manifest import CheckRef
from asrun_schema.values import unpack
from asrun_verify.checks.base import Check
from asrun_verify.errors import Unobserved

ENTRY_POINTS = "asrun.checks"
MODULES = {
    "generic.combined": "any_of same_as",
    "generic.effective_value": "in_force",
    "generic.files": "json_value file_digest",
    "generic.observed": "equal close bounds count changed unchanged",
    "generic.resolved": "resolved_value ranks_asked",
    "code": "clean_tree imported_code",
    "learning_rate.peak": "optimizer_rate rate_curve step_rate_curve rate_floor step_rate",
    "learning_rate.schedule": "scheduler_attached schedule_curve step_schedule scheduler_stepped rate_lasts",
    "learning_rate.warmup": "warmup_curve warmup_possible step_warmup warmup_ends",
    "optimizer.clipping": "second_moments clipping clipping_kind",
    "optimizer.family": "optimizer_kind step_optimizer",
    "optimizer.options": "optimizer_group step_option step_arguments",
    "optimizer.state": "optimizer_stepped state_kept",
    "length.accumulation": "accumulation loss_weight token_weight",
    "length.batch_size": "rows_per_step trainers_batch batch_size last_batch",
    "length.epochs": "epochs_done epoch_count",
    "length.steps": "steps_done step_count",
    "evaluation.best_model": "best_by_metric best_weights",
    "evaluation.held_out": "held_out named_sets",
    "evaluation.intervals": "evaluations_ran log_spacing cadence",
    "data.cache": "cache_stamp cache_fresh",
    "data.chat_template": "shipped_template template_rendered template_in_rows",
    "data.loading": "encode_workers file_read loader_workers",
    "data.loss_mask": "loss_token_delta mask_fed",
    "data.order": "ranks_disjoint reshuffled resume_continues data_skip",
    "data.padding": "padding_masked padding_share boundaries_fed packing",
    "data.seeds": "seed_in_force data_seed",
    "data.tokenizer": "shipped_vocabulary end_supervised single_prefix",
    "data.truncation": "length_limit rows_kept",
    "loss": "loss_signal loss_form loss_finite",
    "compute.dropout": "dropout_active dropout_off",
    "compute.kernels": "attention_kernel compiled recomputed reentrant",
    "compute.precision": "autocast",
    "compute.step_time": "step_time",
    "lora.loadable": "adapter_loadable adapter_trained",
    "lora.options": "lora_rank lora_magnitudes adapter_layers",
    "lora.targets": "lora_targets lora_layers lora_saved_modules adapter_targets",
    "weights.against_base": "weights_moved near_base merged_adapter",
    "weights.checkpoints": "last_checkpoint best_checkpoint",
    "weights.files": "finite_weights tensor_dtype one_model",
    "weights.lineage": "base_of given_base borrowed base_loaded",
    "weights.saved": "state_copied",
    "weights.read_back": "saved_is_live",
    "weights.trained": "trained_set frozen frozen_layers ranks_agree",
    "preflight.installed": "signature capability",
    "preflight.memory": "memory_fit",
    "preflight.pairing": "pairing_audit",
    "measurements.gate": "gate jitter",
    "measurements.measurement": "measurement comparison",
    "measurements.quoted": "quoted",
    "measurements.scope": "calibration coverage",
}
"""The ids that each module defines. Every version of a check stays in that module."""
_MODULE_OF = {check_id: module for module, ids in MODULES.items() for check_id in ids.split()}


@cache
def _built_in_versions(check_id: str) -> dict[int, type[Check[Any]]]:
    members = vars(import_module(f"{__name__}.{_MODULE_OF[check_id]}")).values()
    return _by_version(members, check_id)


def _by_version(members: Iterable[Any], check_id: str) -> dict[int, type[Check[Any]]]:
    kinds = (kind for kind in members if isinstance(kind, type) and issubclass(kind, Check))
    return {kind.version: kind for kind in kinds if getattr(kind, "id", None) == check_id}


def built_in() -> Iterator[type[Check[Any]]]:
    for check_id in _MODULE_OF:
        yield from versions(check_id).values()


def versions(check_id: str) -> dict[int, type[Check[Any]]]:
    """Raises `Unobserved` for an id that neither asrun nor an installed package provides."""
    if check_id in _MODULE_OF:
        return _built_in_versions(check_id)
    if found := _by_version(_installed(check_id), check_id):
        return found
    raise Unobserved(f"the check {check_id!r} is not installed; install the package that provides it")


def find(check_id: str) -> type[Check[Any]]:
    """The newest version, which new records are paired with."""
    known = versions(check_id)
    return known[max(known)]


def is_built_in(check: Check[Any]) -> bool:
    return type(check).__module__.startswith(f"{__name__}.")


def _installed(check_id: str) -> list[Any]:
    """An entry point gives a check, or a list with each of its versions."""
    from importlib.metadata import entry_points

    found: list[Any] = []
    for entry in entry_points(group=ENTRY_POINTS, name=check_id):
        try:
            loaded = entry.load()
        except Exception as error:
            raise Unobserved(f"the check {check_id!r} failed to load: {error!r}") from None
        found += loaded if isinstance(loaded, (list, tuple)) else [loaded]
    return found


def resolve(ref: CheckRef) -> Check[Any]:
    """The very version that the record names, so that it is judged by the rule that it was made under."""
    known = versions(ref.id)
    if (kind := known.get(ref.version)) is None:
        have = ", ".join(map(str, sorted(known)))
        raise Unobserved(
            f"version {ref.version} of the check {ref.id!r} is not one that this asrun knows (known: {have})"
        )
    try:
        check: Check[Any] = msgspec.convert(unpack(ref.params), kind)
    except (msgspec.ValidationError, ValueError) as error:
        raise Unobserved(f"bad parameters for the check {ref.id!r}: {error}") from None
    return check
