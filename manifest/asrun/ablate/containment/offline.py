"""Tells trackers and hubs to stay idle, so that a script which uses them runs without a network."""

import functools
from types import ModuleType
from typing import Any

from asrun.recorder import imports

ENVIRONMENT = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "NEPTUNE_MODE": "debug",
    "COMET_START_ONLINE": "0",
    "CLEARML_OFFLINE_MODE": "1",
    "MLFLOW_TRACKING_URI": "sqlite:///mlflow.db",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
}


def install() -> None:
    imports.after_import("transformers.trainer", _quiet_trainer)
    imports.after_import("transformers.utils.hub", _quiet_mixin)
    imports.after_import("huggingface_hub.hf_api", _quiet_hub)


def _nothing(*_: Any, **__: Any) -> None:
    return None


def _quiet_trainer(module: ModuleType) -> None:
    start = module.Trainer.__init__

    @functools.wraps(start)
    def start_offline(trainer: Any, *args: Any, **options: Any) -> None:
        if given := options.get("args", args[1] if len(args) > 1 else None):
            given.push_to_hub, given.report_to = False, []
        start(trainer, *args, **options)

    module.Trainer.__init__, module.Trainer.push_to_hub = start_offline, _nothing


def _quiet_mixin(module: ModuleType) -> None:
    module.PushToHubMixin.push_to_hub = functools.wraps(module.PushToHubMixin.push_to_hub)(
        lambda *_, **__: None
    )


def _quiet_hub(module: ModuleType) -> None:
    def create_repo(repo_id: str, **_: Any) -> Any:
        return module.RepoUrl(f"{module.constants.ENDPOINT}/{repo_id if '/' in repo_id else f'a/{repo_id}'}")

    for name in ("upload_file", "upload_folder", "upload_large_folder", "create_commit"):
        vars(module)[name] = _nothing
        setattr(module.HfApi, name, _nothing)
    vars(module)["create_repo"], module.HfApi.create_repo = create_repo, staticmethod(create_repo)
