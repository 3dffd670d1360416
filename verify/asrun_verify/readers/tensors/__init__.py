"""Reads files that hold tensors: safetensors, GGUF, and what `torch.save` writes."""
