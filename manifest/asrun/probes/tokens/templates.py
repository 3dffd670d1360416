"""Watches the chat template where it is used: in transformers' renderer, in every process that encodes."""

import hashlib
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from asrun.instrument.evidence import emit, log
from asrun.instrument.patch import watched
from asrun.instrument.registry import Hook
from asrun.instrument.session import SESSION, Watcher
from asrun.probes.tokens.data_roles import DataRoles
from asrun.recorder.stamps import is_worker
from asrun_schema.probe_evidence.tokens import Template
from asrun_schema.values import Content

_USER, _ANSWER = "Qzuser", "Qzanswer"
_EXCHANGE = [{"role": "user", "content": _USER}, {"role": "assistant", "content": _ANSWER}]
_CONVERSATIONS = [
    (_EXCHANGE, False),
    (_EXCHANGE[:1], True),
    (_EXCHANGE * 2, False),
    ([{"role": "system", "content": "Qzsystem"}, *_EXCHANGE], False),
]
"""These are the trial conversations, each with whether it ends in a generation prompt."""
_A_GLANCE = 2
"""This many renderings do not count: a script may print samples in a template that it does not train with."""
Conversation = list[dict[str, Any]]


class _TemplateUse(NamedTuple):
    """Names a template in one launch of one process, so that a forked worker reports its own use."""

    pid: int
    launch: str
    template: str


class TemplateRenderer(Watcher):
    """Records which chat templates encode training data, and renders trial conversations with them."""

    def __init__(self) -> None:
        self.paused = False
        """Set this while renderings are not training data: in TRL's trials, evaluation, or after training."""
        self.renders = 0
        """This counts the calls of transformers' renderer, whatever they were for."""
        self._render: Callable[..., Any] | None = None
        self._encoding_depth = 0
        self._is_scoring = False
        self._uses: Counter[_TemplateUse] = Counter()

    def hooks(self) -> list[Hook]:
        return [Hook("transformers.utils.chat_template_utils", self._install, [Template])]

    @contextmanager
    def encoding(self) -> Iterator[None]:
        """Count whatever the block renders as training data, even while paused."""
        self._encoding_depth += 1
        try:
            yield
        finally:
            self._encoding_depth -= 1

    @contextmanager
    def scoring(self) -> Iterator[None]:
        """Count nothing that the block renders as training data: a reward model has its own template."""
        before, self._is_scoring = self._is_scoring, True
        try:
            yield
        finally:
            self._is_scoring = before

    def rendered(self) -> list[str]:
        """List the templates that this process has encoded examples with."""
        return [use.template for use, count in self._uses.items() if count > _A_GLANCE]

    def add_rendered(self, templates: list[str]) -> None:
        """Count the templates that a fork has rendered, and reported, on this process's behalf."""
        for template in templates:
            self._uses[_TemplateUse(os.getpid(), log().stamp.id, template)] += _A_GLANCE + 1

    def was_rendered(self, template: object) -> bool:
        """Tell whether this process has encoded examples with the template."""
        return template in self.rendered()

    def text_of(self, configured: Any) -> str | None:
        """Return the text of a configured template or of its file, if it is one that can be rendered."""
        is_file = isinstance(configured, (str, Path)) and os.path.isfile(configured)
        template = Path(configured).read_text("utf-8-sig") if is_file else configured
        return template if isinstance(template, str) and "{" in template and self._render else None

    def render(self, template: str, tokenizer: Any, messages: Conversation) -> str | None:
        """Render a conversation with the tokenizer's special tokens. Return None if the template refuses."""
        return self._try(template, messages, False, tokenizer.special_tokens_map)

    def report(self, template: str, role: str) -> None:
        """Record a digest of the template, and one of what it makes of some trial conversations."""
        texts = [self._try(template, messages, prompt, {}) for messages, prompt in _CONVERSATIONS]
        rendering = hashlib.sha256(repr(texts).encode()).hexdigest()[:16] if texts[0] else None
        emit(
            Template(Content.of_text(template).sha256, rendering, role),
            "the template renderer" if role == "rendered" else role,
        )

    def report_swapped(self, trainer: Any) -> None:
        """Record the template that a trainer of TRL uses in place of the tokenizer's, if it has one."""
        if isinstance(swapped := vars(trainer).get("chat_template"), str):
            self.report(swapped, "swapped")

    def marker_of(self, template: str, tokenizer: Any) -> str:
        """Return the text that the template puts between a question and its answer, without white space."""
        texts = (self.render(template, tokenizer, messages) for messages, _ in _CONVERSATIONS[::2])
        between = [text.partition(_USER)[2].partition(_ANSWER)[0] for text in texts if text]
        return squeezed(os.path.commonprefix(between))  # noqa: RUF071 - these are texts, not paths

    def _install(self, module: ModuleType) -> None:
        """Wrap the renderer where it is defined, and in the modules that have imported it by name."""
        self._render = original = module.render_jinja_template
        wrapper = watched(original, self._rendering, Template)
        importers = ("transformers.tokenization_utils_base", "transformers.processing_utils")
        for holder in (module, *map(sys.modules.get, importers)):
            if holder and vars(holder).get("render_jinja_template") is original:
                vars(holder)["render_jinja_template"] = wrapper

    def _rendering(
        self,
        conversations: Any,
        tools: Any = None,
        documents: Any = None,
        chat_template: Any = None,
        *_: Any,
        **__: Any,
    ) -> None:
        """Count a use of the template, and report it once it is more than a glance."""
        self.renders += 1
        encoding = bool(self._encoding_depth) or is_worker()
        if not self._is_scoring and (encoding or not self.paused):
            SESSION.watcher(DataRoles).note_conversations(conversations)
        if not self._is_scoring and (encoding or not (self.paused or log().step)):
            use = _TemplateUse(os.getpid(), log().stamp.id, chat_template)
            before = self._uses[use]
            self._uses[use] += _A_GLANCE + 1 if encoding else len(conversations)
            if before <= _A_GLANCE < self._uses[use]:
                self.report(chat_template, "rendered")

    def _try(self, template: str, messages: Conversation, prompt: bool, tokens: dict[str, Any]) -> str | None:
        """Render with these special tokens, or with stand-ins if there are none.

        A processor's template may show a turn's words only if they come as a list of parts.
        """
        tokens = tokens or {"bos_token": "<bos>", "eos_token": "<eos>"}
        in_parts = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
        texts = []
        for conversation in (messages, in_parts) if self._render else ():
            with suppress(Exception):  # A template may refuse a system turn, or content of that form.
                options = {"chat_template": template, "add_generation_prompt": prompt, **tokens}
                texts.append(str(self._render([conversation], **options)[0][0]))  # type: ignore[misc]
                if any(each["content"] and each["content"] in texts[-1] for each in messages):
                    return texts[-1]
        return texts[0] if texts else None


def squeezed(text: str) -> str:
    """Remove white space and case from a text, since tokenizers differ on both."""
    return "".join(text.split()).lower()
