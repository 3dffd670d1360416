"""Compares a GGUF file, in every element, with the model that it was made from.

| Part | Job |
|---|---|
| `stored.py` | Decodes a GGUF file's tensors |
| `originals.py` | Lists the source's tensors as a converter sees them, with llama.cpp's names |
| `layouts.py` | Lists the ways in which a converter may arrange a tensor to get a given shape |
| `matching.py` | Finds, by content, what each tensor of the file was made from |
| `distances.py` | Measures a tensor against its source, and against that source's base |
| `limits.py` | Says how far each quantised type moves values |
| `comparing.py` | Does all this for one file, and returns the evidence |
"""
