"""A small network under FSDP on one rank. It is asked to offload, and `FAULT` makes it ignore a part."""

import json
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper, offload_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffload,
    CPUOffloadPolicy,
    FullyShardedDataParallel,
    OffloadPolicy,
    fully_shard,
)

config = json.loads(Path("run.json").read_text())
options, device, fault = config["fsdp_config"], os.environ["TEST_DEVICE"], os.environ["FAULT"]
offloads = options["cpu_offload"] and fault != "parameters"
backend = "cuda:nccl,cpu:gloo" if device == "cuda" else "gloo"
dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)

torch.manual_seed(0)
model = nn.Sequential(nn.Sequential(nn.Linear(32, 64), nn.Tanh()), nn.Linear(64, 4))
if options["activation_checkpointing_offload"] and fault != "activations":
    model[0] = offload_wrapper(checkpoint_wrapper(model[0]))
if options["version"] == 2:
    policy = CPUOffloadPolicy(pin_memory=device == "cuda") if offloads else OffloadPolicy()
    fully_shard(model, mesh=init_device_mesh(device, (1,)), offload_policy=policy)
else:
    place = torch.device("cuda", 0) if device == "cuda" else torch.device("cpu")
    model = FullyShardedDataParallel(model, device_id=place, cpu_offload=CPUOffload(offloads))

optimizer = torch.optim.AdamW(model.parameters(), config["lr"])
for _ in range(6):
    inputs, labels = torch.randn(8, 32, device=device), torch.randint(4, (8,), device=device)
    nn.functional.cross_entropy(model(inputs), labels).backward()
    optimizer.step()
    optimizer.zero_grad()

state = {k: v.to_local() if hasattr(v, "to_local") else v for k, v in model.state_dict().items()}
Path("out").mkdir(exist_ok=True)
torch.save({name: tensor.cpu().clone() for name, tensor in state.items()}, "out/model.pt")
dist.destroy_process_group()
