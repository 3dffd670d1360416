"""Configs that Hydra and OmegaConf put together from several files and overrides.

No interpolation is resolved here, since a resolver can run any code: what the program resolves is noted.
"""

import sys
import weakref
from types import ModuleType
from typing import Any

from asrun.capture import authors, config_files
from asrun.instrument.patch import Watch, wrap
from asrun.instrument.registry import Hook
from asrun_schema.manifest import Source
from asrun_schema.probe_evidence.base import FLAGS
from asrun_verify.fields.from_config import digest_of, flatten

RESOLVED: dict[tuple[str, str], Any] = {}
"""By a key's last part and its interpolation: what the program got when it first read it."""
_MOST_RESOLVED = 2000
_in_a_job = False
_overrides: list[weakref.ref[Any]] = []
"""The configs that were made of command-line words."""


def _raw(node: Any) -> Any:
    return sys.modules["omegaconf"].OmegaConf.to_container(node, resolve=False)


def _take(document: Any, where: str, choices: Any = (), whole: bool = False) -> None:
    values = dict(flatten(document))
    source = Source(where, digest_of(values, repr(values).encode(errors="replace")))
    names = frozenset(name.replace("-", "_") for name in choices)
    config_files.composed(config_files.Config(values, source, names, whole))


def _take_hydras(config: Any) -> None:
    document = _raw(config)
    hydra = document.pop("hydra")
    name = str(hydra["job"]["config_name"] or "config").removesuffix(".yaml")
    choices = [*hydra["runtime"]["choices"], "config_name", "config_path", "config_dir", "multirun"]
    _take(document, f"{name}.yaml, as Hydra composed it", choices, whole=_in_a_job)


def _starting_job(_holder: Any, cfg: Any) -> None:
    global _in_a_job
    _in_a_job = True
    _take_hydras(cfg)


def _may_be_the_runs() -> bool:
    """A config that is composed beside a job's own, as for a pretrained part, is not the run's."""
    return not _in_a_job and authors.origin_of_call() == "captured"


def _composing(*_: Any, **__: Any) -> Watch:
    config = yield
    if _may_be_the_runs():
        _take_hydras(config)


def _from_words(*_: Any, **__: Any) -> Watch:
    config = yield
    _overrides[:] = [*_overrides[-7:], weakref.ref(config)]


def _merging(*configs: Any, **_: Any) -> Watch | None:
    """Of all that a program merges, the run's config is the one that takes the command line."""
    return _merged() if any(ref() is config for ref in _overrides for config in configs) else None


def _merged() -> Watch:
    config = yield
    if _may_be_the_runs():
        document = _raw(config)
        if schema := _schema_defaults(config):
            document = {name: value for name, value in flatten(document) if (name, value) not in schema}
        _take(document, "the config, as OmegaConf merged it")


def _schema_defaults(config: Any) -> list[tuple[str, Any]]:
    """A dataclass that gives the config its types fills it with defaults, which nobody typed."""
    omegaconf = sys.modules["omegaconf"].OmegaConf
    kind = omegaconf.get_type(config)
    return [] if kind in (dict, None) else list(flatten(_raw(omegaconf.structured(kind))))


def _resolving(_container: Any, *args: Any, **options: Any) -> Watch:
    node = yield
    value = options["value"] if "value" in options else args[1]
    key = str(value._key()), str(value._value())
    if node is not None and key not in RESOLVED and len(RESOLVED) < _MOST_RESOLVED:
        got = node._value()
        if isinstance(got, (bool, int, float, str)):
            RESOLVED[key] = got


def _install_omegaconf(module: ModuleType) -> None:
    wrap(module.OmegaConf, "from_dotlist", _from_words, FLAGS)
    wrap(module.OmegaConf, "merge", _merging, FLAGS)
    wrap(module.OmegaConf, "unsafe_merge", _merging, FLAGS)
    wrap(module.Container, "_resolve_interpolation_from_parse_tree", _resolving, FLAGS)


def _install_jobs(module: ModuleType) -> None:
    wrap(module.HydraConfig, "set_config", _starting_job, FLAGS)


def _install_compose(module: ModuleType) -> None:
    wrap(module.Hydra, "compose_config", _composing, FLAGS)


HOOKS = [
    Hook("hydra.core.hydra_config", _install_jobs, [FLAGS]),
    Hook("hydra._internal.hydra", _install_compose, [FLAGS]),
    Hook("omegaconf.omegaconf", _install_omegaconf, [FLAGS]),
]
