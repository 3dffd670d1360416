"""Defines `manifest adopt`."""

import click

from asrun.api.annotate import write_note
from asrun.version import __version__
from asrun_schema.manifest import MANIFEST_PATH, Manifest
from asrun_schema.note import Adoption
from asrun_verify.errors import CannotJudge
from asrun_verify.fields.from_config import read_config
from asrun_verify.fields.from_directory import reconstruct
from asrun_verify.record.seal import take_seal
from asrun_verify.storage.locations import open_tree
from asrun_verify.storage.parsed_files import Files
from asrun_verify.values.wording import counted


@click.command("adopt")
@click.argument("directory")
@click.option("--notes", metavar="DIR", help="Where notes are kept. Default: DIRECTORY.notes.")
@click.option("--config", metavar="FILE", help="The config that the run was launched with.")
def command(directory: str, notes: str | None, config: str | None) -> None:
    """Seal a directory that was made without asrun, so that later changes are detected.

    The reconstructed manifest goes into a note beside the directory, whose id is printed.
    """
    files = Files(open_tree(directory))
    if MANIFEST_PATH in files:
        raise CannotJudge(f"{directory}: it has a manifest of its own, so there is nothing to adopt")
    if not files.tree.sizes:
        raise CannotJudge(f"{directory}: it holds no file")
    fields = reconstruct(files, read_config(config) if config else []).fields
    seal = take_seal(files.scanner)
    manifest = Manifest("asrun-manifest", 1, f"asrun {__version__}", [], fields, seal)
    click.echo(write_note(directory, Adoption(manifest), notes, artifact_id=seal.artifact_id))
    sealed = f"{counted(len(seal.files), 'file')} and {counted(len(fields), 'reconstructed field')}"
    click.echo(f"Adopted {sealed}. `manifest verify` judges them.", err=True)
