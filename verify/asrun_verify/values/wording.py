"""Spells values and lists for messages."""

from collections.abc import Iterable
from typing import Any

from asrun_schema.values import Content
from asrun_verify.values.secrets import redact


def duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"


def shown(value: Any, width: int = 80) -> str:
    """Spell a value on one short line, with any credential in it hidden."""
    if isinstance(value, str) and (len(value) > width or "\n" in value):
        value = Content.of_text(value)
    if isinstance(value, Content):
        return f"{value.name or 'text'} (sha256 {value.sha256[:12]}, {value.size:,} bytes)"
    if isinstance(value, float):
        return f"{value:.10g}"
    if isinstance(value, (list, tuple)):
        text = f"[{', '.join(map(shown, value[:width]))}]"
    elif isinstance(value, dict):
        text = "{" + ", ".join(f"{key}: {shown(item)}" for key, item in list(value.items())[:width]) + "}"
    else:
        text = redact(str(value))
    return text if len(text) <= width else text[: width - 1] + "…"


def listed(names: Iterable[str], most: int = 4) -> str:
    """Join names as `a, b, c, d and 9 more`."""
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def counted(count: int, noun: str) -> str:
    """Spell a count with its noun, as in `1 step`, `2 steps` and `3 processes`."""
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith(('s', 'tch', 'nch')) else 's'}"
