"""Lays out a manifest for reading: what it states, with nothing judged."""

import shlex
import time
from collections.abc import Iterator

from asrun_schema.manifest import CheckRef, Field, Launch, Manifest, Paired, Waived
from asrun_schema.values import unpack
from asrun_verify.render import escape_controls
from asrun_verify.values.wording import counted, shown


def show(manifest: Manifest, digest: str, defaults: bool) -> str:
    lines = [f"manifest {digest} (format {manifest.version}, {manifest.producer})"]
    if seal := manifest.seal:
        size = sum(file.size for file in seal.files)
        lines.append(f"artifact {seal.artifact_id}")
        lines.append(f"sealed   {_time(seal.sealed)}: {counted(len(seal.files), 'file')}, {size:,} bytes")
    else:
        lines.append("not sealed")
    for launch in manifest.launches:
        lines += ["", *_launch(launch)]
        fields = [field for field in manifest.fields if field.launch == launch.id]
        lines += [_field(field) for field in fields if defaults or field.origin != "default"]
    lines += [_field(field) for field in manifest.fields if field.launch is None]
    return "\n".join(map(escape_controls, lines))


def _time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(min(max(seconds, 0), 2**37)))


def _launch(launch: Launch) -> Iterator[str]:
    identity, code = launch.identity, launch.identity.code
    resumed = f", continues {launch.continues} after step {launch.first_step}" if launch.continues else ""
    yield f"launch {launch.id}: {_time(identity.started)}, {counted(launch.world_size, 'rank')}{resumed}"
    late = ", sampled at save time" if identity.sampled == "save" else ""
    yield f"  code      {code.commit or code.reason} ({code.state}{late})"
    yield f"  command   {shlex.join(identity.command)}"
    yield f"  libraries {', '.join(f'{name} {version}' for name, version in identity.libraries.items())}"


def _field(field: Field) -> str:
    match field.pairing:
        case Paired(checks):
            pairing = ", ".join(map(_check, checks))
        case Waived(reason):
            pairing = f"waived: {reason}"
        case _:
            pairing = "unpaired"
    return f"  {field.name} = {shown(unpack(field.value))}  <- {pairing}"


def _check(ref: CheckRef) -> str:
    if ref.id == "any_of":
        return " or ".join(
            str(inner.get("id")) for inner in ref.params.get("checks", []) if isinstance(inner, dict)
        )
    return f"{ref.id}({', '.join(f'{name}={shown(value, 40)}' for name, value in ref.params.items())})"
