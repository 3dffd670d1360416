"""What must hold for any value, any document and any byte."""

import copy
import io
import json
import shutil
import sys

import jsonschema
import msgspec
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import asrun
from asrun_schema import published
from asrun_schema.codec import decode_manifest, encode
from asrun_schema.manifest import Field, Manifest, Source, Unpaired
from asrun_schema.nesting import DEEPEST, is_too_deep
from asrun_schema.values import Content, pack, unpack
from asrun_verify.record.evidence import Process
from asrun_verify.storage import tensor_bytes
from runs import ROOT, manifest

seeded = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
texts = st.text('a$\\"[]{}\n é😀', max_size=6) | st.sampled_from(["$float", "$$int", "$content"])
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts | st.builds(Content.of_text, texts),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=8,
)
ODD = [
    None,
    True,
    0,
    1,
    -1,
    2**53,
    10**400,
    0.5,
    -1e308,
    "",
    " ",
    "x",
    "0" * 64,
    [],
    [[]],
    ["x"],
    {},
    {"x": 1},
]
DROP = object()
HEALTHY = ROOT / "fixtures/healthy"


def strict(data):
    """As a reader with only doubles and no NaN would take it."""
    return json.loads(data, parse_constant=pytest.fail, parse_int=lambda text: int(float(text)))


@seeded
@given(values)
def test_a_value_survives_the_manifest(value):
    field = Field("x", pack(value), "declared", Source("here"), Unpaired())
    data = encode(Manifest("asrun-manifest", 1, "tests", [], [field]))
    assert repr(unpack(decode_manifest(data).fields[0].value)) == repr(value)
    assert repr(unpack(strict(data)["fields"][0]["value"])) == repr(value)
    assert encode(decode_manifest(data)) == data


@seeded
@given(st.lists(values, max_size=4), st.integers(1, 200))
def test_rows_survive_and_a_cut_loses_only_the_last(observed, cut):
    rows = [["header", 1, {"id": "a", "pid": 1, "started": 0}], ["site", 0, "x", "reported", "here"]]
    head, tail = (
        msgspec.json.Encoder().encode_lines(r) for r in (rows, [["o", 0, pack(v)] for v in observed])
    )
    process = Process(io.BytesIO(head + tail[:cut]))
    assert repr([seen.value for seen in process.seen.get("x", [])]) == repr(
        observed[: tail[:cut].count(b"\n")]
    )
    assert process.torn == (tail[:cut][-1:] not in b"\n")


def depth_of(value):
    items = value.values() if isinstance(value, dict) else value
    return 1 + max(map(depth_of, items), default=0) if isinstance(value, (list, dict)) else 0


@seeded
@given(values, st.integers(DEEPEST - 4, DEEPEST + 1))
def test_nesting_is_measured_as_a_parser_would(value, wraps):
    data = b"[" * wraps + msgspec.json.encode(pack(value)) + b"]" * wraps
    assert is_too_deep(data) == (wraps + depth_of(pack(value)) > DEEPEST)


def places(value, path=()):
    members = (
        value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    )
    return [path] * bool(path) + [place for key, item in members for place in places(item, (*path, key))]


def changed(document, data):
    """A copy with one member replaced or dropped."""
    inner = document = copy.deepcopy(document)
    *way, last = data.draw(st.sampled_from(places(document)))
    for key in way:
        inner = inner[key]
    inner[last] = data.draw(st.sampled_from([*ODD, DROP]))
    if inner[last] is DROP:
        del inner[last]
    return document


@pytest.fixture
def documents(out):
    asrun.annotate(out, field="rows", wrong="doubled", not_wrong="the rest", right={"rows": 6})
    rows = [json.loads(line) for path in sorted(HEALTHY.glob("provenance/*/*.jsonl")) for line in path.open()]
    return {
        "manifest": [json.loads((out / "provenance/manifest.json").read_text())],
        "note": [json.loads(path.read_text()) for path in out.parent.glob("out.notes/*/*.json")],
        "evidence": list({row[0]: row for row in rows}.values()),
    }


