"""Recognises credentials, in a text: by their own shape, or by the name before them."""

import re

from asrun_verify.values.secret_names import is_secret

REDACTED = "<redacted>"
SHAPES = {
    "a Hugging Face token": r"\b(?:hf_|api_org_)[A-Za-z0-9]{20,}",
    "a GitHub token": r"\b(?:gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,})",
    "a GitLab token": r"\bglpat-[\w-]{20,}",
    "an AWS access key": r"\b(?:AKIA|ASIA)[A-Z0-9]{16}\b",
    "a Google API key": r"\bAIza[\w-]{35}",
    "an API key": r"\b(?:sk-(?=[\w-]{0,60}\d)[\w-]{32,}|wandb_v1_\w{30,})",
    "a Slack token": r"\bxox[abprs]-[\w-]{10,}",
    "a private key": r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[^-]*",
    "a password in a URL": r"(?<=://)[^/\s:@]{0,200}:[^/\s@]{1,500}(?=@)",
}
_IN_CONTEXT = [
    r"(?<=://)[^/\s:@]{0,200}:(?!\d+/)\S{1,500}(?=@[\w.-])",
    r"(?<=://)(?!git@)[^/\s:@]{8,500}(?=@)",
    r"(?<=[?&])(?i:[\w-]{0,30}(?:signature|sig|credential)|key|code)=[^&\s]+",
    r"(?<=[Bb]earer )[\w.~+/=-]{8,}",
    r"(?<![\w/:.-])[\w.-]{1,100}:[^\s/@<]{1,500}(?=@(?!sha256:)\w)",
    r"(?<![\w/.-])\w{1,100}/[^\s/@<]{1,500}(?=@(?://|[\w.-]+:\d|[\w-]+\.[a-z]))",
    r"\beyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*",
    r"(?<=hooks\.slack\.com/)\S+|(?<=/api/webhooks/)\S+|(?<=api\.telegram\.org/bot)[^/\s]+",
]
_ANY = "|".join([_IN_CONTEXT[0], *SHAPES.values(), *_IN_CONTEXT[1:]])
_NAMED = r"""(?x)
    (?<![\w.-]) (?: (?P<flag> --?[A-Za-z][\w.-]{0,100} ) [ \t]+ (?!-)
                  | (?P<name> [\w.-]{1,100} ) \\?["']? [ \t]* (?: = | :(?!//) ) [ \t]* )
    (?= (?: \[ [ ]* )? (?: \\?" (?P<double> [^"\\]+ ) | ' (?P<single> [^']+ )
                         | (?P<bare> (?: (?:Basic|Bearer|[Tt]oken) [ ] )? [^\s"'&;,{\[(] [^\s"'&;,}]* ) ) )"""
_PROSE = re.compile(r"[A-Za-z]+: ")


def redact(text: str) -> str:
    text = re.sub(_ANY, REDACTED, text) if len(text) > 8 else text
    return _without_named(text) if "=" in text or ":" in text or " " in text else text


def _without_named(text: str) -> str:
    """Hide the values that follow a credential's name, as in `--token x`, `API_KEY=x`, `?password=x` and
    `{"secret": "x"}`.
    """
    kept, done = [], 0
    for match in re.finditer(_NAMED, text):
        name, value = match["flag"] or match["name"], str(match.lastgroup)
        if _PROSE.fullmatch(match[0]) and value == "bare" and match[value].isalpha() and match.start():
            continue  # "no such token: it is absent"
        if match.start() >= done and is_secret(name, match[value]):
            kept += [text[done : match.start(value)], REDACTED]
            done = match.end(value)
    return "".join(kept) + text[done:]
