"""Checks what a step read, and whether that is still as it was."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from msgspec.structs import replace

from asrun_schema.probe_evidence.chain import ChainStep, Input, Staleness
from asrun_schema.values import Content
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.context import probes
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.record.file_roles import is_weights
from asrun_verify.values.compare import as_content
from asrun_verify.values.wording import counted, listed


def _may_have_been_read_unseen(judged: Judged[list[str]]) -> None:
    raise Unobserved("the command was not seen to read it, which a native library does unseen")


class InputRead(Check[list[str]], frozen=True):
    """A command that took no optimizer step was seen to read the file or folder that the key names, or wrote
    a file with the same bytes."""

    id = "input_read"
    rules_out = (
        "A data file or a model that is named, while the program reads one that is written in its code."
    )
    cannot_see = "What a program other than Python reads without copying it, and what was made of the file."
    next_step = "Look for a path that is written in the script, or for a key that outranks this one."
    excuses = (_may_have_been_read_unseen,)

    def gather(self, sources: Sources) -> list[str]:
        """Return the digests of the inputs that the command was seen to read, or copied."""
        return [each.sha256 for each in probes.every(sources, Input) if each.seen or each.copied]

    def judge(self, request: Any, evidence: list[str]) -> Outcome:
        was_read = isinstance(request, Content) and request.sha256 in evidence
        return Outcome(was_read, "read by the command" if was_read else "not read by the command")


class PreparedInputs(NamedTuple):
    """What became of the inputs of each prepared dataset, and the chat template that the training names."""

    stamps: list[Staleness]
    template: Content | None


def _user_set_template(sources: Sources) -> Content | None:
    """Return the chat template that the user set, unless it is only a template's name."""
    field = sources.context.by_setting.get("chat_template")
    template = sources.setting("chat_template") if field and field.origin != "default" else None
    is_text = isinstance(template, Content) or "{%" in str(template) or "{{" in str(template)
    return as_content(template) if is_text else None


def _with_template(stamp: Staleness, template: Content | None) -> Staleness:
    """Add the chat template to the inputs that are the same, or to those that changed."""
    if not (stamp.templates and template):
        return stamp
    if {template.sha256, template.text_sha256}.isdisjoint(stamp.templates):
        return replace(stamp, changed=[*stamp.changed, "the chat template"])
    return replace(stamp, same=[*stamp.same, "the chat template"])


class PreparedStamp(Check[PreparedInputs], frozen=True):
    """Data that `manifest run` saw being prepared is loaded while its inputs are still the same: the files
    that it was made from, the tokenizer's vocabulary, and a chat template that the training names."""

    id = "prepared_stamp"
    guard = True
    rules_out = "Prepared data that is loaded after its data, template or tokenizer has changed."
    cannot_see = (
        "Changes to the code or the config that prepared it, and inputs that are not on this machine."
    )
    next_step = "Prepare the data again."

    def gather(self, sources: Sources) -> PreparedInputs:
        if not probes.maybe(sources, Staleness):
            raise NotApplicable("no recorded data was loaded")
        stamps, template = probes.every(sources, Staleness), _user_set_template(sources)
        if not any(each.same or each.changed or (each.templates and template) for each in stamps):
            raise Unobserved("nothing that the data was prepared from is at hand")
        return PreparedInputs(stamps, template)

    def judge(self, request: Any, evidence: PreparedInputs) -> Outcome:
        stamps = [_with_template(stamp, evidence.template) for stamp in evidence.stamps]
        if stale := next((each for each in stamps if each.changed), None):
            return Outcome(False, f"that {listed(stale.changed)} changed after {stale.data} was prepared")
        return Outcome(
            True, f"prepared from {listed(name for each in stamps for name in each.same)} as they are"
        )


class WeightDigests(NamedTuple):
    """The digests of the weights files that a step wrote, and of those that it read."""

    written: list[str]
    read: list[str]


_UNCHECKED_EXPORT = "the step made them in a way that asrun has no check for"


def _may_be_a_sound_export(judged: Judged[WeightDigests]) -> None:
    raise Unobserved(_UNCHECKED_EXPORT)


class WeightsCopied(Check[WeightDigests], frozen=True):
    """The weights files that a step wrote are, byte for byte, files that it read. This judges the files
    whose tensors cannot be compared with a source's."""

    id = "weights_copied"
    rules_out = "Nothing: weights that differ were changed in a way that asrun has no check for."
    cannot_see = "Any other export, such as a conversion to ONNX."
    next_step = "Compare the exported model's outputs with its source's, with `asrun.measure`."
    excuses = (_may_be_a_sound_export,)

    def gather(self, sources: Sources) -> WeightDigests:
        files, read = sources.files, probes.latest(sources, ChainStep).copied
        scans = files.scanner.scan(filter(is_weights, files.tree.sizes), whole=True)
        if not scans:
            raise Unobserved(_UNCHECKED_EXPORT)
        return WeightDigests([scan.sha256 or "" for scan in scans.values()], read)

    def judge(self, request: Any, evidence: WeightDigests) -> Outcome:
        if others := set(evidence.written) - set(evidence.read):
            return Outcome(False, f"{counted(len(others), 'file')} with other bytes than were read")
        return Outcome(True, f"{counted(len(evidence.written), 'file')} with the bytes that were read")

    def failures(self, request: Any, evidence: WeightDigests) -> Iterable[Failure]:
        one_changed = [Content.of_text(evidence.written[0]).sha256, *evidence.written[1:]]
        yield Failure("other weights", request, evidence._replace(written=one_changed))
