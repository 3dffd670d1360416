"""Merges the adapter into its base, in float32 so that a small update is not rounded away."""

import peft
import transformers

model = peft.AutoPeftModelForCausalLM.from_pretrained("adapter", dtype="float32")
model.merge_and_unload().save_pretrained("merged")
transformers.AutoTokenizer.from_pretrained("adapter").save_pretrained("merged")
