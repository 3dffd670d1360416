"""Equivalences: a setting that is there for speed or memory must leave the mathematics alone."""

from asrun_verify.topics.rehearsal.measures import RehearsalCheck


class _Equivalence(RehearsalCheck, frozen=True):
    """Judges a comparison of two ways to compute the same thing, which may round differently."""

    is_equivalence, smallest = True, 1e-3


class SameRecomputed(_Equivalence, frozen=True):
    """Each module or checkpointed function that runs again in the backward pass gives what it gave in the
    forward pass, and no checkpoint cuts its trained layers off from the gradient.
    """

    id = "same_recomputed"
    settings = ("gradient_checkpointing",)
    rules_out = "A recomputation with other dropout masks, another layer or changed state."
    cannot_see = "A checkpoint of the script's own making that runs no module."
    next_step = (
        "Keep `preserve_rng_state` on, pass `use_reentrant=False`, draw nothing from a generator of your own "
        "inside the checkpoint, and pass it as arguments whatever changes before the backward pass."
    )


class SameAttention(_Equivalence, frozen=True):
    """With dropout off, the first gradient is the same under eager attention as under the configured
    backend."""

    id = "same_attention"
    settings = ("attn_implementation",)
    rules_out = "A backend that drops a mask, a scale, a bias or a cap which the eager path applies."
    cannot_see = "Which of the two paths is the right one."
    next_step = "Compare the two paths in the named module, or train with eager attention."


class SameKernels(_Equivalence, frozen=True):
    """With dropout off, the first gradient is the same when the switches for fused kernels are turned off."""

    id = "same_kernels"
    settings = ("use_liger_kernel",)
    rules_out = "A fused loss, norm or layer that computes something else than the plain one."
    cannot_see = "A kernel that no flag or config key turns off."
    next_step = "Compare the kernel with the code that it replaces, or train without it."


class SameCompiled(_Equivalence, frozen=True):
    """With dropout off, the first gradient is the same compiled as not."""

    id = "same_compiled"
    settings = ("torch_compile",)
    rules_out = "Compiled code that computes something else."
    cannot_see = "A difference in later steps, or in other shapes."
    next_step = (
        "Compile the model's parts one at a time to find the one that differs, or train without compiling."
    )


class SameWeights(_Equivalence, frozen=True):
    """The loss weighs each target of a step as one large batch would: a target counts the same in each
    micro-batch and on each rank, and the micro-batches are divided by their number once. A difference is a
    warning.
    """

    id = "same_weights"
    is_error, smallest, settings = False, 0.01, ("gradient_accumulation_steps",)
    rules_out = "Averaging the means of micro-batches or ranks that have different numbers of targets."
    cannot_see = (
        "A loss other than cross-entropy, and one that weighs the targets of a micro-batch unequally."
    )
    next_step = (
        "Sum the loss over each micro-batch, and divide by the number of targets in the whole "
        "step on all ranks. "
        "Under Trainer, that number is `num_items_in_batch`."
    )


class SameAsOneBatch(_Equivalence, frozen=True):
    """With dropout off, the first gradient is the same when one process takes the rows of all ranks and
    micro-batches as one batch. A difference is a warning.
    """

    id = "same_as_one_batch"
    is_error, settings = False, ("gradient_accumulation_steps",)
    rules_out = (
        "A loss that depends on how a step's rows are split, or that gathers from other ranks wrongly."
    )
    cannot_see = "A batch size that no flag or config key sets, and a batch that one device cannot hold."
    next_step = (
        "Check how the loss is averaged, and the order and the gradient of whatever is "
        "gathered from other ranks."
    )
