"""The chat template at its point of use, the renderer, in every process that encodes."""

import hashlib
import os
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from asrun.instrument.evidence import emit, guarded, log
from asrun.instrument.patch import watched
from asrun.recorder.stamps import is_worker
from asrun_schema.probe_evidence.tokens import Template, TemplateMarkers
from asrun_schema.values import Content

_USER, _ANSWER = "Qzuser", "Qzanswer"
_EXCHANGE = [{"role": "user", "content": _USER}, {"role": "assistant", "content": _ANSWER}]
_CONVERSATIONS = [
    (_EXCHANGE, False),
    (_EXCHANGE[:1], True),
    (_EXCHANGE * 2, False),
    ([{"role": "system", "content": "Qzsystem"}, *_EXCHANGE], False),
]
_A_GLANCE = 2
"""A script may print a sample or two under a template that it does not train with."""


class _State:
    def __init__(self) -> None:
        self.render: Any = None
        self.mapping = 0
        """The depth of `datasets.map` calls."""
        self.paused = self.scoring = False
        self.renders = 0
        self.counts: Counter[tuple[int, str, str]] = Counter()


_STATE = _State()


def set_paused(paused: bool) -> bool:
    """Pause while renderings are not training data: TRL's own trials, evaluation, and after the training.

    Returns whether it was paused before.
    """
    before, _STATE.paused = _STATE.paused, paused
    return before


@contextmanager
def encoding() -> Iterator[None]:
    """Whatever is rendered inside is training data, even while paused."""
    _STATE.mapping += 1
    try:
        yield
    finally:
        _STATE.mapping -= 1


@contextmanager
def scoring() -> Iterator[None]:
    """Nothing that is rendered inside is training data: a reward model has a template of its own."""
    before, _STATE.scoring = _STATE.scoring, True
    try:
        yield
    finally:
        _STATE.scoring = before


def was_rendered(template: Any) -> bool:
    """Tell whether this process has encoded examples with the template."""
    return any(key[2] == template and count > _A_GLANCE for key, count in _STATE.counts.items())


def render_count() -> int:
    return _STATE.renders


def install(module: ModuleType) -> None:
    _STATE.render = module.render_jinja_template
    wrapper = watched(_STATE.render, _rendering, Template)
    for name in ("utils.chat_template_utils", "tokenization_utils_base", "processing_utils"):
        holder = module if name.startswith("utils") else sys.modules.get(f"transformers.{name}")
        if holder and vars(holder).get("render_jinja_template") is _STATE.render:
            vars(holder)["render_jinja_template"] = wrapper


def _rendering(
    conversations: Any,
    tools: Any = None,
    documents: Any = None,
    chat_template: Any = None,
    *_: Any,
    **__: Any,
) -> None:
    _STATE.renders += 1
    encoding = bool(_STATE.mapping) or is_worker()
    if not _STATE.scoring and (encoding or not (_STATE.paused or log().step)):
        key = os.getpid(), log().stamp.id, chat_template
        before = _STATE.counts[key]
        _STATE.counts[key] += _A_GLANCE + 1 if encoding else len(conversations)
        if before <= _A_GLANCE < _STATE.counts[key]:
            report(chat_template, "rendered")


def report(template: str, role: str) -> None:
    texts = [_render(template, messages, prompt) for messages, prompt in _CONVERSATIONS]
    rendering = hashlib.sha256(repr(texts).encode()).hexdigest()[:16] if texts[0] else None
    emit(
        Template(Content.of_text(template).sha256, rendering, role),
        "the template renderer" if role == "rendered" else role,
    )


def _render(template: str, messages: list[dict[str, str]], prompt: bool, **tokens: Any) -> str | None:
    tokens = tokens or {"bos_token": "<bos>", "eos_token": "<eos>"}
    try:
        return str(
            _STATE.render([messages], chat_template=template, add_generation_prompt=prompt, **tokens)[0][0]
        )
    except Exception:  # A template may refuse a system turn, or want content of another form.
        return None


def text_of(value: Any) -> str | None:
    """`value` is a configured template, or its file."""
    is_file = isinstance(value, (str, Path)) and os.path.isfile(value)
    template = Path(value).read_text("utf-8-sig") if is_file else value
    return template if isinstance(template, str) and "{" in template and _STATE.render else None


def rendered(template: str, tokenizer: Any, messages: list[dict[str, str]]) -> str | None:
    return _render(template, messages, False, **tokenizer.special_tokens_map)


def report_request(value: Any, tokenizer: Any, examples: list[list[int]]) -> None:
    """`value` is the configured template, or its file. `examples` are the first that were fed."""
    with guarded(Template):
        if template := text_of(value):
            report(template, "known")
            if tokenizer is not None and examples:
                _look_for_markers(template, tokenizer, examples)


def _look_for_markers(template: str, tokenizer: Any, examples: list[list[int]]) -> None:
    """Examples encoded earlier show their template by the text between a question and its answer."""
    with guarded(TemplateMarkers):
        texts = [
            _render(template, messages, prompt, **tokenizer.special_tokens_map)
            for messages, prompt in _CONVERSATIONS[::2]
        ]
        between = [text.partition(_USER)[2].partition(_ANSWER)[0] for text in texts if text]
        marker = os.path.commonprefix(between)  # noqa: RUF071 - these are texts, not paths
        if marker.strip():
            expected = "".join(marker.split()).lower()
            found = sum(expected in "".join(tokenizer.decode(ids).split()).lower() for ids in examples)
            emit(
                TemplateMarkers(Content.of_text(template).sha256, len(examples), found),
                "the first examples fed",
            )
