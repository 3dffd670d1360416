"""Lists the probes of a training, in the order in which they get each event. Importing this imports torch."""

from asrun.capture.writer import RequestWriter
from asrun.instrument.probe import Probe
from asrun.probes import launch, resuming
from asrun.probes.compute import device_times, dropout, layout, model_state, quantization, shapes
from asrun.probes.data import examples, own_texts
from asrun.probes.optimizer import loss_scale, losses, optimizers
from asrun.probes.tokens import fixed_inputs, template_markers, token_counts, turns
from asrun.probes.weights import (
    buffers,
    checksums,
    kept_adapter,
    lora,
    other_networks,
    parameters,
    shards,
    trained_config,
    weight_trail,
)

PROBES: list[type[Probe]] = [
    parameters.WeightProbe,
    RequestWriter,  # It compares the initial weights with the base model's, and may find the tokenizer.
    checksums.ChecksumProbe,
    shards.GradientPartProbe,
    layout.LayoutProbe,
    weight_trail.TrailProbe,
    kept_adapter.KeptAdapterProbe,
    other_networks.OtherNetworksProbe,
    token_counts.VocabularyProbe,
    token_counts.TokenProbe,
    turns.TurnProbe,
    fixed_inputs.FixedInputsProbe,
    own_texts.OwnTextProbe,
    examples.ExampleProbe,
    examples.LoaderProbe,
    shapes.ShapeProbe,
    losses.GraphProbe,
    losses.LossProbe,
    loss_scale.LossScaleProbe,
    optimizers.LearningRateProbe,
    optimizers.OptimizerProbe,
    optimizers.GradientProbe,
    optimizers.LossScalerProbe,
    optimizers.EndingProbe,
    resuming.ResumeProbe,
    device_times.DeviceTimeProbe,
    dropout.DropoutProbe,
    lora.LoraProbe,
    buffers.BufferProbe,
    model_state.ModelStateProbe,
    quantization.QuantizationProbe,
    model_state.NoiseProbe,
    model_state.PackingProbe,
    trained_config.ConfigProbe,
    launch.SeedProbe,
    template_markers.TemplateProbe,
    launch.CodeProbe,
    launch.MemoryProbe,
]
