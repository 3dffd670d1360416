"""Names by which a check tells what its own key is about, or notices another key that bears on it."""

from asrun_verify.values.patterns import Pattern

ABOUT_RATE_DROPS = Pattern(r"(^|[._])(lr|sched)|milestones|decay_epochs")
"""A key whose factor or interval is that of the learning rate."""

ABOUT_THE_RATE = Pattern(r"(^|[._])(lr|sched)")
"""A key whose warmup is that of the learning rate."""

_RATE = r"(lr|learning_rate)"
SCALES_THE_RATE = Pattern(
    rf"(\w+_)?(scaled?_(\w+_)?{_RATE}|{_RATE}_(\w+_)?(auto)?scal(e|ing))(_\w+|\.enabled?)?"
    rf"|{_RATE}_mult(iplier)?|(use_)?(linear|sqrt)_scaling(_rule)?"
)
"""A key that scales the learning rate, as a switch or as a factor."""
RATE_OF_A_PART = Pattern(
    rf"^(?!.*(min|end|final|warm|init|start))(.*[._])?({_RATE}|llrd|layer\w*decay)($|[._])"
)
"""A key that may give a part of the model a learning rate of its own, or a factor for it."""
SWITCHES_SCALING = Pattern(rf"scale_{_RATE}")
"""Such a key for which 1 means on."""
REFERENCE_BATCH = Pattern(r"(\w+_)?(base|ref(erence)?|nominal)_batch_?size|lr_base_size")
"""The batch size that a learning rate is stated for."""
SCALES_BY_RANKS = Pattern(r"world|gpu|device|rank|node|process")

BATCH_NORM_PART = Pattern(r"(backbone_)?(bn|batch_?norm)(_\w+)?|(running|norm)_stat")
"""The part that a freeze names, if that is batch normalisation."""
THAWS = Pattern(r"unfreez|unfrozen|thaw|free?ze\w*_(epoch|step|iter|until|update)|trainable|unlocked")
"""A key that may let a frozen part train after all."""
FREEZES = Pattern(r"freeze|frozen")

SHORTENS_THE_RUN = Pattern(
    r"patience|early_stop|dry_run|fast_dev_run|start_(epoch|step|iter)|time_limit|max_time"
)

RESUMES = Pattern(r"(^|[._])resume($|_from|_path|_c)")
STARTS_AFRESH = Pattern(
    r"(reset|fresh|new|reinit|no_(load|resume|restore))_opt|(^|[._])fine_?tune(_from\w*)?$"
)
"""A key that asks for trained weights with a new optimizer."""

LENGTHENS_THE_RUN = Pattern(r"(cooldown|extra|pretrain|finetune)_epochs")

SPLITS_A_BATCH = Pattern(r"mini_?batch|micro_?batch|chunk|rollout")
PER_DEVICE = Pattern(r"device|micro")
"""A batch size that is that of one forward pass on one device."""
NAMES_A_DEVICE = Pattern(r"device")
"""A batch size that says outright that it is one device's."""

OF_THE_LOADER = Pattern(r"loader")
"""A number of workers that is the DataLoader's, and not that of the encoding."""

SWITCHES_QLORA = Pattern(r"qlora")

ZERO_STAGE = Pattern(r"(.*\.)?((ds|deepspeed|zero|zero_optimization)[_.])*stage")
"""A script's own key for the ZeRO stage."""
