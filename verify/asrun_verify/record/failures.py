"""Says what the recorder failed at, in the user's words."""

from asrun_verify.record.evidence import LaunchRecord

_CONSEQUENCES = {
    "": "all of the evidence may be incomplete",
    "flags": "settings from the command line or a config may be missing",
    "arguments": "settings that the script passed to a library may be missing",
    "requests": "your settings may be missing",
    "reads": "it cannot tell which settings the script never read",
    "steps": "optimizer steps may be missing",
    "early": "no fault was reported during the first steps",
    "files": "files that the command read or saved may be missing",
    "input": "the records of what the command read may be missing",
    "saved": "folders into which the model was saved may be missing",
    "upload": "a model that was uploaded may lack its record",
}
_OF_A_PROBE = "the settings that need its evidence cannot be confirmed"


def describe_failures(record: LaunchRecord) -> list[str]:
    """Write a sentence for each different consequence and cause."""
    pairs = (
        (_CONSEQUENCES.get(name.removeprefix("probe."), _OF_A_PROBE), cause)
        for name, cause in record.failures.items()
    )
    return [f"a part of the recorder failed, so {lost}: {cause}" for lost, cause in dict.fromkeys(pairs)]
