"""Opens a path or a URL as a tree of files."""

import os

from asrun_verify.storage.tree import LocalTree, Tree, is_url


def open_tree(location: str | os.PathLike[str]) -> Tree:
    location = os.fspath(location).removeprefix("file://")  # Only a local tree keeps links from leaving it.
    if is_url(location):
        from asrun_verify.storage.remote import RemoteTree

        return RemoteTree(location)
    return LocalTree(location)
