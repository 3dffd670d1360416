"""Trains a LoRA adapter on the prepared data."""

import datasets
import peft
import transformers

tokenizer = transformers.AutoTokenizer.from_pretrained("base")
base = transformers.AutoModelForCausalLM.from_pretrained("base")
trainer = transformers.Trainer(
    peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules="all-linear")),
    transformers.TrainingArguments(
        "adapter", learning_rate=0.01, max_steps=8, save_strategy="no", report_to="none"
    ),
    transformers.DataCollatorForSeq2Seq(tokenizer),
    datasets.load_from_disk("prepared"),
    processing_class=tokenizer,
)
trainer.train()
trainer.save_model()
