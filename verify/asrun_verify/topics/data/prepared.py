"""Whether data that was prepared earlier is what this run would have prepared."""

from pathlib import PurePath

from asrun_schema.probe_evidence.sources import EncodedAgain, OwnTexts, PreparedFolder
from asrun_verify.checks import finality
from asrun_verify.checks.fraction import Fraction, FractionCheck
from asrun_verify.context import probes
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved

_DIFFER = "examples that were encoded again differ from the prepared data"


class PreparedFresh(FractionCheck, frozen=True):
    """The folder of prepared data was written by this run, or holds what this run would have encoded.

    Up to 24 examples of each local data file are encoded again by the framework, with this run's template,
    mask, length limit and tokenizer, and looked for in it. Rows that keep their text are also decoded, and
    compared with it. With `only_guards`, it looks at whatever was loaded, for a run that names no folder.
    """

    id = "prepared_fresh"
    tolerated = 0.05
    noted = 0.0
    rules_out = "Prepared data that was made from other data, or under another template, mask or tokenizer."
    cannot_see = (
        "A change to examples that were not sampled, and data that is in no local JSON or Parquet file."
    )
    next_step = "Delete the prepared data or name a new folder, and train again."
    is_final = finality.always

    only_guards: bool = False

    def is_guard(self) -> bool:
        return self.only_guards

    def gather(self, sources: Sources) -> Fraction:
        if self.only_guards:
            if sources.setting("prepared_data") or not probes.maybe(sources, PreparedFolder):
                raise NotApplicable("no prepared data was loaded, or it has a key of its own")
            return _compared(sources)
        if not isinstance(sources.request, str):
            raise NotApplicable("no folder is named")
        name = PurePath(sources.request).name
        own = [each for each in probes.every(sources, PreparedFolder) if name in each.folders]
        if not own:
            raise Unobserved(f"the run was not seen to write or load {name}")
        if all(each.written for each in own) or (own[0].written and not probes.maybe(sources, EncodedAgain)):
            return Fraction(0, len(own), "datasets there are older than this run")
        return _compared(sources)


def _compared(sources: Sources) -> Fraction:
    texts = [each for each in probes.maybe(sources, OwnTexts) if each.rows]
    if texts and texts[0].differing > texts[0].rows / 2:
        sources.cite("seen in the rows loaded from disk")
        return Fraction(texts[0].differing, texts[0].rows, "prepared rows do not decode to their own text")
    if not probes.maybe(sources, EncodedAgain):
        trouble = sources.subject.record.trouble(EncodedAgain.name)
        raise Unobserved(trouble or "the data was prepared earlier, and asrun cannot encode it again")
    files = probes.every(sources, EncodedAgain)
    found = [_of_a_file(each) for each in files]
    worst = max(found, key=lambda each: each.flawed / max(1, each.total))
    expected = sum(each.in_file or 0 for each in files)
    counted_all = all(each.whole and each.in_file for each in files) and not sources.gap
    if not worst.flawed and counted_all and files[0].prepared > expected:
        return Fraction(
            files[0].prepared - expected, files[0].prepared, "prepared examples are of other data"
        )
    if not all(each.total for each in found):
        sources.gap = "no example of one dataset was found in the part of the prepared data that was searched"
    return worst if worst.flawed else Fraction(0, sum(each.total for each in found), _DIFFER)


def _of_a_file(file: EncodedAgain) -> Fraction:
    missing = file.missing * file.whole
    what = "have loss on other tokens in" if file.other_labels > missing else "are not in"
    return Fraction(
        missing + file.other_labels,
        file.examples - file.missing + missing,
        f"examples of {file.source}, encoded as this run is configured, {what} the prepared data",
    )
