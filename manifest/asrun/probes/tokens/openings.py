"""Tells whether a text begins as a chat template begins a conversation, with its default system prompt."""

from asrun.probes.tokens.roles import Render
from asrun.probes.tokens.templates import squeezed

_SHORTEST_HEADER = 4
"""A text may begin with fewer of an opening's last characters by chance."""


class Opening:
    """Holds what a template puts before the first question of a conversation that has no system turn."""

    def __init__(self, render: Render, question: str, answer: str, start_token: str | None) -> None:
        self._start = squeezed(start_token or "")
        exchange = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        self._render, self._exchange = render, exchange
        before, found, rest = squeezed(render(exchange * 2) or "").partition(squeezed(question))
        self.text = self._without_start(before) if found else ""
        self._begins_any_question = self.text in rest
        self._before_system = ""

    def learn_system_turn(self, words: str) -> None:
        """Find what the template puts before a system turn, which `lacks_system_turn` needs."""
        text = squeezed(self._render([{"role": "system", "content": words}, *self._exchange]) or "")
        before, found, _ = text.partition(squeezed(words))
        self._before_system = self._without_start(before) if found else ""

    def begins(self, text: str) -> bool:
        """Tell whether a squeezed text has this opening, and so no other system prompt."""
        if self._begins_any_question:
            return self._without_start(text).startswith(self.text)
        return self.text in text

    def lacks_system_turn(self, text: str) -> bool:
        """Tell whether a squeezed text begins with a question, where the template has a system turn first."""
        if self._before_system in text or self._before_system not in self.text:
            return False
        ends = (self.text[at:] for at in range(1, len(self.text) - _SHORTEST_HEADER + 1))
        return self._without_start(text).startswith(tuple(ends))

    def _without_start(self, text: str) -> str:
        while self._start and text.startswith(self._start):
            text = text.removeprefix(self._start)
        return text
