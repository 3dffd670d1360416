"""Adapts Unsloth: what the user passes to its loaders and helpers, under the names that they wrote.

Its trainers are transformers' Trainers and its adapters are PEFT's, so those adapters follow the training.
"""

from asrun.frameworks.unsloth.calls import UnslothCalls
from asrun.instrument.registry import Framework
from asrun.instrument.session import SESSION

FRAMEWORK = Framework(
    name="unsloth",
    versions={"unsloth": ">=2026.1,<2027"},
    hooks=SESSION.watcher(UnslothCalls).hooks(),
    model_requests=SESSION.watcher(UnslothCalls).requests_of,
    meanings=SESSION.watcher(UnslothCalls).meanings,
)
