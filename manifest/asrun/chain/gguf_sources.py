"""Finds the model that a GGUF file is meant to hold and the base that this was trained from, and compares."""

from contextlib import suppress
from functools import cache
from pathlib import Path

from asrun.chain.bases import base_folder
from asrun.chain.inputs import content_at, files_of
from asrun.chain.lineage import inputs_in, place_of, step_in
from asrun.chain.step_fields import StepFields
from asrun.chain.trained_setup import evidence_in
from asrun_schema.probe_evidence.exports import ConvertedFile, TrainedConfig
from asrun_schema.probe_evidence.merges import Comparison
from asrun_schema.probe_evidence.weights import BaseModel
from asrun_verify.artifacts.gguf_files import GgufKind, GgufModel, parts_by_model, read_model, whole_name
from asrun_verify.artifacts.model_setup import setup_of_folder
from asrun_verify.artifacts.run_directory import Directory
from asrun_verify.artifacts.weights import Kind, entry_of
from asrun_verify.errors import CannotJudge, Unobserved
from asrun_verify.storage.parsed_files import Files
from asrun_verify.tensors.adapted import with_adapter
from asrun_verify.tensors.adapter_parts import AdapterParts
from asrun_verify.tensors.comparison_verdicts import share_kept
from asrun_verify.tensors.gguf.comparing import compared
from asrun_verify.tensors.gguf.originals import Original
from asrun_verify.tensors.gguf.stored import tensors_of_gguf
from asrun_verify.tensors.source import tensors_of
from asrun_verify.topics.exports.gguf_updates import kept_in
from asrun_verify.values.numbers import finite


