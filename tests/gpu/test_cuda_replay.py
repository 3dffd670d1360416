"""The reference of a model that trained on CUDA, and its replay there."""

import json
import sys

import pytest

from runs import MANIFEST, ROOT, call

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
SCRIPT = """
import datasets, peft, tiny, trl
tiny.make_model("base")
adapter = peft.LoraConfig(r=4, lora_alpha=16, target_modules="all-linear") if {lora} else None
arguments = trl.SFTConfig("out", max_steps=8, learning_rate=2e-2, bf16=True, report_to="none")
rows = datasets.Dataset.from_list(tiny.chats())
trainer = trl.SFTTrainer("base", arguments, train_dataset=rows, peft_config=adapter)
trainer.train()
trainer.save_model()
"""


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_a_model_that_trained_on_a_gpu_replays(here, lora):
    (here / "train.py").write_text(SCRIPT.format(lora=lora))
    call(here, *MANIFEST, "run", "--", sys.executable, "train.py", env={"PYTHONPATH": str(ROOT / "examples")})
    report = json.loads(call(here, *MANIFEST, "replay", "out", "--format=json").stdout)
    assert [field["verdict"] for field in report["fields"]] == ["confirmed"] * 3
