"""Copies records into the `ancestors/` folder of another."""

import hashlib
from collections.abc import Collection
from pathlib import Path

import msgspec

from asrun.recorder.atomic import write_whole
from asrun_schema.codec import encode
from asrun_schema.manifest import ANCESTORS, MANIFEST_PATH, PROVENANCE, Manifest
from asrun_verify.storage.tree import Tree


def copy_record(
    tree: Tree, manifest: Manifest, provenance: Path, launches: Collection[str] = (), shorten: bool = False
) -> str:
    """Put a record, and all those that it carries, among the ancestors. Returns the digest of the copy.

    With `launches`, the evidence of the folder's other launches is left behind, since it is never judged.
    """
    data = (_shortened(manifest) if shorten else None) or tree.read(MANIFEST_PATH)
    digest = hashlib.sha256(data).hexdigest()
    put(provenance, f"{ANCESTORS}/{digest[:16]}/manifest.json", data)
    judged = (launch for launch in manifest.launches if not launches or launch.id in launches)
    for path in (path for launch in judged for path in launch.evidence if path in tree.sizes):
        put(provenance, f"{ANCESTORS}/{digest[:16]}/{path.removeprefix(f'{PROVENANCE}/')}", tree.read(path))
    copy_ancestors(tree, provenance)
    return digest


def _shortened(manifest: Manifest) -> bytes | None:
    """Encode a manifest without what only serves to check its own folder, or return None if it has none.

    That is a digest for each tensor, which every step of a chain would repeat, and its list of ancestors.
    """
    if (seal := manifest.seal) is None:
        return None
    own = (file for file in seal.files if not file.path.startswith(f"{ANCESTORS}/"))
    files = [msgspec.structs.replace(file, chunks=[]) for file in own]
    shorter = msgspec.structs.replace(manifest, seal=msgspec.structs.replace(seal, files=files))
    return None if files == seal.files else encode(shorter)


def copy_ancestors(tree: Tree, provenance: Path) -> None:
    for path in tree.sizes:
        if path.startswith(f"{ANCESTORS}/"):
            put(provenance, path, tree.read(path))


def put(provenance: Path, path: str, data: bytes) -> None:
    write_whole(provenance / path.removeprefix(f"{PROVENANCE}/"), data)
