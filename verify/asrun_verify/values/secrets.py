"""Recognises credentials, by the name that they go under and by their own shape."""

import re

REDACTED = "<redacted>"
_SECRET_NAME = re.compile(
    r"(.*[._-])?(token|secret|password|passwd|pwd|credentials?|authorization|auth"
    r"|(api|access|secret|private|account|wandb|openai)[_-]?key([_-]id)?)",
    re.IGNORECASE,
)
_SECRET_TOKEN = re.compile(
    r"(.*\.)?-*token|.*(hub|hf|huggingface|auth|access|api|session|bearer|refresh|secret|private|service"
    r"|tracking|git(hub|lab)?|gh|slack|wandb|comet|neptune|bot|my|user|write|read|upload)[_-]?token",
    re.IGNORECASE,
)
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
    r"(?<=://)[^/\s:@]{20,500}(?=@)",
    r"(?<=[?&])(?i:[\w-]{0,30}(?:token|signature|sig|key|credential|secret|password))=[^&\s]+",
    r"(?<=[Bb]earer )[\w.~+/=-]{8,}",
]
_ANY = "|".join([*SHAPES.values(), *_IN_CONTEXT])


def is_secret_name(name: str) -> bool:
    """`hub_token` and `--api-key` hold credentials; `eos_token` and `max_tokens` do not."""
    if name.lower().endswith("token"):
        return bool(_SECRET_TOKEN.fullmatch(name))
    return bool(_SECRET_NAME.fullmatch(name))


def redact(text: str) -> str:
    return re.sub(_ANY, REDACTED, text) if len(text) > 8 else text
