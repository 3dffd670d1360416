"""Files that hold tensors: safetensors, and what `torch.save` writes."""
