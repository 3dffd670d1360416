"""The compute checks on hand-made observations: each judges its counterfactual as it does the real thing."""

import msgspec
import pytest

from asrun_schema.evidence import Site, Stamp
from asrun_schema.manifest import Field, Source, Unpaired
from asrun_schema.probe_evidence.compute import Dropout, Graph
from asrun_verify.context.sources import LaunchContext
from asrun_verify.judging.judge import judge_pair
from asrun_verify.record.evidence import LaunchRecord, Seen
from asrun_verify.topics.compute.dropout import DropoutActive
from asrun_verify.topics.compute.kernels import Compiled, FunctionRan, Recomputed
from asrun_verify.topics.compute.precision import Autocast


def judged(check, setting, value, evidence):
    record, site = LaunchRecord([], world_size=0), Site(0, evidence.name, "probe", "backward")
    record.seen[evidence.name] = [Seen(msgspec.to_builtins(evidence), site, Stamp("here", 1, 0.0), None, 1)]
    field = Field(setting, value, "captured", Source("config"), Unpaired(), setting)
    return judge_pair(check, field, LaunchContext([field], None, record))


def graph(*kernels, matmuls=None, functions=()):
    return Graph(dict.fromkeys(kernels, 2), {"float32": 4} if matmuls is None else matmuls, [], [*functions])


@pytest.mark.parametrize(
    ("value", "kernels", "verdict"),
    [
        (True, ["sdpa", "recomputed"], "confirmed"),
        (True, ["sdpa", "recomputed", "rerun"], "confirmed"),
        (True, ["rerun"], "confirmed"),
        (True, ["sdpa", "rerun"], "inert"),
        (True, ["sdpa"], "contradicted"),
        (False, ["sdpa", "rerun"], "confirmed"),
        (False, ["sdpa", "reentrant"], "contradicted"),
    ],
)
def test_a_tiled_loss_is_no_proof_of_checkpointing(value, kernels, verdict):
    assert judged(Recomputed(), "gradient_checkpointing", value, graph(*kernels)).verdict == verdict


@pytest.mark.parametrize(
    ("value", "seen", "verdict"),
    [
        (True, graph("compiled", matmuls={}), "confirmed"),
        (True, graph("compiled"), "unobserved"),
        (True, graph("sdpa"), "contradicted"),
        (False, graph("compiled"), "confirmed"),
        ("max-autotune", graph("compiled", matmuls={}), "unobserved"),
    ],
)
def test_compilation(value, seen, verdict):
    assert judged(Compiled(), "torch_compile", value, seen).verdict == verdict


@pytest.mark.parametrize(
    ("value", "function", "verdict"),
    [(True, "LigerRope", "confirmed"), (True, "Other", "contradicted"), (False, "Other", "confirmed")],
)
def test_a_fused_kernel(value, function, verdict):
    seen = graph("sdpa", functions=[function])
    assert judged(FunctionRan("Liger"), "use_liger_kernel", value, seen).verdict == verdict


@pytest.mark.parametrize(
    ("value", "matmuls", "verdict"),
    [
        (True, {"bfloat16": 1, "float32": 4}, "confirmed"),
        (True, {"bfloat16": 1, "float32": 5}, "contradicted"),
        (False, {"float32": 5}, "confirmed"),
        (False, {"bfloat16": 5}, "unobserved"),
    ],
)
def test_the_precision_is_that_of_a_fifth_of_the_products(value, matmuls, verdict):
    assert judged(Autocast(), "bf16", value, graph(matmuls=matmuls)).verdict == verdict


def test_a_dropout_of_zero_says_nothing_of_the_mode():
    pair = judged(DropoutActive(), "dropout", 0.0, Dropout({"model": [0.0]}, passes=6, active=0))
    assert (pair.verdict, pair.observed) == ("confirmed", "dropout of 0")
