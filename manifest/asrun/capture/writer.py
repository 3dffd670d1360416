"""Writes everything that was configured, when a training starts."""

from typing import Any

from asrun.capture import requests
from asrun.instrument.evidence import guarded
from asrun.instrument.probe import Probe
from asrun.instrument.session import SESSION
from asrun.recorder.setting_request import request
from asrun_schema.probe_evidence.base import REQUESTS
from asrun_schema.probe_evidence.weights import BaseMatch

_ALWAYS_CHECKED = (
    "tokenizer",
    "eos_token",
    "bos_token",
    "pad_token",
    "dropout",
    "gradient_accumulation_steps",
    "lr_scheduler_type",
)


class RequestWriter(Probe):
    """Adds each adapter's settings of the model, and those that are always checked, and writes them all."""

    evidence = (REQUESTS,)

    def on_start(self, model: Any) -> None:
        training = self.training
        for framework in SESSION.frameworks:
            if framework.model_requests:
                with guarded(BaseMatch):
                    training.requests += framework.model_requests(training, model)
        if (world_size := training.log.stamp.world_size) > 1:
            training.requests.append(request("world_size", world_size, "the launcher", "default"))
        training.requests += map(requests.by_default, _ALWAYS_CHECKED)
        requests.write(training.requests)
