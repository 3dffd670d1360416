"""Describes a run as an in-toto statement with SLSA provenance."""

import time
from collections.abc import Iterator
from typing import Any

from asrun_schema.manifest import MANIFEST_PATH, Manifest, Seal
from asrun_schema.values import Content, unpack
from asrun_verify.verdicts import Results, StepReport

BUILD_TYPE = "urn:asrun:training-run:1"


def statement(
    report: Results, shipped: Seal, manifest: Manifest | None, builder: str | None
) -> dict[str, Any]:
    """Make the statement for a verified run.

    `shipped` holds the digests as they were just read. `report` must list every field.
    """
    stated = [field for field in report.fields if field.asked is not None]
    definition = {
        "buildType": BUILD_TYPE,
        "externalParameters": {
            "command": report.launches[-1].identity.command if report.launches else [],
            "settings": {field.name: field.asked for field in stated if field.origin != "default"},
        },
        "internalParameters": {
            "defaults": {field.name: field.asked for field in stated if field.origin == "default"},
            "libraries": report.launches[-1].identity.libraries if report.launches else {},
        },
        "resolvedDependencies": list(_dependencies(report)),
    }
    details = {
        "builder": {"id": builder or f"urn:asrun:{report.mode}"},
        "metadata": _metadata(report, manifest),
        "byproducts": list(_byproducts(report, shipped)),
    }
    return {
        "_type": "https://in-toto.io/Statement/v1",
        "subject": [{"name": file.path, "digest": {"sha256": file.sha256}} for file in shipped.files],
        "predicateType": "https://slsa.dev/provenance/v1",
        "predicate": {"buildDefinition": definition, "runDetails": details},
    }


def _dependencies(report: Results) -> Iterator[dict[str, Any]]:
    for code in {launch.identity.code.commit: launch.identity.code for launch in report.launches}.values():
        if code.commit:
            yield {"name": "code", "digest": {"gitCommit": code.commit}, "annotations": {"state": code.state}}
    for step in report.chain:
        if step.place == "own":
            yield from ({"name": name, "digest": {"sha256": digest}} for name, digest in step.inputs.items())
        elif step.place == "earlier":
            yield _step(step)
    for field in report.fields:
        if isinstance(content := unpack(field.asked), Content):
            yield {"name": field.name, "digest": {"sha256": content.sha256}}


def _step(step: StepReport) -> dict[str, Any]:
    about: dict[str, Any] = {
        "step": step.kind,
        "manifest": step.id,
        "parents": step.parents,
        "command": step.command,
    }
    about |= {"inputs": step.inputs, "errors": step.errors, "notRecomputed": step.not_recomputed}
    return {"name": step.name, "digest": {"sha256": step.artifact_id or step.id}, "annotations": about}


def _metadata(report: Results, manifest: Manifest | None) -> dict[str, str]:
    if not (report.launches and manifest and manifest.seal):
        return {}
    return {
        "invocationId": report.launches[-1].id,
        "startedOn": timestamp(report.launches[0].identity.started),
        "finishedOn": timestamp(manifest.seal.sealed),
    }


def timestamp(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(min(max(seconds, 0), 2**37)))


def _byproducts(report: Results, shipped: Seal) -> Iterator[dict[str, Any]]:
    if report.manifest_digest:
        yield {"name": MANIFEST_PATH, "digest": {"sha256": report.manifest_digest}}
    yield from (_step(step) for step in report.chain if step.place == "later")
    verdicts = {
        field.name: field.verdict
        for field in report.fields
        if field.origin != "default" or field.verdict in ("confirmed", "contradicted")
    }
    notes = {entry.id: entry.state for entry in report.notes}
    yield {
        "name": "asrun-verdict",
        "digest": {"sha256": shipped.artifact_id},
        "annotations": {"status": report.status, "mode": report.mode, "verdicts": verdicts, "notes": notes},
    }
