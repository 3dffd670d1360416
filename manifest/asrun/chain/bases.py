"""Finds the base that a fine-tune began from, and compares another model with it, at a later step."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from asrun.chain.inputs import Inputs, files_of
from asrun.chain.lineage import inputs_in, place_of, step_in
from asrun_schema.probe_evidence.merges import BaseComparison
from asrun_verify.errors import CannotJudge, Unobserved
from asrun_verify.storage.parsed_files import Files
from asrun_verify.tensors import model_identity
from asrun_verify.tensors.model_identity import Checkpoint

_EXAMPLES = 3


def trained_base(inputs: Inputs, fine_tune: Path) -> Checkpoint:
    """Identify the base of the nearest training that led to an input. Raises `Unobserved`."""
    for maker in inputs.lineage_of(fine_tune):
        if step_in(maker.record) is None:
            return model_identity.base_of(Files(maker.tree))
    raise Unobserved(
        f"{fine_tune.name} has no record of its base's content, and a name does not identify weights"
    )


def compare_with_trained_base(inputs: Inputs, target: Path, adapter: Path) -> BaseComparison:
    """Compare the model that an adapter is merged into with the one that it was trained on."""
    trained_on = trained_base(inputs, adapter)
    other = model_identity.of_directory(files_of(target), trained_on)
    same, different, unknown = model_identity.compare_weights(trained_on, other)
    return BaseComparison(
        trained_on.name, other.name, len(same), len(unknown), len(different), different[:_EXAMPLES]
    )


def base_folder(inputs: Inputs, fine_tune: Path) -> Path | None:
    """Find on this machine the base of the training that led to an input, such as a merged model or a GGUF.

    Paths and names only suggest folders. One counts if the samples of its tensors are those of the base.
    """
    with suppress(Unobserved):
        base = trained_base(inputs, fine_tune)
        for folder in dict.fromkeys(filter(Path.is_dir, _candidates(inputs, fine_tune, base.name))):
            with suppress(Unobserved, CannotJudge):
                if folder != fine_tune and model_identity.has_samples_of(files_of(folder), base):
                    return folder
    return None


def _candidates(inputs: Inputs, fine_tune: Path, name: str) -> Iterator[Path]:
    here = inputs.touched.here
    yield from (path for path, each in inputs.by_path.items() if each.kind == "model")
    yield here / os.path.expanduser(name)
    for maker in inputs.lineage_of(fine_tune):
        yield from (
            place_of(each, maker.folder, here) for each in inputs_in(maker.record) if each.kind == "model"
        )
        yield maker.folder.parent / name
    cache = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    cache = Path(os.environ.get("HF_HUB_CACHE") or Path(os.environ.get("HF_HOME", cache), "hub")).expanduser()
    with suppress(OSError):
        yield from (cache / f"models--{name.replace('/', '--')}" / "snapshots").iterdir()
