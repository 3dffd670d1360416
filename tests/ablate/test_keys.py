import shutil
from pathlib import Path

import pytest
import yaml

pytest.importorskip("torch")

from trying import ablate, record, verdicts

pytestmark = pytest.mark.slow
LATE = "rows_further_on at_exit in_a_library in_a_closure renamed in_a_copy in_a_generator through_a_file"
LATE += " on_a_class in_a_hook"
CONFIG = {
    "live": {"far_threshold": 10.0, "file": "scale.json", "choice": "Tanh", "shares": [1.0, 2.0]},
    "late": dict.fromkeys(LATE.split(), 0.6),
    "export": {"by_splat": 0.6},
    "dead": dict.fromkeys(
        ["thrown_away", "kept_for_nothing", "other_branch", "only_printed", "average"], 0.6
    ),
}
WORDS = "train.py job.yaml -w 0.5 --live_centre --late_extra_batches=2 --late_in_the_loop 0.6"
WORDS += " --late_remembered 0.6 --dead_behind_a_switch 0.6 --label_title first"


def expected(found, **by_kind):
    kinds = {name: name.replace("export", "late").replace("_", ".").split(".")[0] for name in found}
    return {name: by_kind.get(kind, found[name]) for name, kind in kinds.items()}


def test_live_late_and_dead_keys_in_a_few_steps_and_in_whole_runs(here):
    shutil.copy(Path(__file__).with_name("many_keys.py"), "train.py")
    Path("job.yaml").write_text(yaml.safe_dump(CONFIG))
    Path("scale.json").write_text("[1.5, 0.7]")
    record(here, WORDS)

    found = verdicts(ablate(here, WORDS, "--jobs=2", status=1))

    assert len(found) == 28
    kinds = {"live": "confirmed", "dead": "contradicted", "label": "waived"}
    assert found == expected(found, late="unobserved", **kinds) | {"dead.average": "unobserved"}

    found = verdicts(ablate(here, WORDS, "--steps=all", "--jobs=2", status=1))
    assert found == expected(found, late="confirmed", **kinds)
