"""What the name of a flag says of the file or the arguments that follow it."""

import re

from asrun_verify.values.patterns import Pattern

_CONFIG = r"(cfg|conf|configs?|configuration|recipe|settings|hyp|h?params|args)"
NAMES_A_CONFIG = Pattern(rf"(?:(\w+?)_)??{_CONFIG}(_(file|path|ya?ml|json|toml))?s?", re.IGNORECASE)
"""A flag that names a config. Its first group is the part of the run that the config is for."""
CONFIG_IN_A_PATH = Pattern(rf"(?<![a-z]){_CONFIG}(?![a-z])", re.IGNORECASE)
NAMES_DATA = Pattern(
    r"(.*[._])?(out(put)?|save|log|results?|metrics|report|vocab|labels?|ann(otations?)?|prompts?|tokenizer)(_.*)?"
)
"""A flag whose file is data or a result, though it has the format of a config."""
THE_WHOLE_RUN = Pattern(r"base|defaults?|exp|extra|main|overrides?|file|ya?ml|json|toml")
"""A part that stands for the whole run, as in `--base_config`."""
ANOTHER_PART = Pattern(
    r"eval|test|val|infer|generat|sampl|teacher|pretrain|reward|ref|critic|disc|vae|coder|lora|peft|adapter"
    r"|quant|resume|ckpt|checkpoint|init|aug|sweep|env"
)
"""A part that is not the training, as in `--eval_config`."""

HOLDS_OVERRIDES = Pattern(r"(\w+_)?(opts|overrides?)|(cfg_|config_)?(options|set)")
"""A flag that collects overrides of the config."""

NAMES_THE_OUTPUT = Pattern(r"(?i)(?<![a-z])(o|out|output|save)(dir)?(?![a-z])")
"""A flag that names the run's output folder."""
