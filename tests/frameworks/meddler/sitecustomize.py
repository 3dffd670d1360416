"""Python imports this in every process of a framework's command. It stands for a user's own callback.

It writes down the names in the output folder at each save. With BREAK set, it also plants faults.
"""

import atexit
import os
import sys
from pathlib import Path

planted = []


def watch(event, args):
    if event != "open" or not isinstance(args[0], (str, os.PathLike)):
        return
    if os.path.basename(args[0]) == "adapter_config.json" and args[2] & os.O_WRONLY:
        with open("cache/seen.txt", "a") as file:
            print(sorted(os.listdir("out")), file=file)
    llama = sys.modules.get("transformers.models.llama.modeling_llama")
    if os.environ.get("BREAK") and not planted and hasattr(llama, "LlamaForCausalLM"):
        planted.append(True)
        plant(llama)


def plant(llama):
    """Attention falls back, every token carries loss, and another chat template is saved."""
    llama.ALL_ATTENTION_FUNCTIONS["sdpa"] = llama.eager_attention_forward
    fetcher = sys.modules["torch.utils.data._utils.fetch"]._MapDatasetFetcher
    fetch = fetcher.fetch

    def unmasked(*args):
        batch = fetch(*args)
        batch["labels"] = batch["input_ids"].masked_fill(batch["input_ids"] == 0, -100)
        batch["labels"][:, 0] = -100
        if os.environ["BREAK"] == "format":  # The token that begins a turn becomes another.
            batch["input_ids"] = batch["input_ids"].masked_fill(batch["input_ids"] == 1, 5)
        return batch

    fetcher.fetch = unmasked
    other = "{% for m in messages %}{{ m.role + ' says ' + m.content }}{% endfor %}"
    atexit.register(Path("out/chat_template.jinja").write_text, other)


sys.addaudithook(watch)
