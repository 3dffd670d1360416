"""How long a run is, and how much goes into a step."""

from asrun_verify.settings.comparisons import always, switched_off, switched_on, when_not_positive
from asrun_verify.settings.row import UNSET, InUse, Setting, use

ROWS = [
    Setting("do_train", live=[use("in_force", of="trained")], rewritten=switched_on),
    Setting(
        "max_steps",
        aliases="""max_train_steps training_steps num_training_steps train_steps max_iters
        num_train_steps max_updates""",
        loose_aliases="total_steps steps",
        live=["step_count"],
        saved=["steps_done"],
        rewritten=when_not_positive,
        defaults=[-1],
    ),
    Setting(
        "num_train_epochs",
        aliases="epochs num_epochs n_epochs max_epochs max_epoch n_epoch nepoch num_epoch train_epochs",
        live=["epoch_count"],
        saved=["epochs_done"],
        defaults=[3],
        check_default=True,
    ),
    Setting(
        "limit_train_batches",
        live=[use("in_force", of="train_batches")],
        in_use=InUse(matches=lambda configured, count: count == configured, may_differ=always),
    ),
    Setting(
        "per_device_train_batch_size",
        aliases="micro_batch_size per_device_batch_size per_gpu_train_batch_size batch_size_per_gpu",
        loose_aliases="batch_size train_batch_size",
        live=["batch_size", "model_batch"],
        saved=["rows_per_step", "trainers_batch"],
        defaults=[8],
        check_default=True,
        script_may_apply=True,
        memory="grows",
    ),
    Setting(
        "total_train_batch_size",
        aliases="global_batch_size effective_batch_size",
        live=[use("batch_size", total=True), "model_batch"],
        saved=["rows_per_step"],
    ),
    Setting("auto_find_batch_size", defaults=UNSET),
    Setting(
        "gradient_accumulation_steps",
        aliases="""grad_accum grad_accum_steps accumulation_steps accumulate_grad_batches
        accum_iter accum_steps grad_accumulation_steps gradient_accumulation""",
        live=["accumulation", "loss_weight"],
        saved=["rows_per_step"],
        defaults=[1],
        check_default=True,
    ),
    Setting("average_tokens_across_devices", live=["token_weight"], rewritten=switched_off),
    Setting(
        "resume_from_checkpoint", live=["state_kept", "resume_continues"], rewritten=always, defaults=UNSET
    ),
    Setting("ignore_data_skip", live=["data_skip"], defaults=UNSET),
]