@pytest.mark.parametrize("kind", ["manifest", "evidence", "note"])
@settings(seeded, max_examples=300)
@given(st.data())
def test_the_schema_and_the_decoder_agree(documents, kind, data):
    document = changed(data.draw(st.sampled_from(documents[kind])), data)
    if str(10**400) in str(document):
        return  # JSON Schema has no largest number, and a double has.
    validator = jsonschema.Draft202012Validator(json.loads(published.path_of(kind).read_text()))
    try:
        decodes = bool(msgspec.convert(document, published.TYPES[kind]))
    except msgspec.ValidationError:
        decodes = False
    assert validator.is_valid(document) == decodes


@pytest.fixture
def healthy(here):
    return shutil.copytree(HEALTHY, here / "healthy")


def judged_with(path, content, judge):
    before = path.read_bytes()
    path.write_bytes(content)
    try:
        return judge()
    finally:
        path.write_bytes(before)


@settings(seeded, max_examples=150)
@given(st.data())
def test_a_flipped_byte_never_passes(out, healthy, data):
    folder = data.draw(st.sampled_from([out, healthy]))
    sealed = decode_manifest((folder / "provenance/manifest.json").read_bytes()).seal.files
    paths = [folder / file.path for file in sealed if file.role != "card"]
    path = paths[data.draw(st.integers(0, 999)) % len(paths)]
    content = bytearray(path.read_bytes())
    content[data.draw(st.integers(0, 10**6)) % len(content)] ^= data.draw(st.integers(1, 255))
    assert not judged_with(path, content, lambda: asrun.verify(folder)).ok


def test_no_byte_of_the_weights_goes_unchecked(out):
    path = out / "model.safetensors"
    for index in range(path.stat().st_size):
        content = bytearray(path.read_bytes())
        content[index] ^= 1
        assert judged_with(path, content, lambda: asrun.verify(out)).status == "fail"


@settings(seeded, max_examples=200)
@given(st.data())
def test_no_member_of_a_record_can_crash_the_verifier(healthy, data):
    path = data.draw(st.sampled_from(sorted(healthy.glob("provenance/**/*.json*"))))
    lines = path.read_text().splitlines() if path.suffix == ".jsonl" else [path.read_text()]
    index = data.draw(st.integers(0, min(len(lines), 20) - 1))
    lines[index] = json.dumps(changed(json.loads(lines[index]), data))
    style = data.draw(st.sampled_from(["text", "json", "markdown", "junit", "sarif"]))
    content = "\n".join([*lines, ""]).encode()
    result = judged_with(path, content, lambda: manifest("verify", healthy, "--all", "--format", style))
    assert "the verifier itself failed" not in result.output


@pytest.mark.parametrize("dtype", ["F64", "F32", "F16", "BF16", "I32"])
@pytest.mark.parametrize("has_numpy", [True, False])
@settings(seeded, max_examples=60)
@given(st.lists(st.floats(width=16) | st.sampled_from([0.0, -0.0, 1e-7, 1e-40, 65504.0, 3e38]), max_size=9))
def test_a_scan_sees_what_numpy_sees(dtype, has_numpy, numbers):
    with np.errstate(all="ignore"), pytest.MonkeyPatch.context() as patch:
        stored = seen = np.array(numbers).astype(
            {"BF16": "<f4", "I32": "<i4"}.get(dtype) or f"<f{int(dtype[1:]) // 8}"
        )
        if dtype == "BF16":
            stored = (seen.view("<u4") >> 16).astype("<u2")
            seen = (stored.astype("<u4") << 16).view("<f4")
        patch.setattr(tensor_bytes, "sys", sys if has_numpy else type("Bare", (), {"modules": {}}))
        found = tensor_bytes.finite_and_zero(dtype, memoryview(stored.tobytes()), is_little=True)
        assert found == (np.isfinite(seen).all(), (seen == 0).all())
