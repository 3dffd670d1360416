"""Why there is no evidence, in the user's words and not by the name that it is stored under."""

from asrun_schema import probe_evidence as seen

_UNSEEN = {
    seen.Adapter.name: "the trained model had no LoRA layer",
    seen.BaseMatch.name: "the base model's safetensors files were not found on the training machine",
    seen.CacheHit.name: "no `datasets.map` result came from the cache",
    seen.CommittedCode.name: "the commit's files could not be listed",
    seen.Dropout.name: "the trained model's dropout layers were not seen",
    seen.Evaluation.name: "no evaluation ran",
    seen.Events.name: "the trainer reported no logging, evaluation or checkpoint",
    seen.FileOpened.name: "the run was not seen to open the file",
    seen.Gradient.name: "no sampled step had a gradient",
    seen.Graph.name: "no backward pass was seen",
    seen.Loader.name: "the batches came from no DataLoader",
    seen.Losses.name: "no backward pass began at a single loss value",
    seen.LossScale.name: "the loss is not one whose scaling asrun can read",
    seen.MapShard.name: "`datasets.map` processed no example",
    seen.Metrics.name: "no evaluation reported a metric",
    seen.Optimizer.name: "no optimizer step had a gradient",
    seen.Rates.name: "the learning rate could not be read at the optimizer's steps",
    seen.Samples.name: "the examples in the batches could not be told apart",
    seen.Seed.name: "the seed was not read at the first step",
    seen.Template.name: "no chat template was rendered",
    seen.TemplateMarkers.name: "the examples that were fed could not be compared with a chat template",
    seen.Tokens.name: "the batches held no token ids",
    seen.Vocabulary.name: "the training's tokenizer was not seen, or is not a fast tokenizer",
    seen.Weights.name: "the trained model's parameters were not seen",
}


def why_unseen(name: str) -> str:
    if name.startswith("probe."):
        return _UNSEEN.get(name, "the run recorded no evidence for it")
    return f"the run never called asrun.observe({name!r}, ...)"
