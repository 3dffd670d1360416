"""Merges the adapter into its base."""

import peft
import transformers

base = transformers.AutoModelForCausalLM.from_pretrained("base")
peft.PeftModel.from_pretrained(base, "adapter").merge_and_unload().save_pretrained("merged")
transformers.AutoTokenizer.from_pretrained("adapter").save_pretrained("merged")
