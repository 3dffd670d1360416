import pytest

pytest.importorskip("torch")

import re
import runpy

from runs import ROOT


def test_the_settings_page_is_current_and_most_fields_are_paired():
    fresh, committed = (
        runpy.run_path(str(ROOT / "docs/make_settings.py"))["page"](),
        (ROOT / "docs/reference/settings.md").read_text("utf-8"),
    )
    versions = r"here from .*"
    if re.search(versions, fresh)[0] != re.search(versions, committed)[0]:
        pytest.skip("the page describes other versions of the libraries")
    assert fresh == committed, "run python docs/make_settings.py"
    assert int(re.search(r"paired \((\d+)%\)", fresh)[1]) >= 80
