"""Checks on an artifact that the user names."""

from typing import Any

from asrun_schema.codec import is_inside
from asrun_schema.manifest import PROVENANCE
from asrun_schema.values import Content
from asrun_verify.checks.base import Check, Outcome
from asrun_verify.context.sources import Sources
from asrun_verify.errors import Unobserved
from asrun_verify.values.compare import same
from asrun_verify.values.secrets import REDACTED
from asrun_verify.values.wording import shown


def _require_inside(path: str) -> None:
    if not is_inside(path):
        raise ValueError(f"{path!r} must be a relative POSIX path inside the run's directory")


class JsonValue(Check[Any], frozen=True):
    """A value in a JSON, JSON lines, YAML, TOML or CSV artifact equals the configured value, to within `rel`.

    `pointer` is a JSON Pointer. Lines and rows count as a list, and `-1` is the last: `/-1/loss`.
    """

    id = "json_value"
    rules_out = "A setting that the run's own report disagrees with."
    cannot_see = "A report that copied the configured value, unless the file is a dump of the config."
    next_step = "Open the artifact, and find why the code that wrote it got another value."

    path: str
    pointer: str
    rel: float = 0.0

    def __post_init__(self) -> None:
        _require_inside(self.path)
        if self.pointer[:1] not in ("", "/"):
            raise ValueError(f"a JSON Pointer starts with '/': write '/{self.pointer}'")

    def gather(self, sources: Sources) -> Any:
        if REDACTED in str(sources.request):
            raise Unobserved("a credential is not recorded, so it cannot be compared")
        value = sources.document(self.path)
        for token in self.pointer.split("/")[1:]:
            key = token.replace("~1", "/").replace("~0", "~")
            try:
                value = value[int(key)] if isinstance(value, list) else value[key]
            except (KeyError, IndexError, TypeError, ValueError):
                raise Unobserved(f"{self.path} has nothing at {self.pointer} (no {key!r})") from None
        return value

    def judge(self, request: Any, evidence: Any) -> Outcome:
        return Outcome(
            same(request, evidence, self.rel), f"{shown(evidence)} at {self.pointer or 'the root'}"
        )


class FileDigest(Check[Content], frozen=True):
    """An artifact has the configured content: that of a `Path`, a text, or a SHA-256 in hex."""

    id = "file_digest"
    rules_out = "A different file being saved under that name."
    cannot_see = "Whether the run used the file."
    next_step = "Find what wrote the artifact, and save the configured content in its place."

    path: str

    def __post_init__(self) -> None:
        _require_inside(self.path)

    def gather(self, sources: Sources) -> Content:
        files = sources.files
        if self.path not in files:
            raise Unobserved(f"{self.path} is absent")
        scan = files.scanner.scan([self.path], whole=True)[self.path]
        if scan.problem or not scan.sha256:
            raise Unobserved(f"{self.path} cannot be read: {scan.problem}")
        sources.cite(f"file {self.path}")
        if sources.field.source.path == self.path or self.path.startswith(PROVENANCE + "/"):
            sources.echo = f"{self.path} is the very file whose digest was configured"
        return Content(scan.sha256, files.tree.sizes[self.path], self.path)

    def judge(self, request: Any, evidence: Content) -> Outcome:
        # A hex text may be a credential, so the record may hold only that text's own digest.
        digests = (evidence.sha256, evidence.sha256.upper())
        spellings = [prefix + digest for prefix in ("", "sha256:", "SHA256:") for digest in digests]
        return Outcome(any(same(request, each) for each in [evidence, *spellings]), shown(evidence))
