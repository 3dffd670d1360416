"""Judges a launch that is still under way. Importing this imports the verifier."""

from asrun.publishing.launches import group
from asrun.publishing.publish import unpublished_launch
from asrun.recorder.journal import warn
from asrun.recorder.spool import SpoolFolder
from asrun_verify.judging.early import is_final
from asrun_verify.render import escape_controls
from asrun_verify.verify import early_faults


def print_faults(spool_folder: SpoolFolder) -> bool:
    """Print the faults that no later step can clear, and return whether there are any."""
    launcher, launch = spool_folder.launcher, unpublished_launch(group([spool_folder])[-1])
    faults = early_faults(launch, launcher.policy, launcher.directory, launcher.working_directory)
    errors = [fault for fault in faults if is_final(fault, launch)]
    for finding in errors:
        warn(escape_controls(f"contradicted in the first steps: {finding.message} [{finding.code}]"))
    return bool(errors)
