"""Imports Unsloth's GPU code on a machine with no GPU, with plain torch in place of its Triton kernels.

Its loaders, rewritten trainers, LoRA autograd functions, fused loss, checkpointing and merging are its own.
Nothing is compiled, and attention is SDPA.
"""

import os
import sys
from importlib import import_module
from unittest import mock

_NO_DEVICE = {"UNSLOTH_ALLOW_CPU": "1", "TRITON_INTERPRET": "1"}
_NO_COMPILER = {"UNSLOTH_COMPILE_DISABLE": "1", "TORCHDYNAMO_DISABLE": "1"}
_LONGEST = 256


def import_unsloth():
    os.environ.update(_NO_DEVICE | _NO_COMPILER)
    import_module("unsloth")
    with mock.patch.dict(os.environ, UNSLOTH_ALLOW_CPU="0"):  # Unsloth rewrites TRL only beside a GPU.
        import_module("unsloth.models.rl").PatchFastRL(FastLanguageModel=_llama().FastLlamaModel)
        import_module("unsloth.trainer")._patch_trl_trainer()
    _describe_the_device()
    _replace_the_kernels()


def _llama():
    return import_module("unsloth.models.llama")


def _describe_the_device():
    import torch

    answers = {
        "synchronize": None,
        "empty_cache": None,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "get_device_capability": (8, 0),
        "get_device_name": "none",
    }
    vars(torch.cuda).update({name: _answering(answer) for name, answer in answers.items()})
    device = {
        "ALLOW_BITSANDBYTES": True,
        "SUPPORTS_BFLOAT16": True,
        "DEVICE_TYPE_TORCH": "cpu",
        "is_bfloat16_supported": _answering(True),
        "get_current_device": _answering("cpu"),
        "get_device_stats": _answering(("none. ", "", 16.0)),
        "clean_gpu_cache": _answering(None),
    }
    for name, module in list(sys.modules.items()):
        if name.startswith("unsloth"):
            vars(module).update({key: value for key, value in device.items() if key in vars(module)})


def _answering(answer):
    return lambda *_, **__: answer


def _replace_the_kernels():
    import bitsandbytes
    import torch
    from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

    def rotations(cache, *_, **__):
        phases = (torch.arange(_LONGEST)[:, None] * cache._unsloth_recompute_inv_freq()).repeat(1, 2)
        return phases.cos().bfloat16(), phases.sin().bfloat16()

    def rotate(q, k, cos, sin, places=None, *_, **__):
        places = (torch.arange(q.shape[2]) if places is None else places).view(-1, q.shape[2])
        return apply_rotary_pos_emb(q, k, cos[places], sin[places])

    def normalise(layer, hidden, *_, **__):
        scale = hidden.float().pow(2).mean(-1, keepdim=True).add(layer.variance_epsilon).rsqrt()
        return (hidden * scale * layer.weight).to(hidden.dtype)

    def gated(gate, up, *_, **__):
        return gate * gate.sigmoid() * up

    def gated_backward(incoming, gate, up, *_, **__):
        output, pull_back = torch.func.vjp(gated, gate, up)
        of_gate, of_up = pull_back(incoming)
        return output, of_up, of_gate

    def decode(packed, state=None, *_, **__):
        if state is not None and len(packed) == 1:
            return decode(packed.t(), state).t()
        return packed if state is None else bitsandbytes.functional.dequantize_4bit(packed, state)

    llama, lora = _llama(), import_module("unsloth.kernels.fast_lora")
    llama._PerDeviceRopeCache.get_cached = rotations
    llama._PerDeviceRopeCache.extend_rope_embedding = _answering(None)
    vars(llama).update(fast_rope_embedding=rotate, fast_rms_layernorm=normalise)
    vars(lora).update(swiglu_fg_kernel=gated, swiglu_DWf_DW_dfg_kernel=gated_backward)
    import_module("unsloth.kernels.utils")._fast_dequantize_bnb = decode
