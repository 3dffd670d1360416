"""Python imports this at start-up in every process of `manifest run`, which puts its folder on PYTHONPATH."""

import os
import sys


def _leave_word(name: str, text: str) -> None:
    """Tell the launcher why there may be no record."""
    try:
        with open(os.path.join(os.environ["ASRUN_PART"], name), "w") as file:
            file.write(text)
    except (OSError, KeyError):
        pass


def _record() -> None:
    try:
        from asrun.recorder.garbage import without_collections

        with without_collections():
            from asrun.install import install
            from asrun.recorder.spool import SpoolFolder

        spool_folder = SpoolFolder.inherited()
        if spool_folder and spool_folder.launcher.wraps:
            install(spool_folder)
            _leave_word("booted", "")
    except Exception as error:
        _leave_word("not-booted", f"{sys.executable}: {type(error).__name__}: {error}")


def _join_a_trial() -> None:
    """Make this process a part of a trial of `manifest ablate` or `manifest rehearse`.

    A host that failed must not go on to run the script, which nothing would contain.
    """
    try:
        from asrun.ablate.trial.start import boot

        if (order := boot()).rehearsal:
            from asrun.rehearse.stage import set_up

            set_up(order)
    except BaseException as error:
        print(
            f"asrun must be installed where the training runs: {sys.executable}: {error!r}", file=sys.stderr
        )
        os._exit(1)


def _chain() -> None:
    """Run the sitecustomize that this one hides, as Debian ships one."""
    from importlib.machinery import PathFinder
    from importlib.util import module_from_spec

    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    spec = PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        module = sys.modules["sitecustomize"] = module_from_spec(spec)
        spec.loader.exec_module(module)


try:
    _chain()
finally:
    if os.environ.get("PYTHON_ASRUN_PART"):
        os.environ.setdefault("ASRUN_PART", os.environ["PYTHON_ASRUN_PART"])
    if os.environ.get("ASRUN_TRIAL") or os.environ.get("ASRUN_TRIAL_HOST"):
        _join_a_trial()
    elif os.environ.get("ASRUN_PART"):
        _record()
