"""A setting, against the value that the object doing the work had while it worked."""

from collections.abc import Callable, Iterable
from typing import Any

from asrun_schema.probe_evidence import IN_FORCE
from asrun_verify.checks.artifacts.defaults import unless_replaced
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.compare import another, same
from asrun_verify.conventions.rewrites import dtype_of
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.subject import Sources
from asrun_verify.wording import listed, shown


def _plain(asked: Any, seen: Any) -> bool:
    if isinstance(asked, str) and isinstance(seen, str):
        return asked.lower() == seen.lower()
    return same(asked, seen, 1e-3)


def _part(asked: Any, seen: Any) -> bool:
    return isinstance(asked, dict) and all(_plain(value, seen.get(key)) for key, value in asked.items())


def _count(asked: Any, seen: Any) -> bool:
    sizes = (
        map(len, asked.values())
        if isinstance(asked, dict) and all(isinstance(v, list) for v in asked.values())
        else ()
    )
    return seen in sizes or same(len(asked) if isinstance(asked, (list, dict)) else asked, seen)


# How a request reads as an observation, where that is not plain equality.
_READINGS: dict[str, Callable[[Any, Any], bool]] = {
    "use_cpu": lambda asked, device: asked == (device == "cpu"),
    "accelerator": lambda asked, device: asked == device or (asked == "gpu" and device in ("cuda", "mps")),
    "dtype": lambda asked, seen: dtype_of(asked) == seen,
    "model_init_kwargs": _part,
    "dataset_kwargs": _part,
    "num_labels": _count,
    "devices": _count,
    "lora.trainable_token_indices": _count,
    "strategy": lambda asked, seen: str(asked).startswith("ddp") == (seen == "ddp"),
    "packing_strategy": lambda asked, seen: (asked == "wrapped") == (seen == "wrapped"),
    "pad_to_multiple_of": lambda asked, widths: widths[0] % int(asked) == 0,
    "include_for_metrics": lambda asked, seen: sorted(asked) == sorted(seen),
    "include_num_input_tokens_seen": lambda asked, count: (asked not in (False, "no")) == (count > 0),
    "limit_train_batches": lambda asked, count: count == asked,
    "feedforward_modules": lambda asked, seen: sorted(asked) == seen,
    "do_predict": lambda asked, label: bool(asked),
    "ddp_backend": lambda asked, seen: str(asked).lower() in seen.lower(),
    "lora.bias": lambda asked, seen: asked == seen or (asked, seen) == ("all", "lora_only"),
    "full_determinism": lambda asked, seen: bool(asked) == seen,
    # These two are read from gradients, which may be in half precision.
    **dict.fromkeys(
        ["temperature", "center_rewards_coefficient"], lambda asked, seen: same(asked, seen, 0.02)
    ),
    "tf32": lambda asked, seen: bool(asked) == seen,
}
_OTHER_REQUESTS: dict[str, Callable[[Any], Any]] = {
    "dtype": lambda asked: "float32" if dtype_of(asked) != "float32" else "bfloat16",
    "strategy": lambda asked: "auto" if str(asked).startswith("ddp") else "ddp",
    "packing_strategy": lambda asked: "bfd" if asked == "wrapped" else "wrapped",
    "include_num_input_tokens_seen": lambda asked: asked in (False, "no"),
    "pad_to_multiple_of": lambda asked: 3 * 5 * 7 * int(asked),
}
# Settings whose effect a healthy run may not show: the framework decides, or the chance never comes.
_MAY_NOT_SHOW = (
    *(
        "use_cpu",
        "bf16_full_eval",
        "fp16_full_eval",
        "prediction_loss_only",
        "limit_train_batches",
        "do_predict",
    ),
    *("max_completion_length", "limit_val_batches", "reload_dataloaders_every_n_epochs"),
    *("logging_nan_inf_filter", "lora.bias", "full_determinism", "strategy", "predict_with_generate"),
    "padding_side",
)
_SURE_WHEN = {"use_cpu": True, "lora.bias": "none", "full_determinism": True}


class InForce(Check[tuple[str, list[Any]]], frozen=True):
    """The object that does the work had the requested value while it worked.

    The probes read it where it is used: from the loader's sampler, the evaluation loop, the label smoother,
    the autograd graph, the DDP wrapper, the live parameters. `of` names the observation, when that is not
    the field's own setting.
    """

    id = "in_force"
    rules_out = "A value that was replaced or dropped on its way to the object that acts on it."
    cannot_see = "A fault inside that object."
    next_step = "Find what builds that object, and why it did not get this value."

    of: str | None = None

    def gather(self, sources: Sources) -> tuple[str, list[Any]]:
        setting, request = sources.field.setting or sources.field.name, sources.request
        if request is None or request == "auto" or (setting == "devices" and request == -1):
            raise NotApplicable("the framework is left to choose")
        name = IN_FORCE + (self.of or setting)
        if name not in sources.subject.record.seen:
            raise Unobserved(sources.subject.record.trouble(name) or "nothing in the run came to use it")
        evidence = setting, [one.value for one in sources.observations(name)]
        outcome = self.judge(request, evidence)
        if not outcome.agrees and setting in _MAY_NOT_SHOW and request != _SURE_WHEN.get(setting):
            raise Unobserved(f"the run had {outcome.observed}, which need not be this setting's doing")
        return unless_replaced(self, sources, evidence)

    def judge(self, request: Any, evidence: tuple[str, list[Any]]) -> Outcome:
        """A run may use several objects of a kind, as with two models: one of them must have the value."""
        setting, values = evidence
        agrees = any(_READINGS.get(setting, _plain)(request, value) for value in values)
        return Outcome(agrees, listed(dict.fromkeys(map(shown, values))) + " in force")

    def failures(self, request: Any, evidence: tuple[str, list[Any]]) -> Iterable[Failure]:
        other = _OTHER_REQUESTS.get(evidence[0], another)(request)
        if isinstance(request, dict) and _READINGS.get(evidence[0]) is _part:
            other = {key: another(value) for key, value in request.items()}
        yield Failure(f"a request for {shown(other)}", other, evidence)
