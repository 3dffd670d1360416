"""Makes a checkout as fast to import as an install, so that no benchmark times Python's compiler."""

import compileall
import importlib.util
import os


def compile_sources() -> None:
    for package in ("asrun", "asrun_verify", "asrun_schema"):
        compileall.compile_dir(os.path.dirname(importlib.util.find_spec(package).origin), quiet=1)