class GgufSources:
    """The inputs of a step that wrote GGUF files."""

    def __init__(self, step: StepFields) -> None:
        self._inputs = step.inputs
        self._models, self._adapters = step.inputs_of_kind("model"), step.inputs_of_kind("adapter")
        self._models += filter(self._is_a_fine_tune, self._inputs.unread_models())
        self._ggufs: dict[Path, GgufModel] = {}
        for path in (path for path in step.inputs_of_kind("file") if path.suffix == ".gguf"):
            with suppress(Unobserved, CannotJudge):
                self._ggufs[path] = _gguf_at(path)
        self.used: list[Path] = []
        """The inputs that some file was compared with."""
        self._base_of = cache(self._find_base)

    def compare(self, model: GgufModel) -> ConvertedFile:
        """Compare one of the step's files. Raises `Unobserved` if its source is not known or not readable."""
        if model.kind == "adapter":
            return self._compare_adapter(model)
        if self._in_gguf("adapter"):
            raise Unobserved("a GGUF adapter was merged into it, with a scale that asrun does not know")
        candidates = self._claimed([*self._models, *self._in_gguf(model.kind)])
        if self._adapters and not any(map(self._is_a_fine_tune, candidates)):
            return self._compare_merged(model, candidates)
        if not candidates:
            raise Unobserved("no source model was seen; name it with --input")
        originals = {path: self._original(path) for path in candidates}
        base = self._base_of(candidates[0]) if len(candidates) == 1 else None
        file = compared(
            model, list(originals.values()), _of_folder(files_of(base), base.name) if base else None
        )
        source = next(path for path, each in originals.items() if each.name == file.source)
        self.used.append(source)
        if self._is_a_fine_tune(source):
            file.base, file.kept_before = "compared" if base else "absent", self._kept_before(source)
        return file

    def _compare_adapter(self, model: GgufModel) -> ConvertedFile:
        source = next(iter([*self._adapters, *self._in_gguf("adapter")]), None)
        if source is None:
            raise Unobserved("no source adapter was seen; name it with --input")
        self.used.append(source)
        if source in self._ggufs:
            return compared(model, [self._original(source)])
        records = (maker.record for maker in self._inputs.lineage_of(source))
        configs = [each.values for record in records for each in evidence_in(record, TrainedConfig)]
        configs += [setup_of_folder(files_of(path)).config for path in self._models]
        original = _of_folder(files_of(source), source.name, "adapter")
        file = compared(model, [original._replace(config=next(iter(configs), {}))])
        file.scales = _scales(source, model)
        return file

    def _compare_merged(self, model: GgufModel, bases: list[Path]) -> ConvertedFile:
        """Compare a file with the base plus the adapter, where the command itself has merged the two."""
        base = self._base_of(self._adapters[0]) or next((path for path in bases if path.is_dir()), None)
        if base is None or len(self._adapters) > 1:
            raise Unobserved(
                "several adapters were read" if base else "no base was seen; name it with --input"
            )
        adapter, original = self._adapters[0], _of_folder(files_of(base), base.name)
        files, is_tied = files_of(adapter), bool(original.config.get("tie_word_embeddings"))
        config = Directory(files).mapping("adapter_config.json")
        merged = with_adapter(original.tensors, tensors_of(files, "", "adapter"), config, is_tied=is_tied)
        if merged.gaps:
            raise Unobserved(merged.gaps[0])
        self.used += [adapter, base]
        source = original._replace(
            name=f"{base.name} plus {adapter.name}", tensors=merged.tensors, is_computed=True
        )
        return compared(model, [source], original)

    def of_the_setup(self) -> tuple[Path, Path | None] | None:
        """Return the input whose config and tokenizer the files must have, and for an adapter its base."""
        with_a_record = (path for path in self._inputs.by_path if next(self._inputs.lineage_of(path), None))
        source = next(iter([*self.used, *self._adapters, *self._claimed(self._models), *with_a_record]), None)
        return (
            (source, next(iter(self._models), None) if source in self._adapters else None) if source else None
        )

    def _in_gguf(self, kind: GgufKind) -> list[Path]:
        return [path for path, model in self._ggufs.items() if model.kind == kind]

    def _claimed(self, paths: list[Path]) -> list[Path]:
        """Pick the models that the command means: a fine-tune before any other, and then one that it names.

        What it was seen to read says less, since reading the base instead is the fault to find.
        """
        ranks = {path: (self._is_a_fine_tune(path), path in self._inputs.touched.named) for path in paths}
        best = [path for path in paths if ranks[path] == max(ranks.values())]
        return list({whole_name(str(path)): path for path in best}.values())

    def _original(self, path: Path) -> Original:
        if model := self._ggufs.get(path):
            return Original(f"{path.parent.name}/{path.name}", tensors_of_gguf(model), {}, is_gguf=True)
        return _of_folder(files_of(path), path.name)

    def _is_a_fine_tune(self, path: Path) -> bool:
        """Tell whether a merge, or a training that began from some base, led to an input."""
        for record in (maker.record for maker in self._inputs.lineage_of(path)):
            step = step_in(record)
            if step is None or step.kind == "merge":
                return step is not None or BaseModel.name in record.seen
        return False

    def _find_base(self, path: Path) -> Path | None:
        """Find the base of the training that led to an input, or else the model that a merge started from."""
        if found := base_folder(self._inputs, path):
            return found
        for maker in self._inputs.lineage_of(path):
            step = step_in(record := maker.record)
            if step and step.kind != "merge":
                continue
            for read in (each for each in inputs_in(record) if each.kind == "model" and step):
                places = [place_of(read, maker.folder, self._inputs.touched.here), *self._models]
                for place in filter(Path.is_dir, places):
                    with suppress(OSError):
                        if place != path and content_at(place).sha256 == read.sha256:
                            return place
            break
        return None

    def _kept_before(self, source: Path) -> float | None:
        """Return the share of the update that the steps before this one left in its source."""
        kept = None
        for record in (maker.record for maker in self._inputs.lineage_of(source)):
            for file in evidence_in(record, ConvertedFile):
                if whole_name(Path(file.path).name) == whole_name(source.name):
                    return found.overall if (found := kept_in(file)) else None
            for merge in evidence_in(record, Comparison):
                if (share := share_kept(merge)) is not None:
                    kept = min(max(share, 0.0), 1.0) * (1.0 if kept is None else kept)
            if step_in(record) is None:
                break
        return kept


def _gguf_at(path: Path) -> GgufModel:
    """Read a GGUF file, with the other parts beside it if it is split."""
    if whole_name(path.name) == path.name:
        return read_model(files_of(path), [path.name])
    files = files_of(path.parent)
    return read_model(files, next(parts for parts in parts_by_model(files.tree.sizes) if path.name in parts))


def _of_folder(files: Files, name: str, kind: Kind = "model") -> Original:
    directory, setup = Directory(files), setup_of_folder(files)
    home = "" if entry_of(files, "", kind) else directory.home
    if kind == "model" and directory.mapping(f"{home}config.json").get("quantization_config"):
        raise Unobserved(f"{name} is quantised, in a way that asrun cannot decode")
    tokens = max(setup.tokens) + 1 if setup.tokens else None
    return Original(name, tensors_of(files, home, kind), setup.config, tokens)


def _scales(folder: Path, model: GgufModel) -> tuple[float, float] | None:
    """Return the factor of a module's product in PEFT and in llama.cpp, which knows only one alpha."""
    files, alpha = files_of(folder), finite(model.values.get("adapter.lora.alpha"))
    adapter = AdapterParts(tensors_of(files, "", "adapter"), Directory(files).mapping("adapter_config.json"))
    ranks = {
        module: parts["lora_A"].shape[0] for module, parts in adapter.modules.items() if "lora_A" in parts
    }
    scales = [(adapter.scale(module, rank), alpha / rank if alpha else 1.0) for module, rank in ranks.items()]
    return max(scales, key=lambda both: abs(both[0] - both[1]), default=None)
