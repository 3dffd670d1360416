"""Makes the fields and takes the evidence of a step that saved a model again, as a cast or a copy does."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from asrun.chain.bases import base_folder
from asrun.chain.inputs import files_of
from asrun.chain.step_fields import StepFields
from asrun.publishing.launches import record_in
from asrun_schema.probe_evidence.merges import Comparison
from asrun_schema.probe_evidence.training import Plan
from asrun_verify.artifacts.run_directory import Directory
from asrun_verify.artifacts.weights import Kind, entry_of, paths_of
from asrun_verify.errors import Unobserved
from asrun_verify.fields.pairing import pairing_by
from asrun_verify.judging.crashes import raise_if_asked
from asrun_verify.record.file_roles import is_weights, role_of
from asrun_verify.record.launches import requests_of
from asrun_verify.settings.naming.aliases import setting_of
from asrun_verify.tensors.comparison_verdicts import fault_in
from asrun_verify.values.wording import listed

_OF_A_TRAINING = ("learning_rate", "max_steps", "num_train_epochs")


def describe_export(step: StepFields) -> None:
    """Compare the saved tensors with those that were read. Where that cannot be done, compare the files."""
    check = "weights_copied"
    with suppress(Unobserved, OSError):
        _require_no_training(step)
        source, comparison = _compare_with_source(step)
        check = step.input_checks[source] = "weights_kept"
        step.evidence.append(comparison)
        for path, each in step.inputs.by_path.items():  # The command may name the model file by file.
            if path.parent == source and each.kind == "file" and not each.unread:
                step.input_checks[path] = "input_read"
    step.add("weights", None, pairing_by([check]), "weights")


def _require_no_training(step: StepFields) -> None:
    """Raise `Unobserved` if the command was meant to train. Its untrained model is then no sound copy."""
    record = record_in(step.inputs.touched.spool_folder)
    settings = {
        *map(setting_of, step.inputs.touched.user_set),
        *(f.setting for f in requests_of(record).values()),
    }
    if Plan.name in record.seen or not settings.isdisjoint(_OF_A_TRAINING):
        raise Unobserved("the command was configured to train, and took no step")


def loaded_inputs(step: StepFields, kind: Kind) -> list[Path]:
    """List the models or adapters whose weights the step was seen to read, or else all that it may have."""
    inputs = step.inputs_of_kind(kind)
    loaded = {path.parent for path in step.inputs.touched.read if is_weights(path.name)}
    return [path for path in inputs if path in loaded] or inputs


def _compare_with_source(step: StepFields) -> tuple[Path, Comparison]:
    """Find the model that the step saved again. Raises `Unobserved` if it may have made a new one."""
    kind: Kind = "model" if entry_of(step.made, Directory(step.made).home, "model") else "adapter"
    folders = loaded_inputs(step, kind)
    parts = {part for folder in folders for part in _parts_of(folder, kind)}
    bare = [path for path in step.inputs_of_kind("file") if is_weights(path.name) and path not in parts]
    sources = [*folders, *bare]
    source, comparison = best_of(sources, lambda each: _compare(step, each, kind))
    # An average of models, or a model with a file of changes applied, differs from each of its sources.
    is_only_source = not bare and len(sources) == 1 and (kind == "model" or not step.inputs_of_kind("model"))
    if fault_in(comparison, "") and not is_only_source:
        raise Unobserved("it was made from several files")
    return source, with_other_files(step, comparison, kind)


def _parts_of(source: Path, kind: Kind) -> list[Path]:
    """List the files that hold a source's weights."""
    return [source / path for path in paths_of(files_of(source), "", kind)] if source.is_dir() else [source]


def _compare(step: StepFields, source: Path, kind: Kind) -> Comparison:
    from asrun_verify.tensors.model_comparison import Model, adapter_in, compare_copy, model_in
    from asrun_verify.tensors.source import tensors_of_file

    require_unchanged(step, source, kind)
    open_folder, files, base = model_in if kind == "model" else adapter_in, files_of(source), None
    found = open_folder(step.made, Directory(step.made).home)
    read = open_folder(files) if source.is_dir() else Model(tensors_of_file(files, source.name), {})
    if kind == "adapter" and found.config.get("r") != read.config.get("r"):
        raise Unobserved("the adapter was given another rank")
    is_cast = {each.dtype for each in found.tensors.values()} != {
        each.dtype for each in read.tensors.values()
    }
    if kind == "model" and is_cast and (folder := base_folder(step.inputs, source)):
        with suppress(Unobserved):
            base = model_in(files_of(folder))
    return compare_copy(found, read, base).evidence


def best_of(sources: list[Path], compare: Callable[[Path], Comparison]) -> tuple[Path, Comparison]:
    """Return the first source that the output agrees with, or else the first. Raises `Unobserved`."""
    if not sources:
        raise Unobserved("no source model was seen; name it with --input")
    try:
        first = sources[0], compare(sources[0])
    except (Unobserved, OSError):
        raise
    except Exception as error:  # The step's record is worth more than this one comparison.
        raise_if_asked(error)
        raise Unobserved(f"the comparison failed: {type(error).__name__}: {error}"[:300]) from None
    for source in sources[1:] if fault_in(first[1], "") else ():
        with suppress(Unobserved, OSError):
            if not fault_in(comparison := compare(source), ""):
                return source, comparison
    return first


def require_unchanged(step: StepFields, source: Path, kind: Kind) -> None:
    """Raise `Unobserved` if the step wrote over the weights that it read: they would match themselves."""
    if any(map(step.inputs.touched.is_new, _parts_of(source, kind))):
        raise Unobserved("the step wrote over the weights that it read")


def with_other_files(step: StepFields, comparison: Comparison, kind: Kind) -> Comparison:
    """Add a gap for the weights that the step wrote beside the compared ones, unless it copied them."""
    made = step.made
    compared = set(paths_of(made, Directory(made).home, kind))
    others = [
        path
        for path in made.tree.sizes
        if is_weights(path) and role_of(path) == "shipped" and path not in compared
    ]
    if others := [path for path in others if not _is_a_copy(step, path)]:
        return replace(comparison, gaps=[*comparison.gaps, f"it also wrote {listed(others, 2)}"])
    return comparison


def _is_a_copy(step: StepFields, path: str) -> bool:
    """Tell whether a file that the step wrote has the bytes of one of that name in an input."""
    digest = step.made.scanner.scan([path], whole=True)[path].sha256
    for files in map(files_of, filter(Path.exists, step.inputs.by_path)):
        sizes = files.tree.sizes
        alike = [
            each
            for each in sizes
            if Path(each).name == Path(path).name and sizes[each] == step.made.tree.sizes[path]
        ]
        alike = [each for each in alike if not step.inputs.touched.is_new(Path(files.tree.location, each))]
        if any(scan.sha256 == digest for scan in files.scanner.scan(alike, whole=True).values()):
            return True
    return False
