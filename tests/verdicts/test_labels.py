"""A key that an experiment only saw being printed is a label if its value is a label's, not by its name."""

import msgspec
import pytest

from asrun_schema.probe_evidence.experiments import Experiment
from asrun_verify.topics.experiments.key_acts import doubt_about, label_reason


def printed(key, value):
    trial = {"value": "other", "readings": [], "text": "repeats", "finished": True}
    return msgspec.convert({"key": key, "asked": value, "steps": 5, "trials": [trial]}, Experiment)


@pytest.mark.parametrize(("key", "value"), [("name", "first"), ("run_id", 3), ("tags", ["a", "b"])])
def test_a_text_or_the_number_of_a_run_is_a_label(key, value):
    assert "only what is printed" in label_reason(printed(key, value))


@pytest.mark.parametrize(("key", "value"), [("layer_id", 3), ("model.version", 2), ("add_prefix", True)])
def test_another_value_is_neither_waived_nor_blamed(key, value):
    assert label_reason(printed(key, value)) is None
    assert "may be a label" in doubt_about(printed(key, value))
