"""Records how each tokenizer that is saved cuts texts, to be compared with the training's."""

from pathlib import Path
from typing import Any

from asrun.instrument.evidence import emit, log
from asrun.instrument.patch import Watch
from asrun.instrument.session import SESSION, Watcher
from asrun.recorder.content import content_of
from asrun.recorder.trial_texts import trials_of
from asrun_schema.probe_evidence.tokens import SavedTokenizer


class TokenizerSaves(Watcher):
    """Tries each tokenizer as it is saved.

    The file alone would not do: transformers rebuilds the rules of some tokenizers when it loads them, so a
    copy of the very file that the training loaded can cut texts otherwise than the training did.
    """

    def __init__(self) -> None:
        self.so_far: dict[str, SavedTokenizer] = {}
        """By the digest of the file. A training that starts later records them then."""

    def note(self, tokenizer: Any, path: Path) -> None:
        saved = SavedTokenizer(content_of(path).sha256, trials_of(tokenizer.backend_tokenizer))
        is_new = saved.sha256 not in self.so_far
        self.so_far[saved.sha256] = saved
        if is_new and SESSION.latest and SESSION.latest.log is log():
            emit(saved, "save_pretrained")


def save_pretrained(tokenizer: Any, *_: Any, **__: Any) -> Watch:
    """Watch a tokenizer's `save_pretrained`, which returns the paths that it wrote."""
    written = yield
    for path in map(Path, filter(None, written or ())):
        if path.name == "tokenizer.json" and path.is_file() and hasattr(tokenizer, "backend_tokenizer"):
            SESSION.watcher(TokenizerSaves).note(tokenizer, path)
