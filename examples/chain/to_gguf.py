"""Writes a Llama model as a GGUF file. It stands in for llama.cpp's converter, and writes only what is
checked."""

import argparse
import json
from pathlib import Path

import gguf
from safetensors.numpy import load_file


def paired(matrix, heads):
    """llama.cpp rotates neighbouring rows of a head together, where transformers rotates its two halves."""
    return matrix.reshape(heads, 2, -1, matrix.shape[-1]).swapaxes(1, 2).reshape(matrix.shape)


def convert(model, outfile, outtype, change=lambda tensors, values: None):
    config = json.loads((model / "config.json").read_text())
    layers, heads, shared_heads = (
        config[f"num_{key}"] for key in ("hidden_layers", "attention_heads", "key_value_heads")
    )
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    tensors = {
        names.get_name(name, [".weight"]): t for name, t in load_file(model / "model.safetensors").items()
    }
    for layer in range(layers):
        for name, count in (
            (f"blk.{layer}.attn_q.weight", heads),
            (f"blk.{layer}.attn_k.weight", shared_heads),
        ):
            tensors[name] = paired(tensors[name], count)
    special = gguf.SpecialVocab(model)
    values = {"template": special.chat_template, "end": special.special_token_ids["eos"]}
    change(tensors, values)
    outfile.parent.mkdir(exist_ok=True)
    writer = gguf.GGUFWriter(outfile, "llama")
    writer.add_block_count(layers)
    writer.add_embedding_length(config["hidden_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(shared_heads)
    writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])
    writer.add_chat_template(values["template"])
    writer.add_eos_token_id(values["end"])
    for name, tensor in tensors.items():
        kind = gguf.GGMLQuantizationType[outtype.upper() if tensor.ndim > 1 else "F32"]
        writer.add_tensor(name, gguf.quantize(tensor, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--outfile", type=Path, required=True)
    parser.add_argument("--outtype", default="f16")
    convert(**vars(parser.parse_args()))
