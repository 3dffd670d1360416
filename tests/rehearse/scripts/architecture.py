"""Trains a tiny model of one of transformers' architectures with Trainer, on random data."""

import sys

import torch
import transformers

kind, task, *options = sys.argv[1:]
torch.manual_seed(0)
WORDS = 96
SIZES = {
    "vocab_size": WORDS,
    **dict.fromkeys(["hidden_size", "d_model", "n_embd", "dim", "embedding_size", "word_embed_proj_dim"], 32),
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"], 48),
    **dict.fromkeys(["d_ff", "ffn_dim", "hidden_dim", "encoder_ffn_dim", "decoder_ffn_dim"], 48),
    **dict.fromkeys(["num_hidden_layers", "encoder_layers", "decoder_layers", "num_decoder_layers"], 2),
    **dict.fromkeys(["num_attention_heads", "encoder_attention_heads", "decoder_attention_heads"], 4),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    "num_key_value_heads": 2,
    "head_dim": 8,
    "d_kv": 8,
    "num_experts_per_tok": 2,
    "rotary_dim": 4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
    "image_size": 16,
    "patch_size": 4,
    "sliding_window": 6,
}
CLASSES = {
    "causal": transformers.AutoModelForCausalLM,
    "masked": transformers.AutoModelForMaskedLM,
    "sequence": transformers.AutoModelForSequenceClassification,
    "seq2seq": transformers.AutoModelForSeq2SeqLM,
    "image": transformers.AutoModelForImageClassification,
}
usual = transformers.AutoConfig.for_model(kind)
names = {name: usual.attribute_map.get(name, name) for name in SIZES}
given = {own: SIZES[name] for name, own in names.items() if own in vars(usual) or name.endswith("_token_id")}
if kind == "resnet":
    given = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
model = CLASSES[task].from_config(transformers.AutoConfig.for_model(kind, **given))


def example():
    ids = torch.randint(4, WORDS, (int(torch.randint(8, 20, ())),))
    if task == "image":
        return {"pixel_values": torch.randn(3, 16, 16), "labels": ids[0] % 2}
    labels = {"causal": ids, "seq2seq": ids.flip(0)[:7], "sequence": ids[0] % 2}.get(task)
    if task == "masked":
        is_hidden = torch.arange(len(ids)) % 4 == 1
        ids, labels = ids.masked_fill(is_hidden, 3), ids.masked_fill(~is_hidden, -100)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}


def collate(rows):
    def padded(name):
        column = [row[name] for row in rows]
        if column[0].ndim != 1:
            return torch.stack(column)
        return torch.nn.utils.rnn.pad_sequence(column, True, -100 if name == "labels" else 0)

    return {name: padded(name) for name in rows[0]}


arguments = transformers.TrainingArguments(
    "out",
    max_steps=8,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    gradient_checkpointing="checkpointed" in options,
    bf16="bf16" in options,
    learning_rate=1e-3,
    use_cpu=True,
    report_to="none",
)
train, held_out = [example() for _ in range(64)], [example() for _ in range(8)]
transformers.Trainer(model, arguments, collate, train, held_out).train()
