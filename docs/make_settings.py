"""Writes docs/reference/settings.md from the installed libraries and asrun's tables.

It needs the `train` extra.
"""

import dataclasses
from pathlib import Path

import peft
import transformers
import trl

from asrun_schema.manifest import Paired, Waived
from asrun_verify.checks import resolve
from asrun_verify.fields.pairing import pairing_or_waiver
from asrun_verify.settings.naming.aliases import setting_of

NOT_ON_A_CPU = {
    "needs a CUDA device, or a package that does": """
        use_liger_kernel liger_kernel_config deepspeed fsdp fsdp_config parallelism_config tf32
        optim_target_modules megatron_config megatron_core loftq_config use_qalora qalora_group_size
    """,
}
PREFACE = """# Settings

Every field of three config classes, and what `manifest run` does with it. A field is *paired* with the
[checks](checks.md) that can confirm it, *waived* because it can change neither the weights nor a reported
number, or *not yet paired*: if you set such a field, it is reported as unpaired.

`python docs/make_settings.py` writes this page, here from {versions}.

Of the {total} fields, {waived} are waived and {gpu} cannot be exercised on a CPU. **{paired} of the other
{rest} are paired ({share:.0%}).** A paired field is unobserved in a run that never puts it to use, and
some pairs confirm only some values: `manifest explain CHECK` says what each cannot see.
"""


def row(name: str, prefix: str) -> tuple[str, str]:
    pairing = pairing_or_waiver(prefix + name, None, setting_of(prefix + name), probed=True)
    needs = next((reason for reason, names in NOT_ON_A_CPU.items() if name in names.split()), None)
    if isinstance(pairing, Waived):
        return "waived", pairing.reason
    if isinstance(pairing, Paired):
        first = pairing.checks[0]
        ids = [inner["id"] for inner in first.params["checks"]] if first.id == "any_of" else [first.id]
        ids += [ref.id for ref in pairing.checks[1:] if not resolve(ref).is_guard()]
        return "paired" + " (not on a CPU)" * bool(needs), ", ".join(f"`{check}`" for check in ids)
    return "not yet paired" + " (not on a CPU)" * bool(needs), needs or ""


def page() -> str:
    inherited = {field.name for field in dataclasses.fields(transformers.TrainingArguments)}
    classes = [
        (transformers.TrainingArguments, "", set()),
        (trl.SFTConfig, "", inherited),
        (peft.LoraConfig, "lora.", set()),
    ]
    sections, states = [], []
    for kind, prefix, skipped in classes:
        rows = {
            f.name: row(f.name, prefix) for f in dataclasses.fields(kind) if f.init and f.name not in skipped
        }
        states += [state for state, _ in rows.values()]
        lines = [f"| `{name}` | {state} | {detail} |" for name, (state, detail) in rows.items()]
        note = ["It also has every field of TrainingArguments.", ""] if skipped else []
        sections.append(
            "\n".join(
                [
                    f"## {kind.__name__}",
                    "",
                    *note,
                    "| Field | State | Checks, or the reason |",
                    "|---|---|---|",
                    *lines,
                ]
            )
        )
    paired, rest = states.count("paired"), states.count("paired") + states.count("not yet paired")
    versions = ", ".join(f"{library.__name__} {library.__version__}" for library in (transformers, trl, peft))
    counts = {
        "total": len(states),
        "waived": states.count("waived"),
        "gpu": sum("CPU" in state for state in states),
    }
    return "\n".join(
        [
            PREFACE.format(versions=versions, paired=paired, rest=rest, share=paired / rest, **counts),
            "\n\n".join(sections),
            "",
        ]
    )


if __name__ == "__main__":
    (Path(__file__).parent / "reference/settings.md").write_text(page(), "utf-8")
