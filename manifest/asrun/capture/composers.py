"""Captures the configs that Hydra and OmegaConf put together from several files and overrides.

No interpolation is resolved here, since a resolver can run any code. What the program resolves is noted.
"""

import sys
import weakref
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from asrun.capture import authors
from asrun.capture.config_files import RunConfig, RunConfigs
from asrun.instrument.patch import Watch, wrap
from asrun.instrument.registry import Hook
from asrun.instrument.session import SESSION, Watcher
from asrun_schema.manifest import Source
from asrun_schema.probe_evidence.base import FLAGS
from asrun_verify.fields.from_config import digest_of, flatten

_MOST_RESOLVED = 2000


class Composers(Watcher):
    """Tells which of the configs that a program composes or merges is the run's, and hands that one on."""

    def __init__(self) -> None:
        self._configs = SESSION.watcher(RunConfigs)
        self._in_a_job = False
        """This tells whether Hydra has started a job."""
        self._overrides: list[weakref.ref[Any]] = []
        """These are the latest configs that OmegaConf made from command-line arguments."""

    def hooks(self) -> list[Hook]:
        return [
            Hook("hydra.core.hydra_config", self._install_jobs, [FLAGS]),
            Hook("hydra._internal.hydra", self._install_compose, [FLAGS]),
            Hook("omegaconf.omegaconf", self._install_omegaconf, [FLAGS]),
        ]

    def _install_omegaconf(self, module: ModuleType) -> None:
        wrap(module.OmegaConf, "from_dotlist", self._from_dotlist, FLAGS)
        wrap(module.OmegaConf, "merge", self._merging, FLAGS)
        wrap(module.OmegaConf, "unsafe_merge", self._merging, FLAGS)
        wrap(module.Container, "_resolve_interpolation_from_parse_tree", self._resolving, FLAGS)

    def _install_jobs(self, module: ModuleType) -> None:
        wrap(module.HydraConfig, "set_config", self._starting_job, FLAGS)

    def _install_compose(self, module: ModuleType) -> None:
        wrap(module.Hydra, "compose_config", self._composing, FLAGS)

    def _starting_job(self, _holder: Any, cfg: Any) -> None:
        self._in_a_job = True
        self._take_hydras(cfg)

    def _composing(self, *_: Any, **__: Any) -> Watch:
        config = yield
        if self._may_be_the_runs():
            self._take_hydras(config)

    def _from_dotlist(self, *_: Any, **__: Any) -> Watch:
        config = yield
        self._overrides[:] = [*self._overrides[-7:], weakref.ref(config)]

    def _merging(self, *configs: Any, **_: Any) -> Watch | None:
        """Watch the merge that takes in the command line: of all that a program merges, that is the run's."""
        takes_overrides = any(ref() is config for ref in self._overrides for config in configs)
        return self._merged() if takes_overrides else None

    def _merged(self) -> Watch:
        config = yield
        if self._may_be_the_runs():
            document = _raw(config)
            if schema := _schema_defaults(config):
                document = {name: value for name, value in flatten(document) if (name, value) not in schema}
            self._take(document, "the config, as OmegaConf merged it")

    def _resolving(self, _container: Any, *args: Any, **options: Any) -> Watch:
        """Note the plain value that the program first gets for an interpolation."""
        node = yield
        value = options["value"] if "value" in options else args[1]
        key = str(value._key()), str(value._value())
        resolved = self._configs.known.resolved
        if node is not None and key not in resolved and len(resolved) < _MOST_RESOLVED:
            got = node._value()
            if isinstance(got, (bool, int, float, str)):
                resolved[key] = got

    def _may_be_the_runs(self) -> bool:
        """Tell whether a config that is being composed may be the run's.

        It is not if a library composes it, or if Hydra's job already has one, as when a pretrained part is
        built.
        """
        return not self._in_a_job and authors.origin_of_call() == "captured"

    def _take_hydras(self, config: Any) -> None:
        document = _raw(config)
        hydra = document.pop("hydra")
        name = str(hydra["job"]["config_name"] or "config").removesuffix(".yaml")
        choices = [*hydra["runtime"]["choices"], "config_name", "config_path", "config_dir", "multirun"]
        self._take(document, f"{name}.yaml, as Hydra composed it", choices, whole=self._in_a_job)

    def _take(self, document: Any, where: str, choices: Iterable[str] = (), whole: bool = False) -> None:
        values = dict(flatten(document))
        source = Source(where, digest_of(values, repr(values).encode(errors="replace")))
        names = frozenset(name.replace("-", "_") for name in choices)
        self._configs.add_composed(RunConfig(values, source, names, whole))


def _raw(node: Any) -> Any:
    return sys.modules["omegaconf"].OmegaConf.to_container(node, resolve=False)


def _schema_defaults(config: Any) -> list[tuple[str, Any]]:
    """List the defaults that the config's dataclass filled in, which the user did not set."""
    omegaconf = sys.modules["omegaconf"].OmegaConf
    kind = omegaconf.get_type(config)
    return [] if kind in (dict, None) else list(flatten(_raw(omegaconf.structured(kind))))
