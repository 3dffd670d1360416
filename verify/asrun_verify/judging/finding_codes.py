"""Explains the finding codes that are not the id of a check."""

from typing import NamedTuple


class FindingCode(NamedTuple):
    meaning: str
    next_step: str


CODES = {
    "self-comparing": FindingCode(
        "The evidence is only a copy of the configured value: it comes from the same source, was observed "
        "somewhere other than where the value is used, or reads the config back.",
        "Observe the value where it is used, from the object that uses it.",
    ),
    "inert": FindingCode(
        "The check passes, and would also have passed the failure that it is there for.",
        "Tighten the tolerance or the budget, or record more evidence.",
    ),
    "unobserved": FindingCode(
        "The field has a check, but its evidence is missing or incomplete.",
        "Make sure that the observing code runs in every process, and that the artifact is saved.",
    ),
    "unpaired": FindingCode(
        "Nothing could show whether the field took effect.",
        "Give it a check, or a waiver with a reason, in the call or in a policy file.",
    ),
    "unread": FindingCode(
        "The program never read a flag or a config key that the user typed, so it cannot have had an effect. "
        "Printing or saving the whole config is not reading.",
        "Check the key's name, and whether another setting switches it off. If it is not meant, remove it.",
    ),
    "not-confirmed": FindingCode(
        "Fields that the user set, and whose pairs are self-comparing, inert or unobserved.",
        "Run with --all to see the reason for each, or --strict to fail on them.",
    ),
    "nothing-checkable": FindingCode(
        "Nothing failed, but no field besides code.commit was confirmed, so a pass would mean nothing. "
        "With no record, loss and dtype do not count either: any model has them.",
        "--all says what each field lacks: mostly the log, the weights, or a record by `manifest run`.",
    ),
    "ancestor-unchecked": FindingCode(
        "A model that this one was made from could not be judged, so this one gets no pass.",
        "Make that model again in a way that asrun can check, or acknowledge this for `weights`.",
    ),
    "cannot-judge": FindingCode(
        "The directory, its manifest or an option could not be used, or a built-in check crashed.",
        "Fix what the message names. A crash is a bug in asrun: please report it.",
    ),
    "framework-assumed": FindingCode(
        "`manifest preflight` took the config for a framework's, by its keys, and counted the pairs that the "
        "run gets under that framework.",
        "Nothing, if that framework will run it.",
    ),
    "record-nearby": FindingCode(
        "The folder or file that was named has no record of its own, and one was found in a folder below it "
        "or around it. Every such record is verified, and an error in any of them fails.",
        "Name the recorded folder itself to see its whole report.",
    ),
    "not-replayed": FindingCode(
        "`manifest replay` could not confirm one of its fields, and the message says why. With --strict this "
        "is an error.",
        "Replay without --url to load the model itself, or with --url to compare a server with it.",
    ),
    "not-rehearsed": FindingCode(
        "A test of `manifest rehearse` may apply to this run, and could not be carried out. The "
        "message says why.",
        "Take the property as unchecked.",
    ),
    "reference-from-files": FindingCode(
        "The training took no outputs of the live model, so `manifest replay` compared with the model that "
        "it saved. A fault in saving or loading that model is then not seen.",
        "`manifest verify` compares the saved weights with the trained ones.",
    ),
    "note-not-written": FindingCode(
        "The result of `manifest replay` could not be written beside the artifact.",
        "Name a store that can be written to with --notes.",
    ),
    "recorder-failed": FindingCode(
        "A part of the recorder failed while the command ran. The training went on, and the record lacks "
        "what that part would have seen. With --strict this is an error.",
        "Check the library versions against those that asrun knows, and please report it if they are listed.",
    ),
    "acknowledgement-unused": FindingCode(
        "The policy acknowledges a finding for every run, and this run has no such finding.",
        "Correct its code and field, or remove it if no run needs it any more.",
    ),
    "required-field": FindingCode(
        "The policy requires a field that the run does not have, or that was not confirmed.",
        "Record the field with a pair, or change the policy.",
    ),
    "gate-never-ran": FindingCode(
        "The policy declares a gate, and neither the run nor an active note has a gated measurement of it.",
        "Take the measurement with `run.measure` or `asrun.measure`, and give it a `gate`.",
    ),
    "unsealed": FindingCode(
        "The record has no seal: the run is still going, was killed, or never saved.",
        "Let the run finish, or resume it. If you record by hand, call `run.save()` after the last file.",
    ),
    "unexpected-manifest": FindingCode(
        "The manifest is absent, or is not the one whose digest --expect names.",
        "Fetch the directory again from where the digest was taken.",
    ),
    "manifest-altered": FindingCode(
        "The manifest disagrees with the launch's own records, or with its seal.",
        "Restore the manifest. State a correction with `manifest annotate`, never by editing it.",
    ),
    "field-left-out": FindingCode(
        "The file given with --config has a key that the recorded run has no field for.",
        "Check that this is the run's config, and record every key of it.",
    ),
    "file-changed": FindingCode(
        "A sealed file has other bytes now. For the model card or a plot this is a warning.",
        "Restore the file from a good copy. If the change was meant, record the step that made it.",
    ),
    "file-missing": FindingCode(
        "A sealed file is gone. Checkpoints may be pruned, and for a log or a plot this is a warning.",
        "Restore the file from a good copy.",
    ),
    "file-added": FindingCode(
        "A file was added after the seal. It is an error when a loader would read it.",
        "Remove the file, or write it under `manifest run`, which seals it as a further step.",
    ),
    "file-unreadable": FindingCode(
        "A file could not be read, or changed while it was read. The checks that needed it are lost.",
        "Fetch or repair the file, and verify again when nothing is writing to it.",
    ),
    "credential": FindingCode(
        "A file of the directory holds a token, key or password. It is never printed.",
        "Revoke the credential, and remove it from the file before the directory is shared.",
    ),
    "not-searched": FindingCode(
        "The searches for credentials and for the config read only so much, and these files lie beyond that.",
        "Search them with a secret scanner before they are shared, and name a large config with --config.",
    ),
    "leftovers": FindingCode(
        "The directory holds checkpoints of another run. They were not used as evidence.",
        "Remove them before a resume picks one, and give each run an empty output directory.",
    ),
    "several-configs": FindingCode(
        "More than one file in the directory could be the run's config.", "Name the right one with --config."
    ),
    "evidence-unreadable": FindingCode(
        "An evidence file is absent or malformed.", "Restore the provenance folder from a good copy."
    ),
    "evidence-torn": FindingCode(
        "An evidence file ends in an incomplete line, as after SIGKILL or on a full disk.",
        "Nothing, if the process is known to have been killed.",
    ),
    "rank-missing": FindingCode(
        "A rank of the launch left no evidence, so nothing can be confirmed for it.",
        "Start every node under asrun, with a spool (ASRUN_SPOOL) that all of them share.",
    ),
    "launch-failed": FindingCode(
        "The recorded command did not exit with status 0.", "Fix the failure, and resume it or run it again."
    ),
    "training-died": FindingCode(
        "The process that trained was killed or ended in an error, or saved while an exception was being "
        "handled, even though the command went on.",
        "Fix the failure, and resume or train again.",
    ),
    "launch-unrecorded": FindingCode(
        "The weights descend from steps that no launch recorded.", "Record every launch of a run."
    ),
    "log-spans-launches": FindingCode(
        "A log holds the output of more than one launch, so a dead launch's lines can pass "
        "for the live one's.",
        "Give each launch its own log, as `manifest run --log FILE` does.",
    ),
    "correction": FindingCode(
        "A note says that the field is wrong. It fails the field until it is retracted.",
        "Read the note before you use the artifact.",
    ),
    "notes-on-other-content": FindingCode(
        "Active notes were written on what this directory held before, or on an earlier state of this "
        "artifact, "
        "and were not applied.",
        "Read them with `manifest notes`, and write them again if they still hold.",
    ),
    "notes-absent": FindingCode(
        "A notes store does not exist, or the credentials do not reach it, so no note in it was applied.",
        "Check the name in ASRUN_NOTES or --notes.",
    ),
    "note-unsigned": FindingCode(
        "No key given with --notes-key signed the note. It can fail a field, but withdraws no other note.",
        "Ask its author to write it again with --key, or add the author's key.",
    ),
    "bad-signature": FindingCode(
        "The signature was not made with this key, or the files are not those that were signed.",
        "Fetch the directory and its signature again, and check that the key is the signer's.",
    ),
    "not-signed": FindingCode(
        "The signature is valid, but these files are outside it, and could have been changed by anyone.",
        "Do not load them, or ask the signer to include them.",
    ),
    "quick": FindingCode(
        "--quick checked only the size of the large files, so a change inside them would go unseen.",
        "Verify without --quick before you rely on the weights.",
    ),
    "note-damaged": FindingCode(
        "A note was edited or removed, or cannot be read.", "Restore the notes from a good copy."
    ),
}
