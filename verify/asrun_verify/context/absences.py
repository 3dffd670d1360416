"""Explains why there is no evidence, in the user's words and not by the name that it is stored under."""

from asrun_schema.probe_evidence.adapter import Adapter
from asrun_schema.probe_evidence.compute import Dropout, Graph, Losses, LossScale
from asrun_schema.probe_evidence.data import CacheHit, Loader, MapShard, Samples
from asrun_schema.probe_evidence.evaluation import Evaluation, Events, Metrics
from asrun_schema.probe_evidence.inputs import CommittedCode, FileOpened
from asrun_schema.probe_evidence.optimizer import Gradient, Optimizer, Rates
from asrun_schema.probe_evidence.shards import Layout
from asrun_schema.probe_evidence.sources import DataSource, PreparedFolder, SetSizes
from asrun_schema.probe_evidence.tokens import (
    NamedTemplate,
    OtherRoles,
    Template,
    TemplateMarkers,
    Tokens,
    Turns,
    Vocabulary,
)
from asrun_schema.probe_evidence.training import Seed
from asrun_schema.probe_evidence.weights import BaseMatch, Weights

_UNSEEN = {
    Adapter.name: "the trained model had no LoRA layer",
    BaseMatch.name: "the base model's safetensors files were not found on the training machine",
    CacheHit.name: "no `datasets.map` result came from the cache",
    CommittedCode.name: "the commit's files could not be listed",
    DataSource.name: "no dataset was seen being loaded",
    Dropout.name: "the trained model's dropout layers were not seen",
    Evaluation.name: "no evaluation was seen",
    Events.name: "the trainer reported no logging, evaluation or checkpoint",
    FileOpened.name: "the run was not seen to open the file",
    Gradient.name: "no sampled step had a gradient",
    Graph.name: "no backward pass was seen",
    Layout.name: "the trained model was not seen",
    Loader.name: "the batches came from no DataLoader",
    Losses.name: "no backward pass began at a single loss value",
    LossScale.name: "the loss is not one whose scaling asrun can read",
    MapShard.name: "`datasets.map` processed no example",
    Metrics.name: "no evaluation reported a metric",
    NamedTemplate.name: "the framework's template was not seen",
    Optimizer.name: "no optimizer step had a gradient",
    OtherRoles.name: "the batches held no labelled token ids, or no tokenizer with a chat template was seen",
    PreparedFolder.name: "no dataset was saved to disk, or loaded from there",
    Rates.name: "the learning rate could not be read at the optimizer's steps",
    Samples.name: "the examples in the batches could not be told apart",
    Seed.name: "the seed was not read at the first step",
    SetSizes.name: "the sizes of the training and validation sets were not seen",
    Template.name: "no chat template was rendered",
    TemplateMarkers.name: "the examples that were fed could not be compared with a chat template",
    Tokens.name: "the batches held no token ids",
    Turns.name: "the batches held no token ids, or the template puts no text before an answer",
    Vocabulary.name: "the training's tokenizer was not seen, or is not a fast tokenizer",
    Weights.name: "the trained model's parameters were not seen",
}


def why_unseen(name: str) -> str:
    if name.startswith("probe."):
        return _UNSEEN.get(name, "the run recorded no evidence for it")
    return f"the run never called asrun.observe({name!r}, ...)"
