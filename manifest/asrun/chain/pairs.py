"""Works out a step's kind, its fields with their checks, and the evidence for those."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from asrun.chain import comparing
from asrun.chain.inputs import Inputs, files_of
from asrun.chain.touched import record_around
from asrun_schema.manifest import Field, Origin, Pairing, Source, Unpaired, Waived
from asrun_schema.probe_evidence.base import ProbeEvidence
from asrun_schema.probe_evidence.chain import Converted, InputKind, Merge, MergeBase, StepKind
from asrun_schema.values import Content, pack
from asrun_verify.artifacts.run_directory import Directory
from asrun_verify.artifacts.tokenizer import saved_templates
from asrun_verify.artifacts.weights import entry_of
from asrun_verify.errors import NotApplicable, Unobserved, Unreadable
from asrun_verify.fields.pairing import pairing_by
from asrun_verify.record.file_roles import holds_a_model, is_weights
from asrun_verify.settings.naming.aliases import setting_of
from asrun_verify.settings.naming.waivers import waiver_of
from asrun_verify.storage.parsed_files import Files
from asrun_verify.topics.exports.gguf_models import QUANTIZATION
from asrun_verify.values.plain_data import plain_data

_BY_DEFAULT = Source("checked by default")
_WHERE_TO = "says where the files go, not what is in them"


class Pairs:
    """The fields of a step, each with its checks, and what those checks will need."""

    def __init__(self, made: Files, inputs: Inputs, output: Path) -> None:
        self._made, self._inputs, self._output = made, inputs, output
        self.evidence: list[ProbeEvidence] = []
        self.troubles: dict[str, str] = {}
        self.fields: dict[str, Field] = {}
        self._checks: dict[Path, str] = {}
        """The check for a key that names each of these inputs."""
        self.kind = self._kind()
        if self.kind == "merge":
            self._merge()
        elif self.kind == "gguf":
            self._gguf()
        elif self.kind == "export":
            self._add("weights", None, pairing_by(["weights_copied"]), "weights")
        for name, (value, source) in inputs.touched.user_set.items():
            self._add_user_set(name, value, source)

    def _of_kind(self, kind: InputKind) -> list[Path]:
        """List the inputs of one kind. Those that were seen to be read come first."""
        found = {path: each for path, each in self._inputs.by_path.items() if each.kind == kind}
        loaded = {path.parent for path in self._inputs.touched.read if is_weights(path.name)}
        return sorted(found, key=lambda path: (path not in loaded, not found[path].seen))

    def _kind(self) -> StepKind:
        made, names = self._made, [path.rpartition("/")[2] for path in self._made.tree.sizes]
        if any(name.endswith(".gguf") for name in names):
            return "gguf"
        if entry_of(made, Directory(made).home, "model") and self._of_kind("adapter"):
            return "merge"
        is_a_dataset = "state.json" in names or any(name.endswith(".parquet") for name in names)
        if is_a_dataset or (
            self._inputs.tokenizers and not self._of_kind("model") + self._of_kind("adapter")
        ):
            return "data"
        return "export" if any(map(holds_a_model, names)) else "other"

    def _add(
        self, name: str, value: Any, pairing: Pairing, setting: str | None, source: Source = _BY_DEFAULT
    ) -> None:
        origin: Origin = "default" if source is _BY_DEFAULT else "captured"
        own = value if isinstance(value, Content) else plain_data(value, name)
        self.fields[name] = Field(name, pack(own), origin, source, pairing, setting)

    def _take(self, kind: type[ProbeEvidence], look: Callable[[], ProbeEvidence]) -> None:
        """Keep the evidence that `look` returns, or else the reason why there is none."""
        try:
            self.evidence.append(look())
        except (Unobserved, NotApplicable, Unreadable, OSError) as reason:
            self.troubles[kind.name] = str(reason)

    def _merge(self) -> None:
        (adapter, *others), bases = self._of_kind("adapter"), self._of_kind("model")
        self._add("weights", None, pairing_by(["merge_equal"]), "weights")
        self._checks = {adapter: "merge_equal", **dict.fromkeys(bases[:1], "merge_base")}
        if not set(bases[:1]) & set(self._inputs.touched.named):
            self._add("base_model", None, pairing_by(["merge_base"]), None)
        with suppress(Unobserved):
            if trained := saved_templates(files_of(adapter)).get("default"):
                self._add("chat_template", trained.text.strip(), pairing_by(["shipped_template"]), None)
        if others or not bases:
            reason = (
                "several adapters were read" if others else "no base model was seen; name it with --input"
            )
            self.troubles |= dict.fromkeys([Merge.name, MergeBase.name], reason)
            return
        recorded = record_around(adapter, self._inputs.touched.here) or adapter
        self._take(Merge, lambda: comparing.merge(self._made, bases[0], adapter))
        self._take(MergeBase, lambda: comparing.merge_base(bases[0], recorded))

    def _gguf(self) -> None:
        sources = [
            *self._of_kind("model"),
            *(path for path in self._of_kind("file") if path.suffix == ".gguf"),
        ]
        self._add("weights", None, pairing_by(["gguf_tensors"]), None)
        self._checks = dict.fromkeys(sources[:1], "gguf_tensors")

        def look() -> Converted:
            if not sources:
                raise Unobserved("no source model was seen; name it with --input")
            found, template, end = comparing.converted(sources[0], with_values=not self._of_kind("adapter"))
            for name, value, check in (
                ("chat_template", template, "gguf_template"),
                ("eos_token", end, "gguf_end_tokens"),
            ):
                if value is not None:
                    self._add(name, value, pairing_by([check]), None)
            return found

        self._take(Converted, look)

    def _add_user_set(self, name: str, value: Any, source: Source) -> None:
        touched, pairing = self._inputs.touched, self._unpaired(name, value)
        path = touched.path_of(value)
        read = self._inputs.by_path.get(path) if path else None
        if path and path.is_relative_to(self._output) and (not read or path == self._output):
            pairing = Waived(_WHERE_TO)
        elif path and read:
            value = Content(read.sha256, read.size, path.name, read.text_sha256)
            # That a model was read says nothing of weights that were made from it in an unknown way.
            check = self._checks.get(path, "input_read" if self.kind in ("data", "other") else None)
            pairing = pairing_by([check]) if check else pairing
        if self.kind == "gguf" and isinstance(value, str) and QUANTIZATION.fullmatch(value):
            pairing = pairing_by(["gguf_quantization"])
        elif (
            self.kind == "gguf"
            and read
            and (setting_of(name) == "chat_template" or read.path.endswith(".jinja"))
        ):
            pairing = pairing_by(["gguf_template"])
            self.fields.pop("chat_template", None)
        if name not in self.fields and not (
            name.startswith("argument ") and isinstance(pairing, Unpaired) and not path
        ):
            self._add(name, value, pairing, None, source)

    def _unpaired(self, name: str, value: Any) -> Pairing:
        return Waived(reason) if (reason := waiver_of(name, value)) else Unpaired()
