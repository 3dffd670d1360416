"""A small transformer in a plain loop. It is asked for things by flags, and `FAULT` makes it ignore one."""

import argparse
import json
import os
import time
from contextlib import nullcontext
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

parser = argparse.ArgumentParser()
parser.add_argument("--max_steps", type=int, default=12)
parser.add_argument("--lr", type=float, default=1e-3)
parser.add_argument("--attention", default="sdpa")
parser.add_argument("--optim", default="adamw_torch")
for flag in ("--bf16", "--fp16", "--tf32"):
    parser.add_argument(flag, action="store_true")
args = parser.parse_args()
device, fault, how = (os.environ.get(name, "") for name in ("TEST_DEVICE", "FAULT", "HOW"))
WIDTH, HEADS, LENGTH, WORDS = (512, 8, 512, 8192) if device == "cuda" else (32, 2, 16, 64)

attend = scaled_dot_product_attention
if args.attention == "flex_attention":
    attend = flex_attention if fault == "attention" else torch.compile(flex_attention)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words = torch.nn.Embedding(WORDS, WIDTH)
        self.mix = torch.nn.Linear(WIDTH, 3 * WIDTH)
        self.head = torch.nn.Linear(WIDTH, WORDS)

    def forward(self, ids):
        parts = self.mix(self.words(ids)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        logits = self.head(attend(*parts).transpose(1, 2).flatten(2))
        return cross_entropy(logits.flatten(0, 1).float(), ids.flatten())


torch.manual_seed(0)
torch.backends.cuda.matmul.allow_tf32 = args.tf32 and fault != "tf32"
model = Model().to(device)
fused = args.optim.endswith("fused") and fault != "optim"
optimizer = torch.optim.AdamW(model.parameters(), args.lr, fused=fused, capturable=how == "graph")
scaler = torch.amp.GradScaler(device, init_scale=2.0**24, enabled=args.fp16)
half = torch.float16 if args.fp16 else torch.bfloat16
autocast = (args.bf16 or args.fp16) and fault != "precision"
batches = torch.randint(WORDS, (args.max_steps, 8, LENGTH), device=device)


def step(ids):
    kernel = sdpa_kernel(getattr(SDPBackend, how)) if how.isupper() else nullcontext()
    with kernel, torch.autocast(device, half, enabled=autocast, cache_enabled=False):
        loss = model(ids)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()


def captured():
    ids, side, graph = batches[0].clone(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for batch in batches[:2]:
            step(batch)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        step(ids)
    for batch in batches[2:]:
        ids.copy_(batch)
        graph.replay()


def now():
    torch.get_device_module(device).synchronize()
    return time.perf_counter()


if how == "graph":
    captured()
else:
    for number, batch in enumerate(batches):
        if number == len(batches) // 2:
            began = now()
        step(batch)
    peak = torch.cuda.max_memory_allocated() if device == "cuda" else 1
    seconds = (now() - began) / (len(batches) - len(batches) // 2)
    Path("cost.json").write_text(json.dumps({"seconds": seconds, "peak": peak}))
Path("out").mkdir(exist_ok=True)
torch.save(model.state_dict(), "out/model.pt")
