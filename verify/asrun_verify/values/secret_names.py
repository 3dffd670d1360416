"""Which names hold a credential. `token` and `key` are also words of training, so their neighbours decide."""

import re
from functools import lru_cache


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


_ALWAYS = _set(
    """secret secrets password passwords passwd pwd passphrase credential credentials creds authorization auth
    cookie cookies bearer dsn webhook jwt"""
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
_GLUED = re.compile(rf"({'|'.join(sorted(_OF_A_SERVICE))})(key|token|secret)$|.+(password|passwd)$")
_WORD = re.compile(r"[A-Z]+(?![a-z])\d*|[A-Z]?[a-z]+\d*")
_PLAIN_WORDS = re.compile(r"[A-Za-z][a-z]{0,19}(?:(?:[_./ -]|(?=[A-Z]))[A-Za-z][a-z]{0,19}){0,5}[_.]?\d{0,2}")


def is_secret_name(name: str) -> bool:
    """`hub_token`, `wandb.key` and `clientSecret` hold credentials; `eos_token` and `text_key` do not."""
    return _reading(name[-200:]) is True


def is_secret(name: str, value: str) -> bool:
    """Where the name leaves it open, as `acme_key` does, words and special tokens stay readable."""
    if (reading := _reading(name[-200:])) is not None:
        return reading
    return bool(re.fullmatch(r"[\w.:+/=~-]{8,}", value)) and not _PLAIN_WORDS.fullmatch(value)


@lru_cache(maxsize=4096)
def _reading(name: str) -> bool | None:
    """None where the name alone does not tell."""
    *sections, own = ([word.lower() for word in _WORD.findall(part)] for part in name.split("."))
    if not own or own[-1] in _ABOUT_ONE or own[0] in ("max", "min", "num", "n"):
        return False
    words = [word for part in [*sections, own] for word in part]
    if own[-1] in _ALWAYS or (own[-1] == "pass" and not _OF_A_SERVICE.union(["db"]).isdisjoint(words)):
        return True
    if any(part and part[-1] in _ALWAYS for part in sections) or _GLUED.fullmatch(own[-1]):
        return True
    if len(own) > 1 and own[-2] in _ALWAYS | {"key", "token"} and own[-1] in ("id", "url", "value", "string"):
        return own[-2] in _ALWAYS or (own[-2:] != ["token", "id"] and is_secret_name("_".join(own[:-1])))
    if own[-1] in ("key", "token", "keys", "tokens", "pat"):
        return _of_a_key_or_token(words, is_alone=len(own) == 1)
    return (
        None if _ALWAYS.intersection(own) or (sections and is_secret_name(name.rpartition(".")[0])) else False
    )


def _of_a_key_or_token(words: list[str], is_alone: bool) -> bool | None:
    *before, last = words
    if last.endswith("s") and before[-1:] not in (["api"], ["access"], ["auth"], ["secret"], ["private"]):
        return None
    if is_alone and last == "token":
        return True
    if before and before[-1] in _OF_THE_DATA:
        return False
    return True if before and before[-1] in _OF_A_SERVICE else None
