"""Which figures of a run a change in a key may explain, for comparing two runs."""

import re

from asrun_verify.values.patterns import Pattern

_AMOUNT = r"batch|accum|ranks|world|epoch|max_steps|num_steps|\bsteps|data|rows|samples|pack|length|seq_len"
_PRECISION = r"dtype|bf16|fp16|tf32|precision|quant|[48]bit"
_TRAINED = r"model|lora|peft|adapter|target_modules|modules_to_save|freez|frozen|trainable|layers|hidden"
_RATE = r"learning_rate|(?<![a-z])lr(?![a-z])|sched|warmup"
CAUSES = {
    kind: Pattern(pattern, re.IGNORECASE)
    for kind, pattern in {
        "step times": "attn|attention|compile|checkpointing|accum|ranks|world|device|use_cpu|liger|deepspeed"
        rf"|fsdp|offload|threads|optim(izer)?(?![.\w])|{_PRECISION}|{_TRAINED}",
        "loss tokens": f"mask|only_loss|template|tokeniz|model|seed|shuffle|trunc|collat|{_AMOUNT}",
        "learning rates": f"{_RATE}|fp16|resume|{_AMOUNT}",
        "weight movement": f"{_RATE}|optim|decay|{_PRECISION}|{_TRAINED}|{_AMOUNT}",
    }.items()
}
"""By kind of figure: the names of the settings whose change would explain a change in it."""
BETWEEN_SETTINGS = {"warmup_possible": Pattern(f"sched|{_AMOUNT}", re.IGNORECASE)}
"""By the id of a check that holds one setting against others: the names of those others."""
