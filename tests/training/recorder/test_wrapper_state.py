"""What the recorder has seen is out of reach of anything that pickles a wrapped function or a model."""

import pytest

pytest.importorskip("torch")

import copy
import io
from pathlib import Path

import datasets
import dill
import lab
import torch
import transformers

from asrun.instrument.patch import watched
from asrun.instrument.session import SESSION, Session, Watcher
from asrun.probes.randomness import Seeding
from runs import verdicts


def state_pickled_with(function):
    """Name the recorder's objects that dill takes along, with the settings of `datasets`."""
    found = []

    class Pickler(dill.Pickler):
        def persistent_id(self, each):
            if isinstance(each, (Session, Watcher)):
                found.append(type(each).__name__)
                return "left out"
            return None

    Pickler(io.BytesIO(), recurse=True).dump(function)
    return found


def test_pickling_a_wrapped_function_reaches_no_state(bench):
    def script():
        wrapped = [
            torch.manual_seed,
            torch.nn.Module.state_dict,
            datasets.Dataset.map,
            datasets.Dataset._map_single,
            datasets.Dataset.load_from_disk,
            datasets.Dataset.train_test_split,
            transformers.Trainer.train,
        ]
        assert [name for each in wrapped for name in state_pickled_with(each)] == []
        assert "Seeding" in state_pickled_with(watched(lambda: None, SESSION.watcher(Seeding).hooks))
        lab.loop()

    assert lab.record(script).ok


def test_a_copy_of_the_model_loses_the_hook_that_watches_neftune(bench):
    class Copies(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            if not state.global_step:
                twin = copy.deepcopy(model)
                hooks = twin.get_input_embeddings()._forward_pre_hooks
                before = len(hooks)
                twin(torch.tensor([[1, 2]]))
                Path("hooks").write_text(f"{before} then {len(hooks)}")

    def script():
        lab.finish(lab.trainer(parts={"callbacks": [Copies()]}, neftune_noise_alpha=5))

    assert verdicts(lab.record(script))["neftune_noise_alpha"] == "confirmed"
    assert Path("hooks").read_text() == "1 then 0"
