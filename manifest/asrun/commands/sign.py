"""Defines `manifest sign`."""

import click

from asrun.terminal import progress_bar
from asrun_verify.values.wording import counted


@click.command("sign")
@click.argument("path")
@click.option("--key", required=True, metavar="PEM", help="An elliptic-curve private key.")
@click.option("--signature", required=True, metavar="FILE", help="Where to write it, outside PATH.")
@click.option("--ignore", multiple=True, metavar="PATH", help="A file or folder to leave out; repeatable.")
def command(path: str, key: str, signature: str, ignore: tuple[str, ...]) -> None:
    """Write an OpenSSF Model Signing bundle for a directory or a file.

    An encrypted key's password is read from ASRUN_KEY_PASSWORD.
    """
    from asrun.api.sign import sign  # The other commands' help must list this one without cryptography.

    with progress_bar() as progress:
        count = sign(path, key, signature, ignore, progress)
    click.echo(f"signed {counted(count, 'file')}")
