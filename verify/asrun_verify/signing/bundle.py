"""Makes and opens OpenSSF Model Signing bundles: a Sigstore bundle around a DSSE envelope around an in-toto
statement.
"""

import base64
import hashlib
import os
from pathlib import Path
from typing import Any

import msgspec

from asrun_verify.errors import CannotJudge, Unreadable

try:
    from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec
except ImportError:
    raise CannotJudge("signatures need the cryptography package: install asrun's `sign` extra") from None

MEDIA_TYPE = "application/vnd.dev.sigstore.bundle.v0.3+json"
PAYLOAD_TYPE = "application/vnd.in-toto+json"
STATEMENT_TYPE = "https://in-toto.io/Statement/v1"
PREDICATE_TYPE = "https://model_signing/signature/v1.0"
PASSWORD_VARIABLE = "ASRUN_KEY_PASSWORD"
ONLY_FILE = "."
"""The name of the resource when the model is a single file."""
_HASHES = {"secp256r1": hashes.SHA256(), "secp384r1": hashes.SHA384(), "secp521r1": hashes.SHA512()}


class Resource(msgspec.Struct):
    name: str
    algorithm: str
    digest: str


class Recipe(msgspec.Struct, omit_defaults=True):
    method: str
    hash_type: str
    allow_symlinks: bool
    ignore_paths: list[str] = []
    shard_size: float | None = None


class Predicate(msgspec.Struct):
    serialization: Recipe
    resources: list[Resource]


class _Subject(msgspec.Struct):
    name: str
    digest: dict[str, str]


class _Statement(msgspec.Struct, rename={"kind": "_type", "predicate_type": "predicateType"}):
    kind: str
    subject: list[_Subject]
    predicate_type: str
    predicate: dict[str, Any]


class _Signature(msgspec.Struct):
    sig: bytes


class _Envelope(msgspec.Struct, rename="camel"):
    payload: bytes
    payload_type: str
    signatures: list[_Signature]


class _Bundle(msgspec.Struct, rename="camel"):
    media_type: str
    verification_material: dict[str, Any]
    dsse_envelope: _Envelope


def private_key(path: str | os.PathLike[str]) -> ec.EllipticCurvePrivateKey:
    password = os.environ.get(PASSWORD_VARIABLE, "").encode() or None
    data = _read_key(path)
    try:
        key = serialization.load_pem_private_key(data, password if b"ENCRYPTED" in data else None)
    except TypeError:
        raise CannotJudge(f"{path}: the key is encrypted; put its password in {PASSWORD_VARIABLE}") from None
    except (ValueError, UnsupportedAlgorithm):
        raise CannotJudge(f"{path}: not a private key in PEM, or the wrong password") from None
    if not isinstance(key, ec.EllipticCurvePrivateKey) or key.curve.name not in _HASHES:
        raise _wrong_kind(path)
    return key


def public_key(path: str | os.PathLike[str]) -> ec.EllipticCurvePublicKey:
    try:
        key = serialization.load_pem_public_key(_read_key(path))
    except (ValueError, UnsupportedAlgorithm):
        raise CannotJudge(f"{path}: not a public key in PEM") from None
    if not isinstance(key, ec.EllipticCurvePublicKey) or key.curve.name not in _HASHES:
        raise _wrong_kind(path)
    return key


def _read_key(path: str | os.PathLike[str]) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise CannotJudge(f"{path}: {error.strerror}") from None


def _wrong_kind(path: str | os.PathLike[str]) -> CannotJudge:
    return CannotJudge(f"{path}: model signatures take an elliptic-curve key on P-256, P-384 or P-521")


def key_id(key: ec.EllipticCurvePublicKey) -> str:
    pem = key.public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
    return hashlib.sha256(pem).hexdigest()


def _signed_bytes(payload: bytes) -> bytes:
    return b"DSSEv1 %d %b %d %b" % (len(PAYLOAD_TYPE), PAYLOAD_TYPE.encode(), len(payload), payload)


def _root_digest(resources: list[Resource]) -> dict[str, str]:
    return {"sha256": hashlib.sha256(b"".join(bytes.fromhex(r.digest) for r in resources)).hexdigest()}


def envelope(payload: bytes, key: ec.EllipticCurvePrivateKey) -> dict[str, Any]:
    """Sign an in-toto statement in a DSSE envelope."""
    signature = key.sign(_signed_bytes(payload), ec.ECDSA(_HASHES[key.curve.name]))
    return {
        "payload": base64.b64encode(payload).decode(),
        "payloadType": PAYLOAD_TYPE,
        "signatures": [{"sig": base64.b64encode(signature).decode(), "keyid": key_id(key.public_key())}],
    }


def make_bundle(
    name: str, digests: dict[str, str], ignored: list[str], links: bool, key: ec.EllipticCurvePrivateKey
) -> bytes:
    """Sign a model's files. `digests` holds each file's SHA-256, by path."""
    paths = sorted(digests, key=lambda path: path.split("/"))
    resources = [Resource(path, "sha256", digests[path]) for path in paths]
    predicate = msgspec.to_builtins(Predicate(Recipe("files", "sha256", links, ignored), resources))
    subject = _Subject(name, _root_digest(resources))
    statement = _Statement(STATEMENT_TYPE, [subject], PREDICATE_TYPE, predicate)
    bundle = {
        "mediaType": MEDIA_TYPE,
        "verificationMaterial": {"publicKey": {"hint": key_id(key.public_key())}, "tlogEntries": []},
        "dsseEnvelope": envelope(msgspec.json.encode(statement), key),
    }
    return msgspec.json.encode(bundle) + b"\n"


def open_bundle(data: bytes, key: ec.EllipticCurvePublicKey) -> Predicate | None:
    """Return what the key signed; None if it did not sign this. Raises `Unreadable` for what is no such
    bundle.
    """
    try:
        bundle = msgspec.json.decode(data, type=_Bundle)
        signed = bundle.dsse_envelope
        if (bundle.media_type, signed.payload_type) != (MEDIA_TYPE, PAYLOAD_TYPE):
            raise ValueError(f"its types are {bundle.media_type} and {signed.payload_type}")
        if not any(_holds(key, signature.sig, signed.payload) for signature in signed.signatures):
            return None
        return _predicate(msgspec.json.decode(signed.payload, type=_Statement))
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise Unreadable(f"not a model signing bundle: {error}") from None


def _holds(key: ec.EllipticCurvePublicKey, signature: bytes, payload: bytes) -> bool:
    try:
        key.verify(signature, _signed_bytes(payload), ec.ECDSA(_HASHES[key.curve.name]))
    except InvalidSignature:
        return False
    return True


def _predicate(statement: _Statement) -> Predicate:
    if (statement.kind, statement.predicate_type) != (STATEMENT_TYPE, PREDICATE_TYPE):
        raise ValueError(f"it signs a statement of the type {statement.predicate_type}")
    predicate = msgspec.convert(statement.predicate, Predicate)
    if [subject.digest for subject in statement.subject] != [_root_digest(predicate.resources)]:
        raise ValueError("its root digest does not follow from its files")
    return predicate
