"""Makes the fields and takes the evidence of a step that merged an adapter, or exported a model."""

from contextlib import suppress

from asrun.chain import comparing
from asrun.chain.inputs import files_of
from asrun.chain.step_fields import StepFields
from asrun.chain.touched import record_around
from asrun_schema.probe_evidence.chain import Merge, MergeBase
from asrun_verify.artifacts.tokenizer import saved_templates
from asrun_verify.errors import Unobserved
from asrun_verify.fields.pairing import pairing_by


def describe_merge(step: StepFields) -> None:
    (adapter, *others), bases = step.inputs_of_kind("adapter"), step.inputs_of_kind("model")
    step.add("weights", None, pairing_by(["merge_equal"]), "weights")
    step.input_checks = {adapter: "merge_equal", **dict.fromkeys(bases[:1], "merge_base")}
    if not set(bases[:1]) & set(step.inputs.touched.named):
        step.add("base_model", None, pairing_by(["merge_base"]), None)
    with suppress(Unobserved):
        if trained := saved_templates(files_of(adapter)).get("default"):
            step.add("chat_template", trained.text.strip(), pairing_by(["shipped_template"]), None)
    if others or not bases:
        reason = "several adapters were read" if others else "no base model was seen; name it with --input"
        step.troubles |= dict.fromkeys([Merge.name, MergeBase.name], reason)
        return
    recorded = record_around(adapter, step.inputs.touched.here) or adapter
    step.take(Merge, lambda: comparing.merge(step.made, bases[0], adapter))
    step.take(MergeBase, lambda: comparing.merge_base(bases[0], recorded))


def describe_export(step: StepFields) -> None:
    step.add("weights", None, pairing_by(["weights_copied"]), "weights")
