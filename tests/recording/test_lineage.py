"""The base of a merge, and the checkpoint that a borrowed setting was written for."""

from pathlib import Path

import msgspec
import numpy as np
import pytest
from safetensors.numpy import save_file

import asrun
from asrun import checks
from asrun.recorder import journal
from asrun_schema.probe_evidence.merges import BaseChecksums
from asrun_verify.artifacts import fingerprint
from asrun_verify.storage.locations import open_tree
from asrun_verify.storage.parsed_files import Files
from asrun_verify.tensors.base_checksums import checksums_of
from asrun_verify.topics.weights.lineage import GivenBase
from small_runs import field_of, model, pairs, said, start, tensors

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

KNOWN = asrun.waive("not under test")


def as_loaded(weights):
    def row(values):
        picked = values.reshape(-1)[list(fingerprint.positions(values.size))]
        return [str(values.dtype), list(values.shape), fingerprint.sample(picked.tolist())]

    return {name: row(values) for name, values in weights.items()}


@pytest.fixture(params=["a path", "a text", "loaded", "loaded in float16"])
def adapter(request):
    base, run = model("trained-on/model-7b"), start("adapter", seed=9)
    if request.param.startswith("loaded"):
        weights = tensors(dtype="float16" if "16" in request.param else "float32")
        weights["score.weight"] = np.ones((2, 40), "float32")
        journal.current().probe("probe.base", {"name": "org/model-7b", "tensors": as_loaded(weights)})
        checksums = msgspec.to_builtins(BaseChecksums(checksums_of(Files(open_tree(base)))))
        journal.current().probe(BaseChecksums.name, checksums)
    else:
        run.configure("base_model", base if request.param == "a path" else str(base), KNOWN)
    run.save()
    return "adapter"


def merge(source, target, folder="merged"):
    run = start(folder)
    run.configure("merge_into", target, checks.base_of(source))
    return run.save()


def test_a_merge_into_other_weights_under_the_same_name(adapter):
    report = merge(adapter, model("instruct/model-7b", seed=3))
    assert pairs(report, "merge_into") == {"base_of": "contradicted"}
    assert "3 of 3 tensors differ" in said(report)


def test_a_merge_into_the_base_renamed_and_sharded_anew(adapter):
    assert merge(adapter, model("quite-another-name", shards=2)).ok


def test_a_merge_into_a_base_that_differs_only_between_the_samples(adapter):
    weights = tensors()
    max(weights.values(), key=np.size).ravel()[1] += 1
    save_file(weights, model("edited") / "model.safetensors")
    assert pairs(merge(adapter, Path("edited")), "merge_into") == {"base_of": "contradicted"}


def test_a_base_of_which_only_samples_were_recorded_confirms_nothing():
    run = start("adapter")
    journal.current().probe("probe.base", {"name": "org/model-7b", "tensors": as_loaded(tensors())})
    run.save()
    report = merge("adapter", model("base"))
    assert (pairs(report, "merge_into"), "were sampled" in said(report)) == ({"base_of": "unobserved"}, True)


def test_a_merge_back_toward_the_base_follows_the_merge_to_it(adapter):
    merge(adapter, model("base"))
    assert merge("merged", Path("base"), "soup").ok
    assert not merge("merged", model("instruct", seed=3), "soup").ok


def test_weights_with_no_safetensors_are_known_by_their_files():
    for folder, data in {"base": b"one", "copy": b"one", "other": b"two"}.items():
        Path(folder).mkdir()
        Path(folder, "pytorch_model.bin").write_bytes(data)
    run = start("adapter")
    run.configure("base_model", Path("base"), KNOWN)
    run.save()
    assert pairs(merge("adapter", Path("copy")), "merge_into") == {"base_of": "confirmed"}
    assert pairs(merge("adapter", Path("other")), "merge_into") == {"base_of": "contradicted"}


def test_a_name_confirms_nothing(adapter):
    assert "not a local folder" in said(merge(adapter, "org/model-7b"))
    assert "no record of its base's content" in said(merge(model("unrecorded"), model("base")))


@pytest.mark.parametrize(("seed", "verdict"), [(0, "confirmed"), (3, "contradicted")])
def test_the_base_that_the_auditor_gives_is_held_to_the_adapters_record(adapter, seed, verdict):
    run = start("merged")
    run.configure("merge", None, GivenBase())
    run.save()
    report = asrun.verify("merged", base=model("given", seed), adapter=adapter)
    assert pairs(report, "merge") == {"given_base": verdict}


def test_a_large_tensor_is_read_by_seeking():
    weights = {"w": np.random.default_rng(0).standard_normal((700, 500)).astype("float32")}
    Path("large").mkdir()
    save_file(weights, "large/model.safetensors")
    assert fingerprint.of_directory(Files(open_tree("large")))["w"][2] == as_loaded(weights)["w"][2]


def borrowing(check):
    run = start()
    run.configure("base_model", model("base"), KNOWN)
    run.configure("rows", 2, checks.count(), check)
    return run.save()


def axes(report):
    figures = next(pair for pair in field_of(report, "rows").pairs if pair.check == "borrowed").figures
    return figures["differs"], figures["unknown"]


def test_a_recipe_for_another_kind_of_model_has_its_differences_listed():
    recipe = model("big", seed=4, width=80, model_type="mixtral", num_local_experts=8)
    report = borrowing(checks.borrowed(recipe))
    assert report.ok
    assert axes(report) == (["architecture", "mixture", "size", "weights"], [])
    assert "mixture (dense, not mixture of experts), size (4,800 parameters, not 19,200)" in said(
        report, "warning"
    )
    assert pairs(borrowing(checks.borrowed(recipe, same=["mixture"])), "rows")["borrowed"] == "contradicted"


def test_a_recipe_for_this_very_checkpoint_is_quiet():
    report = borrowing(checks.borrowed(model("recipe"), same=["architecture", "mixture", "size", "weights"]))
    assert (pairs(report, "rows")["borrowed"], axes(report)) == ("confirmed", ([], []))
    assert "written for" not in said(report, "warning")


def test_a_recipe_known_only_by_its_config_or_by_hearsay():
    (model("recipe", width=80) / "model.safetensors").unlink()
    assert axes(borrowing(checks.borrowed("recipe"))) == (["size"], ["weights"])
    hearsay = checks.borrowed("org/model-70b", architecture="llama", parameters=70e9)
    assert axes(borrowing(hearsay)) == (["size"], ["mixture", "weights"])


def test_a_run_that_names_no_base_is_described_by_its_own_config():
    run = start()
    run.configure("rows", 2, checks.count(), checks.borrowed(model("recipe", model_type="mixtral")))
    assert axes(run.save()) == (["architecture"], ["weights"])


def test_the_bases_own_architecture_outranks_that_of_what_shipped():
    run = start()
    run.configure("base_model", model("base", model_type="mistral"), KNOWN)
    run.configure("rows", 2, checks.count(), checks.borrowed(model("recipe", model_type="mistral")))
    assert axes(run.save()) == ([], [])
