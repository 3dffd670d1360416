"""Records how the training's template and tokenizer encode the fixed chats of `manifest replay`."""

from asrun.instrument.evidence import emit, evidence_missing
from asrun.instrument.probe import Probe
from asrun.instrument.session import SESSION
from asrun.probes.tokens.templates import TemplateRenderer
from asrun.reference.encoding import encode_inputs
from asrun_schema.probe_evidence.replay import ReferenceInputs
from asrun_schema.probe_evidence.training import Ending


class FixedInputsProbe(Probe):
    """Encodes the fixed chats as the training ends, before the script can change the tokenizer."""

    evidence = (ReferenceInputs,)
    inputs: ReferenceInputs | None = None

    def on_end(self, ending: Ending | None) -> None:
        tokenizer, renderer = self.training.tokenizer, SESSION.watcher(TemplateRenderer)
        if ending is None or tokenizer is None or self.training.log.stamp.rank:
            return
        try:
            with renderer.scoring():
                self.inputs = encode_inputs(tokenizer, renderer.rendered())
        except (
            Exception
        ) as error:  # Some tokenizers take no plain text, and that is no fault of the recorder.
            evidence_missing(self.evidence, f"the tokenizer refused the fixed texts ({type(error).__name__})")
        else:
            emit(self.inputs, "the tokenizer")
