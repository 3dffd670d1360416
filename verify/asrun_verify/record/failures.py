"""Says what the recorder failed at, in the user's words."""

from asrun_schema.probe_evidence import base
from asrun_schema.probe_evidence.chain import Input
from asrun_schema.probe_evidence.reads import Reads
from asrun_schema.probe_evidence.weights import SaveCall
from asrun_verify.record.evidence import LaunchRecord

_CONSEQUENCES = {
    "": "all of the evidence may be incomplete",
    base.FLAGS.name: "settings from the command line or a config may be missing",
    base.ARGUMENTS.name: "settings that the script passed to a library may be missing",
    base.REQUESTS.name: "your settings may be missing",
    Reads.name: "it cannot tell which settings the script never read",
    base.STEPS.name: "optimizer steps may be missing",
    base.EARLY_FAULTS.name: "no fault was reported during the first steps",
    base.FILES.name: "files that the command read or saved may be missing",
    Input.name: "the records of what the command read may be missing",
    SaveCall.name: "folders into which the model was saved may be missing",
    base.HUB_UPLOADS.name: "a model that was uploaded may lack its record",
}
_OF_A_PROBE = "the settings that need its evidence cannot be confirmed"


def describe_failures(record: LaunchRecord) -> list[str]:
    """Write a sentence for each different consequence and cause."""
    pairs = ((_CONSEQUENCES.get(name, _OF_A_PROBE), cause) for name, cause in record.failures.items())
    return [f"a part of the recorder failed, so {lost}: {cause}" for lost, cause in dict.fromkeys(pairs)]
