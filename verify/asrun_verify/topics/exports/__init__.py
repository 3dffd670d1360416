"""The steps around a training: preparing data, merging, converting."""

IDS = {
    "inputs": "input_read prepared_stamp weights_copied",
    "casts": "weights_kept",
    "merge": "merge_equal merge_base",
    "gguf_tensors": "gguf_tensors",
    "gguf_types": "gguf_quantization gguf_tensor_type",
    "gguf": "gguf_template gguf_end_tokens",
    "setup": "config_kept vocabulary_kept tokenization_kept end_tokens_kept template_kept",
}
