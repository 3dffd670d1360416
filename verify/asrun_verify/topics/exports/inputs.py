"""What a step read, and whether that is still as it was."""

from collections.abc import Iterable
from typing import Any

from asrun_schema.probe_evidence.chain import Input, Staleness, Step
from asrun_schema.values import Content
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.context import probes
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.record.file_roles import is_weights
from asrun_verify.values.compare import as_content
from asrun_verify.values.wording import counted, listed


class InputRead(Check[list[str]], frozen=True):
    """A command that took no optimizer step was seen to read the file or folder that the key names."""

    id = "input_read"
    rules_out = (
        "A data file or a model that is named, while the program reads one that is written in its code."
    )
    cannot_see = "What a program other than Python reads, and what was made of the file."
    next_step = "Look for a path that is written in the script, or for a key that outranks this one."

    def gather(self, sources: Sources) -> list[str]:
        read = [each.sha256 for each in probes.every(sources, Input) if each.seen]
        if not isinstance(sources.request, Content) or sources.request.sha256 not in read:
            raise Unobserved("the command was not seen to read it, which a native library does unseen")
        return read

    def judge(self, request: Any, evidence: list[str]) -> Outcome:
        return Outcome(request.sha256 in evidence, "read by the command")


class PreparedStamp(Check[list[Staleness]], frozen=True):
    """Data that `manifest run` saw being prepared is loaded while its inputs are still the same: the files
    that it was made from, the tokenizer's vocabulary, and a chat template that the training names."""

    id = "prepared_stamp"
    guard = True
    rules_out = "Prepared data that is loaded after its data, template or tokenizer has changed."
    cannot_see = (
        "Changes to the code or the config that prepared it, and inputs that are not on this machine."
    )
    next_step = "Prepare the data again."

    def gather(self, sources: Sources) -> list[Staleness]:
        if not probes.maybe(sources, Staleness):
            raise NotApplicable("no recorded data was loaded")
        found, asked = probes.every(sources, Staleness), sources.subject.by_setting.get("chat_template")
        template = sources.setting("chat_template") if asked and asked.origin != "default" else None
        is_text = isinstance(template, Content) or "{%" in str(template) or "{{" in str(template)
        for each in found:
            if each.templates and is_text and (content := as_content(template)):
                is_same = not {content.sha256, content.text_sha256}.isdisjoint(each.templates)
                (each.same if is_same else each.changed).append("the chat template")
        if not any(each.same or each.changed for each in found):
            raise Unobserved("nothing that the data was prepared from is at hand")
        return found

    def judge(self, request: Any, evidence: list[Staleness]) -> Outcome:
        if stale := next((each for each in evidence if each.changed), None):
            return Outcome(False, f"that {listed(stale.changed)} changed after {stale.data} was prepared")
        return Outcome(
            True, f"prepared from {listed(name for each in evidence for name in each.same)} as they are"
        )


class WeightsCopied(Check[tuple[list[str], list[str]]], frozen=True):
    """The weights files that a step wrote are, byte for byte, files that it read."""

    id = "weights_copied"
    rules_out = "Nothing: weights that differ were changed in a way that asrun has no check for."
    cannot_see = "Any other export, such as a quantisation or a cast."
    next_step = "Compare the exported model's outputs with its source's, with `asrun.measure`."

    def gather(self, sources: Sources) -> tuple[list[str], list[str]]:
        files, read = sources.files, probes.latest(sources, Step).copied
        scans = files.scanner.scan(filter(is_weights, files.tree.sizes), whole=True)
        written = [scan.sha256 or "" for scan in scans.values()]
        if not written or not set(written) <= set(read):
            raise Unobserved("the step made them in a way that asrun has no check for")
        return written, read

    def judge(self, request: Any, evidence: tuple[list[str], list[str]]) -> Outcome:
        written, read = evidence
        return Outcome(
            set(written) <= set(read), f"{counted(len(written), 'file')} with the bytes that were read"
        )

    def failures(self, request: Any, evidence: tuple[list[str], list[str]]) -> Iterable[Failure]:
        yield Failure("other weights", request, (["other"], evidence[1]))
