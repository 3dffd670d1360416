import hashlib
import json

import pytest

import asrun
from shipped.saved_runs import manifest, recorded, unrecorded, weights


def test_the_statement_is_valid_slsa_provenance(tmp_path):
    pytest.importorskip("in_toto_attestation")
    from google.protobuf.json_format import MessageToDict, Parse, ParseDict
    from in_toto_attestation.predicates.provenance.v1.provenance_pb2 import Provenance
    from in_toto_attestation.v1 import statement, statement_pb2

    out = recorded(tmp_path / "out", run_seed=2**63 + 1, limit=float("inf"))
    parsed = Parse(manifest("export", out).stdout, statement_pb2.Statement())
    statement.Statement.copy_from_pb(parsed).validate()
    provenance = ParseDict(MessageToDict(parsed.predicate), Provenance())
    subjects = {subject.name: subject.digest["sha256"] for subject in parsed.subject}
    assert subjects["model.safetensors"] == hashlib.sha256(weights(0)).hexdigest()
    assert provenance.build_definition.resolved_dependencies[0].digest["gitCommit"] == "c" * 40
    assert provenance.build_definition.external_parameters["settings"]["run_seed"]["$int"] == str(2**63 + 1)
    assert provenance.run_details.byproducts[-1].annotations["status"] == "pass"


def test_the_signed_statement_is_a_dsse_envelope(tmp_path, make_keys):
    dsse = pytest.importorskip("securesystemslib.dsse")
    from cryptography.hazmat.primitives.serialization import load_pem_public_key
    from securesystemslib.signer import SSlibKey

    private, public = make_keys()
    document = json.loads(manifest("export", unrecorded(tmp_path / "out"), "--key", private).stdout)
    key = SSlibKey.from_crypto(load_pem_public_key(public.read_bytes()), document["signatures"][0]["keyid"])
    envelope = dsse.Envelope.from_dict(document)
    assert envelope.verify([key], 1)
    assert (
        json.loads(envelope.payload)["predicate"]["runDetails"]["builder"]["id"] == "urn:asrun:reconstructed"
    )


@pytest.mark.parametrize("style", ["in-toto", "model-card"])
def test_nothing_is_exported_for_files_that_the_run_did_not_make(tmp_path, style):
    (recorded(tmp_path / "out") / "model.safetensors").write_bytes(weights(1))
    result = manifest("export", tmp_path / "out", "--format", style)
    assert (result.exit_code, result.stdout) == (2, "")


def test_the_card_tells_of_failures_and_can_be_added_to_the_directory(tmp_path):
    out = recorded(tmp_path / "out")
    card = manifest("export", out, "--format", "model-card").stdout
    (out / "README.md").write_text(card)
    assert str(tmp_path) not in card
    assert asrun.verify(out, expect=card.split("--expect ")[1].split()[0]).ok
    asrun.annotate(out, field="rows", wrong="miscounted", not_wrong="the mask")
    card = manifest("export", out, "--format", "model-card").stdout
    assert "**fail**" in card and "| `rows` | **contradicted** |" in card
