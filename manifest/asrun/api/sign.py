"""Signs a directory or a file, and writes the signature outside it."""

import os
from collections.abc import Sequence
from pathlib import PurePosixPath

from asrun.api.beside_artifact import refuse_inside, write_file
from asrun_verify.errors import CannotJudge
from asrun_verify.notes.store import Location
from asrun_verify.signing import bundle
from asrun_verify.signing.verify import GIT_PATHS, is_under, whole_digests
from asrun_verify.storage.locations import open_tree
from asrun_verify.storage.scan import Progress, Scanner
from asrun_verify.storage.tree import Tree


def sign(
    path: Location,
    key: Location,
    signature: Location,
    ignore: Sequence[str] = (),
    progress: Progress | None = None,
) -> int:
    """Sign a directory or a file, and return the number of files that were signed."""
    private = bundle.private_key(key)
    refuse_inside(signature, path, "a signature is")
    if os.path.realpath(signature) == os.path.realpath(key):
        raise CannotJudge(f"{signature}: the signature would be written over the key")
    tree = open_tree(path)
    ignored = _ignored(tree, ignore)
    paths = [file for file in tree.sizes if not is_under(file, ignored)]
    for file, cause in tree.refused.items():
        if not is_under(file, ignored):
            raise CannotJudge(f"{tree.name}/{file} cannot be signed: {cause}; leave it out with --ignore")
    if not paths:
        raise CannotJudge(f"{tree.name} holds no file to sign")
    digests = whole_digests(Scanner(tree, progress), paths)
    links = any(os.path.islink(f"{tree.location}/{file}") for file in paths)
    if tree.only:
        digests, ignored = {bundle.ONLY_FILE: digests[tree.only]}, []
    name = PurePosixPath(tree.location).name
    write_file(signature, bundle.make_bundle(name, digests, ignored, links, private))
    return len(paths)


def _ignored(tree: Tree, asked: Sequence[str]) -> list[str]:
    present = [*tree.sizes, *tree.refused, *tree.left_out]
    for path in asked:
        if not any(is_under(file, [path]) for file in present):
            raise CannotJudge(f"--ignore {path}: no such path, relative to {tree.name}")
    return sorted({*GIT_PATHS, *tree.left_out, *(str(PurePosixPath(path)) for path in asked)})
