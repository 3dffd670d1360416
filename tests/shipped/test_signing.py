import base64
import json
import shutil

import pytest

import asrun
from shipped.saved_runs import codes, manifest, recorded, unrecorded, weights


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out/logs").mkdir(parents=True)
    (tmp_path / "out/logs/train.log").write_text("step 1\n")
    return recorded(tmp_path / "out")


@pytest.fixture
def official():
    """The `model_signing` command, in this process: it takes seconds to import."""
    from click.testing import CliRunner

    main = pytest.importorskip("model_signing._cli").main
    return lambda *args: CliRunner().invoke(main, [str(arg) for arg in args]).exit_code


def sign(path, private, *more):
    signature = private.with_suffix(".sig")
    result = manifest("sign", path, "--key", private, "--signature", signature, *more)
    assert result.exit_code == 0, result.output
    return signature


@pytest.mark.parametrize("curve", ["SECP256R1", "SECP384R1", "SECP521R1"])
@pytest.mark.parametrize("part", ["", "model.safetensors"])
def test_the_official_tool_accepts_our_signature_until_a_file_changes(out, make_keys, official, curve, part):
    (out / "__pycache__").mkdir()
    (out / "__pycache__/x.pyc").write_text("x")
    private, public = make_keys(curve=curve)
    args = ["verify", "key", out / part, "--signature", sign(out / part, private), "--public_key", public]
    assert official(*args) == 0
    (out / "model.safetensors").write_bytes(weights(1))
    assert official(*args) == 1


@pytest.mark.parametrize("inside", [False, True])
def test_we_accept_the_official_signature_until_a_file_changes(out, make_keys, official, inside):
    (out / ".cache").mkdir()
    (out / ".cache/state").write_text("x")
    (private, public), signature = make_keys(), (out if inside else out.parent) / "model.sig"
    assert official("sign", "key", out, "--signature", signature, "--private_key", private) == 0
    report = asrun.verify(out, signature=signature, public_key=public)
    assert report.ok and report.signed_by
    (out / ".cache/state").write_text("y")
    assert codes(asrun.verify(out, signature=signature, public_key=public)) == ["bad-signature"]


@pytest.mark.parametrize("algorithm", ["sha256", "blake2"])
def test_the_official_sharded_recipes_are_checked_too(tmp_path, make_keys, algorithm):
    library = pytest.importorskip("model_signing")
    out, (private, public) = unrecorded(tmp_path / "out"), make_keys()
    hashing = library.hashing.Config().use_shard_serialization(hashing_algorithm=algorithm, shard_size=20)
    signer = library.signing.Config().use_elliptic_key_signer(private_key=private).set_hashing_config(hashing)
    signer.sign(out, signature := tmp_path / "model.sig")
    assert asrun.verify(out, signature=signature, public_key=public).signed_by
    with open(out / "model.safetensors", "ab") as file:
        file.write(b"x")
    assert "bad-signature" in codes(asrun.verify(out, signature=signature, public_key=public))


def test_the_official_tool_accepts_a_notes_signature(out, make_keys, official):
    private, public = make_keys()
    note = asrun.annotate(out, field="rows", wrong="w", not_wrong="n", key=private)
    file = next(out.parent.rglob(f"{note}.json"))
    assert (
        official("verify", "key", file, "--signature", file.with_suffix(".sig"), "--public_key", public) == 0
    )


def append(path):
    with open(path, "a") as file:
        file.write("\n")


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda out: append(out / "logs/train.log"), "changed: logs/train.log"),
        (lambda out: append(out / "provenance/manifest.json"), "changed: provenance/manifest.json"),
        (lambda out: append(out / "extra.txt"), "not signed: extra.txt"),
        (lambda out: (out / "config.json").unlink(), "missing: config.json"),
    ],
)
def test_a_signature_is_stricter_than_a_seal(out, make_keys, change, said):
    private, public = make_keys()
    args = ["verify", out, "--signature", sign(out, private), "--public-key", public]
    assert manifest(*args).exit_code == 0
    change(out)
    result = manifest(*args)
    assert (result.exit_code, said in result.stdout) == (1, True)


def test_a_log_that_grew_before_the_signing_is_signed_whole(out, make_keys):
    append(out / "logs/train.log")
    private, public = make_keys()
    assert asrun.verify(out, signature=sign(out, private), public_key=public).ok


def test_ignored_files_may_go_and_are_named_while_they_stay(out, make_keys):
    unrecorded(out / "checkpoint-1")
    private, public = make_keys()
    options = {"signature": sign(out, private, "--ignore", "checkpoint-1"), "public_key": public}
    assert "not-signed" in codes(asrun.verify(out, **options), "warning")
    shutil.rmtree(out / "checkpoint-1")
    assert asrun.verify(out, **options).ok


def test_another_key_and_an_altered_payload_fail(out, make_keys):
    (private, public), (_, other) = make_keys(), make_keys("other")
    signature = sign(out, private)
    assert codes(asrun.verify(out, signature=signature, public_key=other)) == ["bad-signature"]
    bundle = json.loads(signature.read_text())
    payload = base64.b64decode(bundle["dsseEnvelope"]["payload"]) + b" "
    bundle["dsseEnvelope"]["payload"] = base64.b64encode(payload).decode()
    signature.write_text(json.dumps(bundle))
    assert codes(asrun.verify(out, signature=signature, public_key=public)) == ["bad-signature"]


def test_what_cannot_be_checked_is_not_judged(out, make_keys, monkeypatch):
    private, public = make_keys(password=b"open sesame")
    assert "ASRUN_KEY_PASSWORD" in manifest("sign", out, "--key", private, "--signature", "x").output
    monkeypatch.setenv("ASRUN_KEY_PASSWORD", "open sesame")
    signature = sign(out, private)
    for options in (
        {"signature": signature},
        {"signature": public, "public_key": public},
        {"signature": signature, "public_key": private},
        {"signature": signature, "public_key": public, "quick": True},
    ):
        assert codes(asrun.verify(out, **options)) == ["cannot-judge"]
