"""A producer that follows docs/reference/format.md, and uses nothing of asrun."""

import hashlib
import json
import re

import pytest

import asrun
from runs import ROOT, verdicts


@pytest.mark.parametrize(("rate", "verdict"), [("0.001", "confirmed"), ("0.002", "contradicted")])
def test_the_pages_own_examples_make_a_run(here, rate, verdict):
    document, rows = re.findall(
        r"```json\n(.*?)```", (ROOT / "docs/reference/format.md").read_text("utf-8"), re.DOTALL
    )
    contents = {"b": b"weights", "a": b"", "provenance/a1/p0.jsonl": rows.replace("0.001", rate).encode()}
    files = []
    for path, data in contents.items():
        (here / "out" / path).parent.mkdir(parents=True, exist_ok=True)
        (here / "out" / path).write_bytes(data)
        role = {"role": "evidence"} if "/" in path else {}
        files.append({"path": path, "size": len(data), "sha256": hashlib.sha256(data).hexdigest(), **role})
    listing = "".join(f"{file['sha256']}  {file['path']}\0" for file in (files[1], files[0]))
    seal = {
        "algorithm": "sha256",
        "artifact_id": hashlib.sha256(listing.encode()).hexdigest(),
        "sealed": 0,
        "files": files,
    }
    (here / "out/provenance/manifest.json").write_text(json.dumps(json.loads(document) | {"seal": seal}))
    report = asrun.verify("out")
    assert verdicts(report)["lr"] == verdict
    assert [finding.code for finding in report.findings] == ["close"] * (verdict == "contradicted")
