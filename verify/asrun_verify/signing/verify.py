"""Verifies a directory, or a note, against a model signing bundle."""

import hashlib
import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from asrun_verify.errors import CannotJudge, Unreadable
from asrun_verify.signing import bundle
from asrun_verify.signing.bundle import ONLY_FILE, Predicate, Resource
from asrun_verify.storage.locations import open_tree
from asrun_verify.storage.scan import BLOCK, Scanner, cores
from asrun_verify.storage.tree import Absent, Tree
from asrun_verify.values.wording import listed
from asrun_verify.verdicts import Finding, Results

Location = str | os.PathLike[str]
GIT_PATHS = [".git", ".gitattributes", ".github", ".gitignore"]
"""What the official tool neither signs nor checks, unless it is told to."""
_HASHES = ("sha256", "blake2b")
_SHARD = re.compile(r"(.*):(\d+):(\d+)", re.DOTALL)


def is_under(path: str, folders: Iterable[str]) -> bool:
    return any(f"{path}/".startswith(posixpath.normpath(folder) + "/") for folder in folders)


def whole_digests(scanner: Scanner, paths: Iterable[str]) -> dict[str, str]:
    """Hash whole files from their bytes, and never from a seal. A log that grew since its seal is read to its
    end.
    """
    digests = {}
    for path, scan in scanner.scan(paths, whole=True).items():
        if scan.problem or not scan.sha256:
            raise CannotJudge(f"{scanner.tree.name}/{path}: {scan.problem}")
        digests[path] = scan.sha256
    return digests


def signs_note(data: bytes | None, note_id: str, keys: Sequence[Location]) -> bool:
    for key in [bundle.public_key(path) for path in keys]:
        if data and (predicate := bundle.open_bundle(data, key)):
            if [resource.digest for resource in predicate.resources] != [note_id]:
                raise Unreadable("its signature is that of another note")
            return True
    return False


class Signed:
    """Holds a bundle and the key that should have signed it, both read before any hashing starts."""

    def __init__(self, signature: Location, public_key: Location) -> None:
        self.key = bundle.public_key(public_key)
        try:
            file = open_tree(signature)
            if len(file.sizes) != 1 or not file.only:
                raise Unreadable("a signature is a file")
            self.predicate = bundle.open_bundle(file.read(file.only), self.key)
        except Absent:
            raise CannotJudge(f"{signature}: no such signature file") from None
        except Unreadable as error:
            raise CannotJudge(f"{signature}: {error}") from None
        self.name, self.location = file.name, file.location

    def check(self, report: Results, scanner: Scanner) -> None:
        if self.predicate is None:
            problems = ["it was not made with this key, or was altered afterwards"]
        else:
            problems = list(self._differences(self.predicate, scanner))
        for problem in problems:
            message = f"the signature is not valid: {problem}"
            report.findings.append(Finding("bad-signature", "error", message, path=self.name))
        if self.predicate and (unsigned := _not_covered(self.predicate, scanner.tree)):
            message = f"the signature does not cover {listed(unsigned)}"
            report.findings.append(Finding("not-signed", "warning", message, path=self.name))
        report.signed_by = None if problems else bundle.key_id(self.key)

    def _differences(self, predicate: Predicate, scanner: Scanner) -> Iterator[str]:
        tree, recipe = scanner.tree, predicate.serialization
        present = {*tree.sizes, *tree.refused}
        by_path = _by_path(predicate, tree)
        ignored = [*recipe.ignore_paths, *GIT_PATHS]
        added = [
            path
            for path in sorted(present - by_path.keys())
            if not is_under(path, ignored)
            and f"{tree.location}/{path}" != self.location
            and (recipe.method == "files" or tree.sizes.get(path) != 0)  # An empty file has no shard.
        ]
        # Tools' own folders are no part of an artifact, but a signer may have included them.
        outside = {path: file for path in by_path if (file := _left_out(path, tree))}
        inside = {path: parts for path, parts in by_path.items() if path in tree.sizes}
        changed = _changed(inside, recipe, scanner)
        for path, file in outside.items():
            changed += [path] * len(_changed({str(file.only): by_path[path]}, recipe, Scanner(file)))
        missing = sorted(by_path.keys() - inside.keys() - outside.keys())
        for what, paths in (("changed", changed), ("missing", missing), ("not signed", added)):
            if paths:
                yield f"{what}: {listed(paths, 8)}"


def _not_covered(predicate: Predicate, tree: Tree) -> list[str]:
    ignored = set(predicate.serialization.ignore_paths) - set(GIT_PATHS)
    paths = [*(path for path in tree.sizes if is_under(path, ignored)), *tree.left_out]
    return [path for path in paths if not is_under(path, GIT_PATHS)]


def _left_out(path: str, tree: Tree) -> Tree | None:
    if path in tree.sizes or ".." in path.split("/") or not is_under(path, tree.left_out):
        return None
    location = f"{tree.location}/{path}"
    if not tree.latent and not os.path.realpath(location).startswith(
        os.path.realpath(tree.location) + os.sep
    ):
        return None
    try:
        file = open_tree(location)
        return file if file.sizes and file.only else None
    except Absent:
        return None


def _by_path(predicate: Predicate, tree: Tree) -> dict[str, list[Resource]]:
    by_path: dict[str, list[Resource]] = {}
    for resource in predicate.resources:
        shard = _SHARD.fullmatch(resource.name) if predicate.serialization.method == "shards" else None
        path = shard[1] if shard else resource.name
        by_path.setdefault(tree.only if path == ONLY_FILE and tree.only else path, []).append(resource)
    return by_path


def _changed(by_path: dict[str, list[Resource]], recipe: bundle.Recipe, scanner: Scanner) -> list[str]:
    algorithm = recipe.hash_type.partition("-")[0]
    if recipe.method not in ("files", "shards") or algorithm not in _HASHES:
        raise CannotJudge(
            f"the signature hashes {recipe.method} with {recipe.hash_type}; asrun checks SHA-256 and BLAKE2"
        )
    if (recipe.method, algorithm) == ("files", "sha256"):
        digests = whole_digests(scanner, by_path)
        return [path for path, parts in by_path.items() if {r.digest for r in parts} != {digests[path]}]

    def differs(path: str) -> bool:
        size = scanner.tree.sizes[path]
        step = int(recipe.shard_size or 0) if recipe.method == "shards" else 0
        spans = [(at, min(at + step, size)) for at in range(0, size, step)] if step else [(0, size)]
        found = [_digest(scanner.tree, path, *span, algorithm) for span in spans]
        return found != [resource.digest for resource in sorted(by_path[path], key=_start)]

    with ThreadPoolExecutor(cores()) as pool:
        return [path for path, wrong in zip(by_path, pool.map(differs, by_path), strict=True) if wrong]


def _start(resource: Resource) -> int:
    shard = _SHARD.fullmatch(resource.name)
    return int(shard[2]) if shard else 0


def _digest(tree: Tree, path: str, start: int, end: int, algorithm: str) -> str:
    digest = hashlib.new(algorithm)
    try:
        with tree.span(path, start, end) as file:
            for position in range(start, end, BLOCK):
                digest.update(file.read(min(BLOCK, end - position)))
    except Unreadable as error:
        raise CannotJudge(f"{tree.name}/{path}: {error}") from None
    return digest.hexdigest()
