"""Makes the fields and takes the evidence of a step that merged an adapter into a model."""

from pathlib import Path

from asrun.chain.bases import compare_with_trained_base
from asrun.chain.exports import best_of, loaded_inputs, require_unchanged, with_other_files
from asrun.chain.inputs import files_of
from asrun.chain.step_fields import StepFields
from asrun_schema.probe_evidence.merges import BaseComparison, Comparison
from asrun_verify.artifacts.run_directory import Directory
from asrun_verify.errors import Unobserved
from asrun_verify.fields.pairing import pairing_by


def describe_merge(step: StepFields) -> None:
    (adapter, *others), bases = loaded_inputs(step, "adapter"), loaded_inputs(step, "model")
    step.add("weights", None, pairing_by(["merge_equal"]), "weights")
    base = next(iter(bases), None)
    try:
        if others or not bases:
            raise Unobserved(
                "several adapters were read" if others else "no base model was seen; name it with --input"
            )
        base, comparison = best_of(bases, lambda each: _compare(step, each, adapter))
        step.evidence.append(with_other_files(step, comparison, "model"))
    except (Unobserved, OSError) as reason:
        step.troubles[Comparison.name] = str(reason)
    step.input_checks = {adapter: "merge_equal", **({base: "merge_base"} if base else {})}
    if base not in step.inputs.touched.named:
        step.add("base_model", None, pairing_by(["merge_base"]), None)
    if base and not others:
        step.take(BaseComparison, lambda: compare_with_trained_base(step.inputs, base, adapter))
    else:
        step.troubles[BaseComparison.name] = step.troubles[Comparison.name]


def _compare(step: StepFields, base: Path, adapter: Path) -> Comparison:
    from asrun_verify.tensors.model_comparison import adapter_in, compare_merge, model_in

    require_unchanged(step, base, "model")
    merged = model_in(step.made, Directory(step.made).home)
    return compare_merge(merged, model_in(files_of(base)), adapter_in(files_of(adapter))).evidence
