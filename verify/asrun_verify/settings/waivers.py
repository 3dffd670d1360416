"""Built-in waivers. Only a setting that can change neither the weights nor a reported number has one."""

import re

_REASONS = {
    "a label or a destination of logs; the training never reads it": (
        r"run_name|project|project_name|exp(eriment)?_name|task_name|tags|_?notes|_comments?|description|report_to|use_wandb"
        r"|(wandb|trackio|mlflow|comet|swanlab|tensorboard|neptune)([_.].*)?|logging_dir|log_dir|plot_loss"
        r"|experiment|expname|tracker_project_name|log_wandb|logdir|track|logger\..*"
        r"|peft_version|peft_type|auto_mapping|transformers_version"
    ),
    "changes only what is printed": (
        r"debug|disable_tqdm|log_level(_replica)?|log_on_each_node|skip_memory_metrics|verbose|quiet"
        r"|enable_progress_bar|enable_model_summary|logger|log_interval|print_(freq|every|config)"
        r"|callbacks\.\w*(progress_bar|model_summary)\..*"
    ),
    "says where the files go, not what is in them": (
        r"output_dir|out_dir|save_dir|default_root_dir|overwrite_output_dir|cache_dir|push_to_hub(_\w+)?|hub_\w+"
        r"|output|outdir|outf|work_dir|(checkpoint|ckpt|results?)_dir|dirpath|save_on_each_node|save_safetensors|local_files_only"
    ),
    "a credential; it grants access, and is not recorded": r"(use_auth_|hf_)?token",
    "says which checkpoints are kept; the saved model is checked separately": (
        r"save_(strategy|steps|total_limit|only_model)|saves_per_epoch|enable_jit_checkpoint|enable_checkpointing"
        r"|checkpoint_hist|checkpoints_total_limit|checkpointing_steps|always_save_checkpoint|save_(top_k|last)"
    ),
    "changes speed or memory, and no value that is computed": (
        r"(dataloader_)?(pin_mem(ory)?|prefetch_factor|multiprocessing_context)|torch_empty_cache_steps"
        r"|eval_accumulation_steps|ddp_(timeout|bucket_cap_mb)|low_cpu_mem_usage|use_cache|activation_offloading"
        r"|runtime_config"
    ),
    "a trial of the validation loop before the training, whose results are dropped": r"num_sanity_val_steps",
    "tells Hydra how to run the job or to build an object": r"hydra[./].*|_(partial|convert|recursive)_",
    "it names another config, whose keys are fields": r"_base_|_BASE_|defaults",
    "set by the launcher, to tell a process which one it is": r"local_rank",
}
_PATTERNS = [(re.compile(rf"(?:.*\.)?(?:{pattern})"), reason) for reason, pattern in _REASONS.items()]


def waiver_of(name: str) -> str | None:
    return next((reason for pattern, reason in _PATTERNS if pattern.fullmatch(name)), None)
