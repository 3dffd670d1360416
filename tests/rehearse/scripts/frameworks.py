"""Trains a tiny Llama under a framework. Each word after the framework's name changes something."""

import random
import sys

import datasets
import tokenizers
import torch
import transformers

framework, *options = sys.argv[1:]
has = options.__contains__
random.seed(0)
torch.manual_seed(0)
WORDS = ["<pad>", "<end>", *(f"w{number}" for number in range(78))]
core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<pad>"))
core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<end>")
sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
config = transformers.LlamaConfig(
    vocab_size=len(WORDS), pad_token_id=0, eos_token_id=1, bos_token_id=None, **sizes
)
model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa")
if has("sees_ahead"):
    model.model.layers[1].mlp.register_forward_hook(
        lambda _, given, output: output + 0.1 * given[0].roll(-1, 1)
    )
COMMON = {"output_dir": "out", "max_steps": 6, "use_cpu": True, "report_to": "none", "bf16": has("bf16")}
COMMON |= {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "learning_rate": 1e-3}


def text():
    return " ".join(random.choices(WORDS[2:], k=random.randint(4, 12))) + " "


def rows(*columns):
    return datasets.Dataset.from_list([{name: text() for name in columns} for _ in range(160)])


def sft():
    import peft
    import trl

    arguments = trl.SFTConfig(packing=has("packing"), max_length=48, **COMMON)
    lora = peft.LoraConfig(r=2, lora_dropout=0.1, target_modules="all-linear") if has("lora") else None
    data = rows("prompt", "completion")
    trainer = trl.SFTTrainer(
        model, arguments, train_dataset=data, processing_class=tokenizer, peft_config=lora
    )
    collator = trainer.data_collator

    def collate(examples):
        batch = collator(examples)
        if has("shifted_twice"):
            batch["labels"] = torch.nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=-100)
        return batch | (
            {"attention_mask": torch.ones_like(batch["input_ids"])} if has("mask_of_ones") else {}
        )

    trainer.data_collator = collate
    trainer.train()


def dpo():
    import copy

    import trl

    data = rows("prompt", "chosen", "rejected")
    arguments = trl.DPOConfig(**COMMON)
    trl.DPOTrainer(
        model, copy.deepcopy(model), arguments, train_dataset=data, processing_class=tokenizer
    ).train()


def lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = model.train()

        def training_step(self, batch, _):
            loss = self.net(
                **batch, labels=batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
            ).loss
            if has("last_logits"):
                logits = self.net(**batch, logits_to_keep=6).logits[:, :-1]
                labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)[:, -5:]
                loss = torch.nn.functional.cross_entropy(logits.mT, labels)
            self.log("loss", loss, sync_dist=True)
            return loss

        def validation_step(self, batch, _):
            return self.net(**batch).logits

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=1e-3)

    def loader(**more):
        def collate(texts):
            return dict(
                tokenizer(
                    texts,
                    padding=True,
                    padding_side="left" if has("left") else "right",
                    return_tensors="pt",
                    return_token_type_ids=False,
                )
            )

        return torch.utils.data.DataLoader([text() for _ in range(64)], 4, collate_fn=collate, **more)

    devices = {"devices": 2, "strategy": "ddp"} if has("two_devices") else {}
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=2, logger=False, default_root_dir="out", **devices
    )
    trainer.fit(Module(), loader(shuffle=True), loader())


def fabric():
    import lightning

    fabric = lightning.Fabric(accelerator="cpu")
    net, optimizer = fabric.setup(model.train(), torch.optim.AdamW(model.parameters(), lr=1e-3))
    for ids in fabric.setup_dataloaders(torch.utils.data.DataLoader(torch.randint(2, 80, (32, 12)), 4)):
        fabric.backward(net(ids, labels=ids).loss)
        optimizer.step()
        optimizer.zero_grad()


{"sft": sft, "dpo": dpo, "lightning": lightning, "fabric": fabric}[framework]()
