"""FSDP and tensor parallelism in a plain loop, on two CPU ranks."""

import pytest

pytest.importorskip("torch")

from pathlib import Path

import lab
import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper, offload_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FullyShardedDataParallel,
    MixedPrecisionPolicy,
    ShardingStrategy,
    fully_shard,
)
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import asrun
from runs import edit_manifest, errors, pairs, verdicts

CONFIG = {"lr": 0.01, "max_grad_norm": 0.05, "max_steps": 6, "weight_decay": 0.1}


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(20, 38), torch.nn.Tanh(), torch.nn.Linear(38, 7))


def second_fsdp(net):
    fully_shard(net, mesh=init_device_mesh("cpu", (2,)))
    return net


def checkpointed(net):
    net[0] = fully_shard(checkpoint_wrapper(net[0]), mesh=init_device_mesh("cpu", (2,)))
    return second_fsdp(net)


def first_fsdp(strategy=ShardingStrategy.FULL_SHARD, **options):
    return lambda net: FullyShardedDataParallel(
        net, device_id=torch.device("cpu"), sharding_strategy=strategy, **options
    )


def tensor_parallel(net):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    return parallelize_module(net, init_device_mesh("cpu", (2,)), plan)


def context_parallel(net):
    """The ranks hold the same weights, and work on the same examples."""
    init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "cp"))
    return net


def whole_state(net):
    if not isinstance(net, FullyShardedDataParallel):
        return {k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in net.state_dict().items()}
    flat = net._handle.flat_param  # torch's own gathering crashes on the CPU.
    parts = [torch.empty_like(flat._local_shard) for _ in range(2)]
    dist.all_gather(parts, flat._local_shard.detach())
    values = torch.cat(parts)[: sum(flat._numels_with_padding)].split(flat._numels_with_padding)
    kept = [each for each, is_padding in zip(values, flat._is_padding_mask, strict=True) if not is_padding]
    return {
        name: t.reshape(shape).clone() for name, t, shape in zip(flat._fqns, kept, flat._shapes, strict=True)
    }


def training(spread, own_examples=True, limit=0.05, ships=whole_state):
    def script():
        dist.init_process_group("gloo")
        net = spread(network())
        data = TensorDataset(torch.randn(96, 20), torch.randint(7, (96,)))
        optimizer = torch.optim.AdamW(net.parameters(), lr=0.01, weight_decay=0.1)
        batches = (
            DataLoader(data, 8, sampler=DistributedSampler(data)) if own_examples else DataLoader(data, 16)
        )
        for inputs, labels in batches:
            torch.nn.functional.cross_entropy(net(inputs), labels).backward()
            if hasattr(net, "clip_grad_norm_"):
                net.clip_grad_norm_(limit)
            else:
                torch.nn.utils.clip_grad_norm_(net.parameters(), limit)
            optimizer.step()
            optimizer.zero_grad()
        state = ships(net)
        if not dist.get_rank():
            Path("out").mkdir(exist_ok=True)
            torch.save(state, "out/model.pt")
        dist.barrier()

    return script


LAYOUTS = {
    "fsdp2": (training(second_fsdp), {"fsdp": True, "fsdp_config": {"version": 2}}),
    "fsdp1": (training(first_fsdp()), {"fsdp": "full_shard", "fsdp_config": {"version": 1}}),
    "fsdp1, original parameters": (training(first_fsdp(use_orig_params=True)), {"fsdp": True}),
    "tensor parallel": (training(tensor_parallel, own_examples=False), {}),
    "context parallel": (training(context_parallel, own_examples=False), {}),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_sharded_run_is_confirmed_and_unharmed(bench, name):
    script, keys = LAYOUTS[name]
    assert lab.forked(script, ranks=2) == [0, 0]
    plain = Path("out/model.pt").read_bytes()

    report = lab.record(script, CONFIG | keys, ranks=2)

    wanted = [*CONFIG, *keys, "weights"]
    assert {name: verdicts(report)[name] for name in wanted} == dict.fromkeys(wanted, "confirmed")
    assert report.status == "pass"
    assert Path("out/model.pt").read_bytes() == plain


@pytest.mark.parametrize(
    ("script", "keys", "blamed"),
    [
        (training(second_fsdp, limit=0.1), {}, ("clipping", "max_grad_norm")),
        (training(second_fsdp, ships=lambda _: network().state_dict()), {}, ("saved_is_live", "weights")),
        (training(torch.nn.parallel.DistributedDataParallel), {"fsdp": True}, ("sharding", "fsdp")),
        (training(second_fsdp), {"fsdp_config": {"version": 1}}, ("sharding", "fsdp_config")),
        (training(second_fsdp, own_examples=False), {}, ("ranks_disjoint", "train_data")),
    ],
    ids=["another limit", "ships the start", "not sharded", "another version", "the same examples"],
)
def test_a_fault_under_sharding_is_found(bench, script, keys, blamed):
    found = errors(lab.record(script, CONFIG | keys, ranks=2))
    assert [each for each in found if each[1] != "world_size"] == [blamed]


def test_the_weights_are_not_confirmed_from_one_ranks_part(bench):
    lab.record(training(second_fsdp), CONFIG, ranks=2)

    def drop_a_rank(document):
        launch = document["launches"][0]
        launch["evidence"] = [path for path in launch["evidence"] if "/r1-" not in path]

    edit_manifest("out", drop_a_rank)
    report = asrun.verify("out")
    assert (
        pairs(report, "weights")["saved_is_live"]
        == pairs(report, "max_grad_norm")["clipping"]
        == "unobserved"
    )


def test_fsdp_may_checkpoint_the_layers_itself(bench):
    keys = {"gradient_checkpointing": False, "fsdp_config": {"version": 2, "activation_checkpointing": True}}
    report = lab.record(training(checkpointed), CONFIG | keys, ranks=2)
    assert (errors(report), verdicts(report)["fsdp_config"]) == ([], "confirmed")


def offloading(net):
    net[0] = offload_wrapper(net[0])
    fully_shard(net, mesh=init_device_mesh("cpu", (2,)), offload_policy=CPUOffloadPolicy(pin_memory=False))
    return net


@pytest.mark.parametrize(
    ("spread", "verdict"),
    [(offloading, "unobserved"), (second_fsdp, "contradicted"), (first_fsdp(), "contradicted")],
    ids=["set up", "left out", "left out of FSDP 1"],
)
def test_offloading_is_never_confirmed_on_a_cpu(bench, spread, verdict):
    keys = {"fsdp": True, "fsdp_config": {"cpu_offload": True, "activation_checkpointing_offload": True}}
    found = verdicts(lab.record(training(spread), CONFIG | keys, ranks=2))
    assert (found["fsdp"], found["fsdp_config"]) == ("unobserved", verdict)


@pytest.mark.parametrize(("gathered", "verdict"), [(torch.bfloat16, "confirmed"), (None, "contradicted")])
def test_float32_master_weights_that_are_gathered_in_the_configured_dtype(bench, gathered, verdict):
    def script():
        net, data = lab.model(dtype=torch.bfloat16).float(), lab.rows()
        run = lab.trainer(net, data, max_steps=2)
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        fully_shard(net, mesh=init_device_mesh("cpu", (1,)), mp_policy=MixedPrecisionPolicy(gathered))
        run.train()

    assert verdicts(lab.record(script))["dtype"] == verdict
