"""Defines the evidence on where the examples came from: datasets, their splits, and data that was prepared
earlier.
"""

from asrun_schema.probe_evidence.base import ProbeEvidence


class DataSource(ProbeEvidence):
    """A dataset that was loaded. `rows` is None for a stream."""

    name = "probe.source"
    names: list[str]
    rows: int | None = None


class Split(ProbeEvidence):
    """The two parts that `train_test_split` made of a dataset."""

    name = "probe.split"
    train: int
    held_out: int


class SetSizes(ProbeEvidence):
    """The rows that the trainer was given."""

    name = "probe.set_sizes"
    train: int
    held_out: int


class PreparedFolder(ProbeEvidence):
    """A dataset that `save_to_disk` wrote, or `load_from_disk` read."""

    name = "probe.prepared_folder"
    folders: list[str]
    """Its folder's name, and that of the folder above."""
    written: bool


class EncodedAgain(ProbeEvidence):
    """Examples of one data file, encoded as this run is configured, and looked for in the prepared data."""

    name = "probe.encoded_again"
    source: str
    examples: int
    missing: int
    other_labels: int
    """Examples whose tokens are there, with loss on other ones."""
    whole: bool = True
    """Whether all of the prepared data was searched, and was meant to hold each example of the file once."""
    in_file: int | None = None
    """The examples that the run takes from the file, if they were counted."""
    prepared: int = 0
    """The texts in the prepared data."""


class OwnTexts(ProbeEvidence):
    """Prepared rows that keep their text beside their ids, and how many decode to something else."""

    name = "probe.own_texts"
    rows: int
    differing: int
