import re

import pytest

from runs import ROOT


@pytest.mark.parametrize("package", ["schema/asrun_schema", "verify/asrun_verify", "manifest/asrun"])
def test_a_package_has_at_most_ten_modules_at_its_top(package):
    modules = sorted(path.name for path in (ROOT / package).glob("*.py"))
    assert "__init__.py" in modules
    assert len(modules) <= 10, f"move some into a folder for their topic: {modules}"


def test_only_the_engine_calls_a_checks_judge():
    """A `gather` that judges decides the verdict itself, where no counterfactual can reach it."""
    files = list((ROOT / "verify/asrun_verify/topics").rglob("*.py"))
    callers = [path.name for path in files if re.search(r"(?<!super\(\))\.judge\(", path.read_text("utf-8"))]
    assert files
    assert callers == []
