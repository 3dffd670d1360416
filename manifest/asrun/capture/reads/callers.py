"""Tells who touched a config: the user's code, a library on its behalf, or asrun itself."""

import dis
from types import FrameType

from asrun.analysis.frames import Instruction, is_users_code
from asrun.instrument.patch import package_of
from asrun.recorder.user_code import OWN_PACKAGES

_WRAPPERS = ("asrun.instrument.patch", "asrun.capture.reads.loaders", "asrun.capture.reads.omega")
_PLUMBING = frozenset(
    """antlr4 argparse collections contextlib copy copyreg dataclasses json omegaconf pydantic
    tomli tomllib toml yaml""".split()  # noqa: SIM905
)
_PRINTING = ("__repr__", "__str__", "__format__", "__rich_repr__")


class Callers:
    """The frames from an event out to the nearest one of the user's code."""

    def __init__(self, frame: FrameType | None) -> None:
        self.libraries: list[FrameType] = []
        self.user: FrameType | None = None
        while frame and not self.user:
            if is_users_code(frame.f_code):
                self.user = frame
            elif module_of(frame) not in _WRAPPERS:
                self.libraries.append(frame)
            frame = frame.f_back

    @property
    def instruction(self) -> Instruction | None:
        """Where the user's code stands."""
        return self.user and Instruction.of(self.user)

    @property
    def initiator(self) -> FrameType | None:
        """The first frame that does more than load, copy or convert."""
        return next((frame for frame in self.libraries if not _is_plumbing(frame)), self.user)

    @property
    def is_direct(self) -> bool:
        """Whether the user's code is the initiator."""
        return self.user is not None and self.initiator is self.user

    def called_by(self, *modules: str) -> bool:
        """Tell whether the initiator is one of these modules, or lies under one."""
        name = f"{module_of(self.initiator)}." if self.initiator else ""
        return name.startswith(tuple(f"{module}." for module in modules))

    def passes(self, package: str) -> bool:
        return any(package_of(frame) == package for frame in self.libraries)

    def is_in(self, *functions: str) -> bool:
        return any(frame.f_code.co_name in functions for frame in self.libraries)

    @property
    def is_no_use(self) -> bool:
        """Whether the config is only being shown, or recorded by asrun."""
        shows = self.is_in(*_PRINTING) or (self.user is not None and self.user.f_code.co_name in _PRINTING)
        return shows or self.called_by(*OWN_PACKAGES)


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_plumbing(frame: FrameType) -> bool:
    return package_of(frame) in _PLUMBING


def spells(frame: FrameType, name: str) -> bool:
    """Tell whether the code asks for this very name. If not, it may be going through all the keys."""
    code = frame.f_code
    return name in code.co_consts or dis.opname[code.co_code[frame.f_lasti]] in ("LOAD_ATTR", "LOAD_METHOD")
