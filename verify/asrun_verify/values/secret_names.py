"""Decides which names hold a credential. `token` and `key` are also words of training, so their neighbours
decide.
"""

import re
from functools import lru_cache

from asrun_verify.values.patterns import Pattern


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


_ALWAYS = _set(
    """secret secrets password passwords passwd pwd passphrase credential credentials creds authorization auth
    cookie cookies bearer dsn webhook jwt pw psk passcode passkey"""
)
_ABOUT_ONE = _set(
    """path file filename dir folder name env var type method mode scheme provider backend format len length
    size bits dim count weight loss rate timeout ttl enabled"""
)
"""As the last word, these describe a secret, or make it a word of the task: `secret_name`, `secret_bits`."""
_OF_A_SERVICE = _set(
    """api access secret private account auth oauth session bearer refresh service tracking client app license
    encryption signing ssh sas master admin subscription consumer personal deploy ci bot my user write read
    upload hub hf huggingface git github gitlab gh slack discord telegram wandb comet neptune mlflow clearml
    swanlab openai anthropic gemini cohere azure aws gcp google s3 kaggle databricks"""
)
_OF_THE_DATA = _set(
    """eos bos pad padding unk sep cls mask special added extra stop start end eot eod eoi boi image img video
    audio vision placeholder instance class blank prefix suffix first last next per max min num new text label
    labels target input output prompt response answer question message messages chat content column field data
    dataset metric monitor score reward loss sort group cache split feature state model ignore missing"""
)
_OF_A_PASS = _set("first second third last one two single multi forward backward low high band per each by")
_KEYS = _set("key keys token tokens pat")
_GLUED = Pattern(rf"({'|'.join(sorted(_OF_A_SERVICE))})(key|token|secret|pass|pw)|.*(password|passwd).*")
_WORD = Pattern(r"[Ss]3|[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_PLAIN_WORDS = Pattern(r"_?[A-Za-z][a-z]{0,19}(?:(?:[_./ -]|(?=[A-Z]))[A-Za-z][a-z]{0,19}){0,5}[_.]?\d{0,2}")


def is_secret_name(name: str) -> bool:
    """Tell whether a key's name says that it holds a credential.

    `hub_token`, `wandb.key` and `clientSecret` hold credentials; `eos_token` and `text_key` do not.
    """
    return _reading(name[-200:]) is True


def is_about_a_secret(name: str) -> bool:
    """Tell whether a key such as `password_file` says where a credential is."""
    return is_secret_name(name) or is_secret_name(re.sub(r"(?i)[._-]?(file|path|filename)$", "", name))


def is_secret(name: str, value: str) -> bool:
    """Tell whether a value is a credential, by its name and its look.

    Where the name leaves it open, as `acme_key` does, words and special tokens stay readable.
    """
    if name.lower() in ("p", "k"):  # As flags, these often take a password or a key.
        return len(value) > 5 and not re.search(r"[/\\]|\.[a-z]+$|^[\d.,e-]+$", value)
    if (reading := _reading(name[-200:])) is not None:
        return reading
    return bool(re.fullmatch(r"[\w.:+/=~-]{8,}", value)) and not _PLAIN_WORDS.fullmatch(value)


@lru_cache(maxsize=4096)
def _reading(name: str) -> bool | None:
    """Tell whether a name is a credential's, or return None where the name alone does not tell."""
    *sections, own = ([word.lower() for word in _WORD.findall(part)] for part in name.split("."))
    if not own or own[-1] in _ABOUT_ONE or own[0] in ("max", "min", "num", "n"):
        return False
    if any(part and part[-1] in _ALWAYS for part in sections) or any(map(_GLUED.fullmatch, own)):
        return True
    if _ALWAYS.intersection(own) or (own[-1] == "pass" and _OF_A_PASS.isdisjoint(own[-2:])):
        return True
    words = [word for part in [*sections[-1:], own] for word in part]
    first = len(words) - len(own)
    readings = [
        _of_a_key_or_token(words, at, len(own) == 1) for at in range(first, len(words)) if words[at] in _KEYS
    ]
    if True in readings:
        return True
    is_open = None in readings or "pass" in own or (sections and is_secret_name(name.rpartition(".")[0]))
    return None if is_open else False


def _of_a_key_or_token(words: list[str], at: int, is_alone: bool) -> bool | None:
    """Judge the word `key` or `token` at this place of a name by the words on either side of it."""
    word, before, after = words[at], words[at - 1] if at else "", words[at + 1 : at + 2]
    if word.endswith("s") and before not in ("api", "access", "auth", "secret", "private"):
        return None
    if is_alone and word == "token":
        return True
    if before in _OF_THE_DATA or (word == "token" and after in (["id"], ["ids"])):
        return False
    return True if before in _OF_A_SERVICE or (not before and _OF_A_SERVICE.intersection(after)) else None
