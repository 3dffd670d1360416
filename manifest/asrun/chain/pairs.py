"""Works out a step's kind, its fields with their checks, and the evidence for those."""

from pathlib import Path
from typing import Any

from asrun.chain.conversions import describe_conversion, pairing_in_conversion
from asrun.chain.exports import describe_export
from asrun.chain.inputs import Inputs
from asrun.chain.merges import describe_merge
from asrun.chain.step_fields import StepFields
from asrun.chain.trained_setup import hold_setup
from asrun_schema.manifest import Pairing, Source, Unpaired, Waived
from asrun_schema.probe_evidence.chain import Input, StepKind
from asrun_schema.values import Content
from asrun_verify.artifacts.run_directory import Directory
from asrun_verify.artifacts.weights import entry_of
from asrun_verify.fields.pairing import pairing_by
from asrun_verify.record.file_roles import holds_a_model
from asrun_verify.settings.naming.aliases import setting_of
from asrun_verify.settings.naming.waivers import waiver_of
from asrun_verify.storage.parsed_files import Files
from asrun_verify.storage.parts import Part
from asrun_verify.values.dtypes import dtype_of

_WHERE_TO = "says where the files go, not what is in them"


class Pairs(StepFields):
    """The fields of a step: those that its kind brings, and those that the user set."""

    def __init__(self, made: Files, inputs: Inputs, output: Path) -> None:
        super().__init__(made, inputs)
        self._output = output
        self.kind = self._kind()
        self._has_a_folder = has_a_folder = bool(entry_of(made, Directory(made).home, "model"))
        if self.kind in ("merge", "export") or (self.kind == "gguf" and has_a_folder):
            ggufs = {path for path in made.tree.sizes if path.endswith(".gguf")}
            self.made = Files(Part.without(made.tree, ggufs)) if ggufs else made
            self._describe_folder(is_a_merge=has_a_folder and bool(self.inputs_of_kind("adapter")))
        if self.kind == "gguf":
            self.made = made
            describe_conversion(self)
        for name, (value, source) in inputs.touched.user_set.items():
            self._add_user_set(name, value, source)

    def _describe_folder(self, is_a_merge: bool) -> None:
        """Describe the weights, config and tokenizer of a model that is in another format than GGUF."""
        (describe_merge if is_a_merge else describe_export)(self)
        adapters, models = self.inputs_of_kind("adapter"), self.inputs_of_kind("model")
        models = [path for path in models if path in self.input_checks] or models
        if self.kind != "gguf" and len(sources := adapters or models) == 1:
            hold_setup(self, sources[0], next(iter(models), None) if adapters else None)

    def _kind(self) -> StepKind:
        made, names = self.made, [path.rpartition("/")[2] for path in self.made.tree.sizes]
        if any(name.endswith(".gguf") for name in names):
            return "gguf"
        if entry_of(made, Directory(made).home, "model") and self.inputs_of_kind("adapter"):
            return "merge"
        is_a_dataset = "state.json" in names or any(name.endswith(".parquet") for name in names)
        if is_a_dataset or (
            self.inputs.tokenizers and not self.inputs_of_kind("model") + self.inputs_of_kind("adapter")
        ):
            return "data"
        return "export" if any(map(holds_a_model, names)) else "other"

    def _add_user_set(self, name: str, value: Any, source: Source) -> None:
        touched, pairing = self.inputs.touched, self._unpaired(name, value)
        path = touched.path_of(value)
        read = self.inputs.by_path.get(path) if path else None
        if path and path.is_relative_to(self._output) and (not read or path == self._output):
            pairing = Waived(_WHERE_TO)
        elif path and read:
            value = Content(read.sha256, read.size, path.name, read.text_sha256)
            # That a model was read says nothing of weights that were made from it in an unknown way.
            read.copied = not path.is_relative_to(self._output) and self._wrote_a_copy_of(read)
            is_enough = read.copied or self.kind in ("data", "other")
            check = self.input_checks.get(path, "input_read" if is_enough else None)
            pairing = pairing_by([check]) if check else pairing
        elif self._has_a_folder and setting_of(name) == "dtype" and dtype_of(value):
            pairing = pairing_by(["tensor_dtype"])
        if self.kind == "gguf":
            pairing = pairing_in_conversion(self, name, value, path if read else None) or pairing
        if name not in self.fields and not (
            name.startswith("argument ") and isinstance(pairing, Unpaired) and not path
        ):
            self.add(name, value, pairing, None, source)

    def _wrote_a_copy_of(self, read: Input) -> bool:
        """Tell whether the step wrote a file with an input's bytes, which shows that it read it."""
        if read.kind != "file" or read.unread or not read.size:
            return False
        alike = [path for path, size in self.made.tree.sizes.items() if size == read.size]
        new = [path for path in alike if self.inputs.touched.is_new(self._output / path)]
        return any(scan.sha256 == read.sha256 for scan in self.made.scanner.scan(new, whole=True).values())

    def _unpaired(self, name: str, value: Any) -> Pairing:
        return Waived(reason) if (reason := waiver_of(name, value)) else Unpaired()
