"""The training data, and how it is loaded."""

from asrun_verify.settings.comparisons import always, has_options, other_options, switched_off
from asrun_verify.settings.row import UNSET, InUse, Setting

ROWS = [
    Setting(
        "train_data",
        aliases="train_file train_path train_data_path train_dataset data_path data_file dataset_path",
        live=[
            "file_read",
            "reshuffled",
            "ranks_disjoint",
            "resume_continues",
            "packing",
            "rows_kept",
            "cache_fresh",
        ],
        shapes_cache=True,
    ),
    Setting(
        "data_dir",
        aliases="data_root dataroot dataset_dir train_data_dir instance_data_dir",
        loose_aliases="data",
        live=["file_read"],
    ),
    Setting(
        "save_path",
        aliases="save_file save_to output_file out_file",
        loose_aliases="save",
        live=["file_read"],
    ),
    Setting("dataset_text_field", live=["in_force"], defaults=["text", None], script_may_apply=True),
    Setting(
        "dataset_kwargs",
        live=["in_force"],
        in_use=InUse(matches=has_options, other=other_options),
        defaults=UNSET,
    ),
    Setting(
        "dataset_num_proc",
        aliases="preprocessing_num_workers dataset_processes num_proc",
        live=["encode_workers"],
        defaults=UNSET,
        script_may_apply=True,
    ),
    Setting("remove_unused_columns", live=["in_force"], rewritten=switched_off),
    Setting("label_names", live=["in_force"], defaults=UNSET),
    Setting("shuffle", live=["reshuffled"]),
    Setting("shuffle_dataset", live=["in_force"], defaults=UNSET),
    Setting("train_sampling_strategy", live=["in_force"], defaults=["random"]),
    Setting("group_by_length", live=["in_force"], defaults=UNSET),
    Setting("length_column_name", live=["in_force"]),
    Setting("seed", aliases="random_seed manual_seed manualseed", live=["seed_in_force"], defaults=[42]),
    Setting("data_seed", live=["data_seed"], defaults=UNSET),
    Setting(
        "dataloader_num_workers",
        aliases="num_workers loader_workers",
        loose_aliases="workers n_workers data_workers",
        live=["loader_workers"],
        defaults=UNSET,
        script_may_apply=True,
    ),
    Setting("minibatch_size", aliases="mini_batch_size", live=["model_batch"]),
    Setting(
        "test_batch_size",
        aliases="validation_batch_size valid_batch_size",
        live=["in_force"],
        in_use=InUse(may_differ=always),
    ),
    Setting("dataloader_drop_last", aliases="drop_last", live=["last_batch"], defaults=UNSET),
    Setting("dataloader_persistent_workers", aliases="persistent_workers", live=["in_force"], defaults=UNSET),
    Setting("dataloader_in_order", live=["in_force"]),
    Setting("reload_dataloaders_every_n_epochs", live=["in_force"], in_use=InUse(may_differ=always)),
]
