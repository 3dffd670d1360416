"""Writes a Llama model as a GGUF file. It stands in for llama.cpp's converter, and writes only what is
checked."""

import argparse
import json
from pathlib import Path

import gguf
from safetensors.numpy import load_file


def convert(model, outfile, outtype, change=lambda tensors, values: None):
    layers = json.loads((model / "config.json").read_text())["num_hidden_layers"]
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    tensors = {
        names.get_name(name, [".weight"]): t for name, t in load_file(model / "model.safetensors").items()
    }
    special = gguf.SpecialVocab(model)
    values = {"template": special.chat_template, "end": special.special_token_ids["eos"]}
    change(tensors, values)
    outfile.parent.mkdir(exist_ok=True)
    writer = gguf.GGUFWriter(outfile, "llama")
    writer.add_block_count(layers)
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
