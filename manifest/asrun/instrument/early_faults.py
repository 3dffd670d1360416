"""Judges a launch that is still under way. Importing this imports the verifier."""

from asrun.publishing.launches import group
from asrun.publishing.publish import unpublished_launch
from asrun.recorder.spool import SpoolFolder
from asrun_verify.judging.early import is_final
from asrun_verify.verdicts import Finding
from asrun_verify.verify import early_faults


def final_faults(spool_folder: SpoolFolder) -> list[Finding]:
    """Return the faults of the latest launch that no later step can clear."""
    launcher, launch = spool_folder.launcher, unpublished_launch(group([spool_folder])[-1])
    faults = early_faults(launch, launcher.policy, launcher.directory, launcher.working_directory)
    return [fault for fault in faults if is_final(fault, launch)]
