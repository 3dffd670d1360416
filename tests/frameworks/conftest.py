"""The frameworks' own commands, each from its environment in `FRAMEWORK_ENVS`, which `.ci/full` builds."""

import json
import os
import random
import shutil
from pathlib import Path

import pytest
import yaml

import asrun
from runs import call, errors, git, repository

OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_DATASETS_CACHE": "cache",
    "MODELSCOPE_CACHE": "cache",
    "DO_NOT_TRACK": "1",
    "AXOLOTL_DO_NOT_TRACK": "1",
    "WANDB_MODE": "disabled",
}
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
MEDDLER = str(Path(__file__).parent / "meddler")
ANIMALS = ["otter", "heron", "badger", "lynx", "marten", "plover", "newt", "stoat"]


def conversations(count):
    choose = random.Random(0)

    def exchange():
        animal, number = choose.choice(ANIMALS), choose.randrange(100)
        yield {"role": "user", "content": f"Which animal lives at number {number}?"}
        yield {"role": "assistant", "content": f"The {animal} lives there."}

    return [{"messages": [*exchange(), *exchange()]} for _ in range(count)]


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """Its tokenizer is byte-level, so it can spell any framework's template."""
    if "FRAMEWORK_ENVS" not in os.environ:
        pytest.skip("needs the frameworks, which `.ci/full frameworks` installs")
    import tokenizers
    import torch
    import transformers

    folder = tmp_path_factory.mktemp("chat_model")
    pieces = tokenizers.ByteLevelBPETokenizer()
    texts = [f"{turn['role']}\n{turn['content']}" for row in conversations(64) for turn in row["messages"]]
    pieces.train_from_iterator(texts, 340, special_tokens=["<pad>", "<|im_start|>", "<|im_end|>"])
    pieces.save(str(folder / "tokenizer.json"))
    special = {"pad_token": "<pad>", "eos_token": "<|im_end|>", "chat_template": CHATML}
    (folder / "tokenizer_config.json").write_text(
        json.dumps(special | {"tokenizer_class": "PreTrainedTokenizerFast"})
    )
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
    ids = {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": 2}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=pieces.get_vocab_size(), **sizes, **ids)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


class Project:
    """A checkout with a model, conversations, and one framework."""

    def __init__(self, folder, environment):
        self.folder, self.programs = folder, Path(os.environ["FRAMEWORK_ENVS"], environment, "bin")

    def run(self, command, config, recorded=True, **variables):
        shutil.rmtree("out", ignore_errors=True)
        Path("job.yaml").write_text(yaml.safe_dump(config))
        git(self.folder, "add", "-A")
        git(self.folder, "commit", "--allow-empty", "-qm", "job")
        recorder = ["manifest", "run", "--dir=out", "--"] if recorded else []
        path = {"PATH": f"{self.programs}{os.pathsep}{os.environ['PATH']}"}
        call(self.folder, *recorder, *command.split(), "job.yaml", env=OFFLINE | path | variables)
        return asrun.verify("out") if recorded else None

    def names_at_each_save(self, command, config, recorded):
        Path("cache").mkdir(exist_ok=True)
        Path("cache/seen.txt").write_text("")
        self.run(command, config | {"save_steps": 1}, recorded, PYTHONPATH=MEDDLER)
        return Path("cache/seen.txt").read_text().splitlines()

    def blamed_for_faults(self, command, config, kind="others"):
        """The fields that fail when attention falls back, the mask is lost and another template ships.

        With the kind `format`, the texts that are fed are not in the template's format either.
        """
        Path("cache").mkdir(exist_ok=True)
        return {name for _, name in errors(self.run(command, config, PYTHONPATH=MEDDLER, BREAK=kind))}

    def finished(self, **options):
        """The verdict on the last run's directory, had it been made without asrun."""
        shutil.rmtree("out/provenance", ignore_errors=True)
        return asrun.verify("out", **options)


@pytest.fixture
def project(chat_model, here, request):
    shutil.copytree(chat_model, "base")
    Path("data").mkdir()
    Path("data/chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in conversations(40)))
    repository(here)
    return Project(here, request.module.ENVIRONMENT)
