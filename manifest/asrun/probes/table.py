"""The probes of a training, in the order in which they get each event. Importing this imports torch."""

from asrun.capture.writer import RequestWriter
from asrun.instrument.probe import Probe
from asrun.probes import (
    buffers,
    dropout,
    examples,
    launch,
    lora,
    loss_scale,
    losses,
    model_state,
    optimizers,
    other_networks,
    shapes,
    tokens,
    weight_trail,
    weights,
)

PROBES: list[type[Probe]] = [
    weights.WeightProbe,
    RequestWriter,  # It compares the initial weights with the base model's, and may find the tokenizer.
    weight_trail.TrailProbe,
    weight_trail.MergeProbe,
    other_networks.OtherNetworksProbe,
    tokens.VocabularyProbe,
    tokens.TokenProbe,
    examples.ExampleProbe,
    examples.LoaderProbe,
    shapes.ShapeProbe,
    losses.GraphProbe,
    losses.LossProbe,
    loss_scale.LossScaleProbe,
    optimizers.LearningRateProbe,
    optimizers.OptimizerProbe,
    optimizers.GradientProbe,
    optimizers.EndingProbe,
    dropout.DropoutProbe,
    lora.LoraProbe,
    buffers.BufferProbe,
    model_state.ModelStateProbe,
    model_state.NoiseProbe,
    model_state.PackingProbe,
    launch.SeedProbe,
    launch.TemplateProbe,
    launch.CodeProbe,
    launch.MemoryProbe,
]
