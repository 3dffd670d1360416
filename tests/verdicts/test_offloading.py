"""The offloading that a config asks for, against the layouts that a run on accelerators records."""

import msgspec
import pytest

from asrun_schema.evidence import Site, Stamp
from asrun_schema.manifest import Field, Source, Unpaired
from asrun_schema.probe_evidence.shards import Layout, Offload
from asrun_verify.context.sources import LaunchContext
from asrun_verify.judging.judge import judge_pair
from asrun_verify.record.evidence import LaunchRecord, Seen
from asrun_verify.topics.compute.sharding import Sharding

ALL, NONE, CPU = Offload(4, 4), Offload(0, 4), {"device": "cpu"}


def verdict(setting, value, engine, **seen):
    layout = Layout(engine, 0, 2, 0.5, 0.5, True, offloaded=seen.pop("offloaded", None), offloads=seen)
    record, site = LaunchRecord([], world_size=0), Site(0, Layout.name, "probe", "the engine")
    record.seen[Layout.name] = [Seen(msgspec.to_builtins(layout), site, Stamp("here", 1, 0.0), None, 1)]
    field = Field(setting, value, "captured", Source("config"), Unpaired(), setting)
    check = Sharding(of=setting.removesuffix("_config"))
    return judge_pair(check, field, LaunchContext([field], None, record)).verdict


@pytest.mark.parametrize(
    ("zero", "seen", "expected"),
    [
        (
            {"offload_optimizer": CPU, "offload_param": CPU},
            {"optimizer": ALL, "parameters": ALL},
            "confirmed",
        ),
        ({"offload_optimizer": CPU, "offload_param": CPU}, {"optimizer": ALL}, "unobserved"),
        ({"offload_param": CPU}, {"optimizer": ALL, "parameters": NONE}, "contradicted"),
        ({"offload_optimizer": CPU}, {"optimizer": Offload(2, 4)}, "contradicted"),
        ({"offload_optimizer": CPU | {"ratio": 0.3}}, {"optimizer": Offload(2, 4)}, "confirmed"),
        ({"offload_optimizer": CPU | {"ratio": 0.3}}, {"optimizer": Offload(1, 1)}, "confirmed"),
        ({"offload_optimizer": CPU | {"ratio": 0.3}}, {"optimizer": ALL}, "unobserved"),
        ({"offload_optimizer": CPU | {"ratio": 0.3}}, {"optimizer": NONE}, "contradicted"),
        ({"offload_optimizer": {"device": "nvme"}}, {"optimizer": ALL}, "unobserved"),
        ({"offload_optimizer": {"device": "none"}}, {"optimizer": ALL}, "contradicted"),
        ({"offload_optimizer": {"device": "none"}}, {}, "confirmed"),
        ({"cpu_offload": True}, {"optimizer": NONE}, "contradicted"),
        ({"offload_optimizer": CPU}, {"offloaded": True}, "confirmed"),
        ({"offload_optimizer": CPU}, {"offloaded": False}, "contradicted"),
        ({"offload_optimizer": CPU | {"ratio": 0.3}}, {"offloaded": False}, "unobserved"),
    ],
)
def test_deepspeed(zero, seen, expected):
    assert verdict("deepspeed", {"zero_optimization": {"stage": 3} | zero}, "deepspeed", **seen) == expected


@pytest.mark.parametrize(
    ("setting", "value", "seen", "expected"),
    [
        ("fsdp", "full_shard offload", {"parameters": ALL, "optimizer": ALL}, "confirmed"),
        ("fsdp", ["full_shard", "offload"], {"parameters": NONE, "optimizer": NONE}, "contradicted"),
        ("fsdp_config", {"fsdp_offload_params": True}, {}, "unobserved"),
        ("fsdp_config", {"activation_checkpointing_offload": True}, {"activations": ALL}, "confirmed"),
        ("fsdp_config", {"activation_checkpointing_offload": True}, {"activations": NONE}, "contradicted"),
    ],
)
def test_fsdp(setting, value, seen, expected):
    assert verdict(setting, value, "fsdp2", **seen) == expected
