"""Properties of the model and its loss."""

from asrun_verify.topics.rehearsal.measures import RehearsalCheck


class Causal(RehearsalCheck, frozen=True):
    """Where the targets are the next tokens of the input, changing a target and all after it leaves the
    scored predictions before it as they were. A change that comes only through a discrete choice, such as an
    expert's capacity, does not count. One that comes through batch norm, or through a summary of the whole
    sequence, is a warning.
    """

    id = "causal"
    rules_out = "A causal model that sees the token which it must predict."
    cannot_see = "Real-valued targets, and a model whose parts the script calls one by one."
    next_step = (
        "Look at the named module and at what runs just before it: a causal mask that is missing "
        "or replaced, "
        "a convolution that is padded on both sides, or a statistic that is taken over time."
    )


class LabelsShifted(RehearsalCheck, frozen=True):
    """In a causal model, the last token that a prediction sees is the one just before its target. A model
    with a head for the next token may have others for later ones.
    """

    id = "labels_shifted"
    is_relative, smallest = False, 0.5
    rules_out = "Labels that are shifted twice, or never."
    cannot_see = "Targets that are not among the input's tokens."
    next_step = (
        "Shift the labels in one place only: in the dataset, in the collator, or where the loss is taken. "
        "The models of transformers shift `labels` themselves."
    )


class DocumentsApart(RehearsalCheck, frozen=True):
    """Where a row holds several documents, as its positions, its lengths or its mask show, changing one
    leaves the scored predictions of the others as they were.
    """

    id = "documents_apart"
    is_equivalence, settings = True, ("neat_packing", "packing", "padding_free")
    rules_out = "Packed documents that reach each other, through attention, a convolution or a carried state."
    cannot_see = "Documents that are marked by nothing but an end token."
    next_step = (
        "Give the named module the borders of the documents. In transformers, restarting positions separate "
        "them only if no attention mask is passed, and only in attention layers."
    )


class RowsApart(RehearsalCheck, frozen=True):
    """Changing one row of a batch leaves the last layers' outputs for the other rows as they were. A change
    that is gone in evaluation mode, as with batch norm and mixup, or that comes only through a discrete
    choice, does not count. A difference is a warning.
    """

    id = "rows_apart"
    is_error = False
    rules_out = "Layers that run across the batch, as with a wrong `batch_first` or a wrong reshape."
    cannot_see = "Whether attention between rows is meant, and inputs with no axis of the batch's size."
    next_step = "Check the order of the axes that the named module is given, and every reshape before it."


class PaddingIgnored(RehearsalCheck, frozen=True):
    """A padded row gives the same result as that row with its padding cut off, and the loss reads nothing
    from the padding. A difference is a warning.
    """

    id = "padding_ignored"
    is_error, smallest, settings = False, 1e-3, ("padding_side",)
    rules_out = "A mask that misses the padding, and a result that is read at the wrong position."
    cannot_see = (
        "A model that takes only one length, and padding that is neither masked nor one repeated value."
    )
    next_step = (
        "Build the mask from the lengths before padding, and use it wherever positions are mixed, pooled or "
        "picked. With padding on the left, derive the positions from the mask too."
    )


class TermsTrain(RehearsalCheck, frozen=True):
    """Every term of the loss that is computed from the trained weights passes a gradient back to one of them.
    A term that does not is a warning.
    """

    id = "terms_train"
    is_error, is_relative, smallest = False, False, 0.5
    rules_out = "A term that is added and logged, and trains nothing."
    cannot_see = "A term whose gradient is there and is zero, and one that went through NumPy."
    next_step = (
        "Look for `detach()`, `item()`, `torch.no_grad()` or `torch.tensor(...)` on the way to that term."
    )


class GradientsArrive(RehearsalCheck, frozen=True):
    """Each layer that ran with gradients on, and that the optimizer holds, gets a gradient in the first three
    steps, and not every gradient is zero. A layer that gets none is a warning.
    """

    id = "gradients_arrive"
    is_error, is_relative, smallest, otherwise = False, False, 0.5, "weights"
    rules_out = (
        "A head whose loss is dropped or overwritten, a detached output, and labels that are all masked."
    )
    cannot_see = "A layer whose loss is switched on later, and a model that is sharded."
    next_step = "Follow the named layer's output to the loss. If it is not meant to train, freeze it."


class ScoresAreLogits(RehearsalCheck, frozen=True):
    """A loss that applies a softmax or a sigmoid itself is not given the output of one. If it is, that is a
    warning.
    """

    id = "scores_are_logits"
    is_error, is_relative, smallest = False, False, 0.5
    rules_out = "A softmax before `cross_entropy`, and a sigmoid before `BCEWithLogitsLoss`."
    cannot_see = "A loss that is written by hand or fused, and probabilities that are changed on their way."
    next_step = "Give the loss the model's raw scores, and apply the softmax or the sigmoid only to predict."
