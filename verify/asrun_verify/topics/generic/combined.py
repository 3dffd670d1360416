"""Checks that are made of other checks or fields. The judge unfolds them."""

from typing import Any

from msgspec import to_builtins

from asrun_schema.manifest import CheckRef
from asrun_schema.values import pack
from asrun_verify.checks.base import Check, Outcome
from asrun_verify.context.meaning import MEANS
from asrun_verify.context.sources import Sources
from asrun_verify.errors import Unobserved
from asrun_verify.values.compare import same
from asrun_verify.values.wording import shown


class AnyOf(Check[None], frozen=True):
    """One pair made of true alternatives: any of them can confirm, and any of them can contradict."""

    id = "any_of"
    rules_out = "What the alternative that has evidence rules out."
    cannot_see = "That another alternative's probe never fired."
    next_step = "See the alternative that disagreed."

    checks: list[CheckRef]

    def __post_init__(self) -> None:
        if not self.checks:
            raise ValueError("any_of needs at least one check")


class Means(Check[None], frozen=True):
    """The framework gives the user-set value another meaning, `value`, and its `checks` judge that.

    LLaMA-Factory's `flash_attn: fa2` means `flash_attention_2`, and axolotl's `chat_template: chatml` means
    that template's text.
    """

    id = MEANS
    rules_out = "What its checks rule out."
    cannot_see = "What they cannot see."
    next_step = "See the check that disagreed."

    value: Any
    checks: list[CheckRef]

    def ref(self) -> CheckRef:
        return CheckRef(
            self.id, self.version, {"value": pack(self.value), "checks": to_builtins(self.checks)}
        )


class SameAs(Check[Any], frozen=True):
    """The configured value equals that of another `field`, and takes that field's verdict.

    A chain of fields that comes back to itself, or ends in no evidence, is self-comparing.
    """

    id = "same_as"
    rules_out = "Two names for one thing that drifted apart."
    cannot_see = "What the other field's checks cannot see."
    next_step = "Set both fields from one value."

    field: str

    def gather(self, sources: Sources) -> Any:
        other = sources.context.by_name.get(self.field)
        if other is None:
            raise Unobserved(f"the launch has no field {self.field!r}")
        sources.cite(f"field {self.field}")
        return Sources(sources.context, other).request

    def judge(self, request: Any, evidence: Any) -> Outcome:
        return Outcome(same(request, evidence), f"{self.field} is {shown(evidence)}")
