"""Which rows went to which rank, epoch and set. Rows are known by digests of their content."""

from collections.abc import Iterable
from itertools import combinations, pairwise
from typing import Any

from asrun_schema import probe_evidence as seen
from asrun_schema.probe_evidence import Samples
from asrun_verify import sightings as probes
from asrun_verify.checks.artifacts.defaults import amount_of, unless_replaced
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.checks.probes.share import FewFlawed, Share
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.subject import Sources
from asrun_verify.wording import counted

_FEWEST_ROWS = 8
_DISTINCT = 0.8
"""Data with more repeats than this leaves overlaps by itself."""


def _passes(sources: Sources) -> dict[int, list[Samples]]:
    """By rank: each pass over the data, with the rows of all its reports."""
    joined: dict[int, list[Samples]] = {}
    for rank, reports in probes.by_rank(sources, Samples).items():
        by_epoch: dict[int, Samples] = {}
        for report in reports:
            rows = by_epoch[report.epoch].rows if report.epoch in by_epoch else []
            by_epoch[report.epoch] = Samples(report.epoch, rows + report.rows, report.count, report.whole)
        joined[rank] = list(by_epoch.values())
    return joined


def _distinct(rows: list[int]) -> set[int]:
    if len(rows) < _FEWEST_ROWS or len(set(rows)) < _DISTINCT * len(rows):
        raise Unobserved("too few different rows were fed to tell them apart")
    return set(rows)


class RanksDisjoint(FewFlawed, frozen=True):
    """In the first pass over the data, the ranks were fed different rows."""

    id = "ranks_disjoint"
    tolerated = 0.6
    noted = 0.3
    rules_out = "A loader that is not sharded, so that every rank trains on the same rows."
    cannot_see = "Unsharded ranks that shuffle a large set differently, and models split across ranks."
    next_step = "Give the loader a DistributedSampler, or pass it through `accelerator.prepare`."

    def gather(self, sources: Sources) -> Share:
        firsts = [passes[0].rows for passes in _passes(sources).values()]
        if sources.subject.record.world_size == 1 or sources.setting("parallelism_config"):
            raise NotApplicable("there is one stream of data")
        weights = sources.subject.record.trouble(seen.Weights.name)
        if len(firsts) < 2 or (weights and not (sources.setting("fsdp") or sources.setting("deepspeed"))):
            raise Unobserved(weights or "only one rank reported its rows")
        if firsts[0] == firsts[1] and len(set(firsts[0])) >= _FEWEST_ROWS:
            return Share(
                len(firsts[0]), len(firsts[0]), "rows of a rank were also fed to another, in the same order"
            )
        sets = [_distinct(rows) for rows in firsts[:16]]
        shared, total = max(
            ((len(a & b), min(len(a), len(b))) for a, b in combinations(sets, 2)), key=lambda p: p[0] / p[1]
        )
        return Share(
            shared,
            total,
            "rows of a rank were also fed to another",
            not probes.latest(sources, seen.Loader).once,
        )


class LoaderWorkers(Check[tuple[int, Share]], frozen=True):
    """The loader had the requested number of workers, and those of a stream did not each yield the same
    rows."""

    id = "loader_workers"
    rules_out = "An iterable dataset that is not split among its workers."
    cannot_see = "Workers that repeat a stream in different orders, beyond the rows that are kept."
    next_step = "Split the stream by `torch.utils.data.get_worker_info()`."

    def gather(self, sources: Sources) -> tuple[int, Share]:
        loader = probes.latest(sources, seen.Loader)
        rows = next(iter(_passes(sources).values()))[0].rows if loader.streams and loader.workers > 1 else []
        size = max(loader.fed_sizes, default=1)
        batches = [tuple(rows[start : start + size]) for start in range(0, len(rows), size)]
        repeats = sum(first == second for first, second in pairwise(batches)) if len(set(rows)) > size else 0
        evidence = loader.workers, Share(repeats, len(batches), "batches repeat the one before")
        if sources.request is None and not repeats:
            raise NotApplicable("nothing is asked")
        return evidence if repeats else unless_replaced(self, sources, evidence)

    def judge(self, request: Any, evidence: tuple[int, Share]) -> Outcome:
        workers, (repeats, total, what, *_) = evidence
        if repeats > total / 3:
            return Outcome(False, f"{counted(workers, 'worker')}, and {repeats:,} of {total:,} {what}")
        return Outcome(request is None or float(request) == workers, counted(workers, "worker"))


class Reshuffled(Check[tuple[bool, int, int]], frozen=True):
    """A loader that shuffles fed each pass in a new order, and one that was asked to shuffle does."""

    id = "reshuffled"
    rules_out = "A DistributedSampler without `set_epoch`, or a seed that is set again each epoch."
    cannot_see = "Runs of one pass, streams, and samplers of the script's own."
    next_step = "Call `sampler.set_epoch(epoch)`, and seed once."

    def gather(self, sources: Sources) -> tuple[bool, int, int]:
        loader, asked = probes.latest(sources, seen.Loader), sources.field.setting == "shuffle"
        orders = [
            one.rows[:64]
            for one in next(iter(_passes(sources).values()))
            if len(set(one.rows)) >= _FEWEST_ROWS
        ]
        same = sum(a[: len(b)] == b[: len(a)] for a, b in pairwise(orders))
        if asked and sources.request and len(orders) < 2 and not loader.shuffles:
            raise Unobserved("there was one pass, by a sampler that is not known to shuffle")
        if not asked and not loader.shuffles:
            raise NotApplicable("the loader is not meant to shuffle")
        if len(orders) < 2:
            raise Unobserved("there was only one pass over the data")
        return asked, same, len(orders) - 1

    def judge(self, request: Any, evidence: tuple[bool, int, int]) -> Outcome:
        asked, same, later = evidence
        agrees = (same < later) == (bool(request) or not asked)
        return Outcome(agrees, f"{same} of {counted(later, 'later pass')} in the order of the one before")

    def failures(self, request: Any, evidence: tuple[bool, int, int]) -> Iterable[Failure]:
        asked, same, later = evidence
        yield Failure("the opposite", request, (asked, later if same < later else 0, later))


class ResumeContinues(Check[Share], frozen=True):
    """A launch that resumed in the middle of a pass did not feed that pass's first rows again.

    With `ignore_data_skip` it is meant to. Outside Trainer, a pass that begins again in a new order only
    warns.
    """

    id = "resume_continues"
    rules_out = "A resume that starts the data over, or goes on in another order."
    cannot_see = "Rows that were skipped, and passes past the rows that are kept."
    next_step = (
        "Keep the data, the batch size and the seed as they were, and let the trainer skip what is done."
    )

    def gather(self, sources: Sources) -> Share:
        earlier = sources.subject.earlier
        if earlier is None or (sources.field.setting == "resume_from_checkpoint" and not sources.request):
            raise NotApplicable("the launch continues none")
        if sources.setting("ignore_data_skip") and sources.field.setting != "ignore_data_skip":
            raise NotApplicable("the data is meant to start over")
        before = Sources(earlier, sources.field)
        passes, loader = next(iter(_passes(before).values())), probes.latest(before, seen.Loader)
        done = passes[-1].count * earlier.record.world_size
        length = loader.rows or (passes[0].count * earlier.record.world_size if passes[0].whole else None)
        if (length is None and not loader.streams) or (
            length and done > length - max(loader.fed_sizes) * earlier.record.world_size
        ):
            raise Unobserved("the checkpoint was taken at the end of a pass")
        rows = next(iter(_passes(sources).values()))[0].rows
        old, new = _distinct(passes[-1].rows), set(rows)
        replayed = rows[:_FEWEST_ROWS] == passes[-1].rows[:_FEWEST_ROWS]
        began_midway = earlier.earlier is not None and len(passes) == 1
        excused = began_midway or (
            not replayed and (probes.plan(sources).framework != "transformers" or not loader.once)
        )
        return Share(
            len(old & new), min(len(old), len(new)), "rows of the interrupted pass were fed again", excused
        )

    def judge(self, request: Any, evidence: Share) -> Outcome:
        again, total, what, excused, _ = evidence
        observed, restarted = f"{again:,} of {total:,} {what}", again > total / 4
        return Outcome(excused or not restarted, observed, observed if restarted else None)

    def failures(self, request: Any, evidence: Share) -> Iterable[Failure]:
        yield Failure("a pass that began again", request, evidence._replace(flawed=evidence.total))


class DataSkip(ResumeContinues, frozen=True):
    """A resumed launch began its pass again if `ignore_data_skip` is set, and went on with it if not."""

    id = "data_skip"
    rules_out = "A resume that treats the data otherwise than was asked."

    def gather(self, sources: Sources) -> Share:
        if sources.field.origin == "default":
            raise NotApplicable("resume_continues judges it")
        return super().gather(sources)._replace(excused=False)

    def judge(self, request: Any, evidence: Share) -> Outcome:
        outcome = super().judge(request, evidence)
        return Outcome(outcome.agrees != bool(request), outcome.observed)

    def failures(self, request: Any, evidence: Share) -> Iterable[Failure]:
        yield Failure("the opposite request", not request, evidence)


class HeldOut(FewFlawed, frozen=True):
    """Few rows of each evaluation set were also trained on. A set with "train" in its name is exempt."""

    id = "held_out"
    tolerated = 0.3
    noted = 0.02
    rules_out = "A split that was made after oversampling, or an evaluation on the training set."
    cannot_see = "Near duplicates, and rows past the first 2,000 of a set or 500,000 of the training."
    next_step = "Remove duplicates before the split, and oversample after it."

    def gather(self, sources: Sources) -> Share:
        sets = [one for one in probes.every(sources, seen.Evaluation) if "train" not in one.label]
        if not sets:
            raise NotApplicable("only the training set was evaluated")
        worst = max(sets, key=lambda one: one.trained_on / one.rows)
        rows = next(iter(_passes(sources).values()))[0].rows
        # Inputs from a small space, such as sums of two digits, meet again by chance.
        crowded = len(set(rows)) < len(rows) / 5
        return Share(worst.trained_on, worst.rows, f"rows of {worst.label} were also trained on", crowded)


class NamedSets(FewFlawed, frozen=True):
    """Evaluation sets that were named apart were evaluated on different rows."""

    id = "named_sets"
    guard = True
    tolerated = 0.0
    rules_out = "One loader being reused for every named set."
    cannot_see = "Sets that were swapped, and a single set."
    next_step = "Look for a cached evaluation loader, as with persistent workers."

    def gather(self, sources: Sources) -> Share:
        sets = [one for one in next(iter(probes.by_rank(sources, seen.Evaluation).values())) if one.named]
        if len(sets) < 2:
            raise NotApplicable("there is one set")
        twins = [(a, b) for a, b in combinations(sets, 2) if a.digest == b.digest and a.named != b.named]
        names = list(dict.fromkeys(b.label for _, b in twins))
        return Share(len(names), len(sets), "sets got the rows of another", examples=names)


class SeedInForce(Check[list[tuple[int, seen.Seed]]], frozen=True):
    """At the first step, torch's generator had the requested seed, or that seed plus the rank.

    Random numbers that were drawn before any seed was set, as for a new head or adapter, are a warning.
    """

    id = "seed_in_force"
    rules_out = "A seed that was never set, or that other code set again."
    cannot_see = "Python's and numpy's generators, and kernels that are not deterministic."
    next_step = "Set the seed once, first, and look for other calls of `manual_seed`."

    def gather(self, sources: Sources) -> list[tuple[int, seen.Seed]]:
        amount_of(sources.request)
        seeds = [(rank, found[0]) for rank, found in probes.by_rank(sources, seen.Seed).items()]
        if (
            sources.subject.launch
            and sources.subject.launch.first_step
            and not self.judge(sources.request, seeds).agrees
        ):
            raise Unobserved("the launch restored its generator from a checkpoint")
        return unless_replaced(self, sources, seeds)

    def judge(self, request: Any, evidence: list[tuple[int, seen.Seed]]) -> Outcome:
        wrong = [
            seed
            for rank, seed in evidence
            if int(request) not in (seed.torch, seed.torch - rank) and (not rank or seed.torch > 2**32)
        ]
        late = "random numbers were drawn before it was first set, so new weights may not be reproducible"
        return Outcome(
            not wrong,
            f"seed {(wrong or [evidence[0][1]])[0].torch}",
            late if evidence[0][1].drew_before else None,
        )


class DataSeed(Check[int | None], frozen=True):
    """The sampler that shuffles the training data drew from a generator with the requested seed."""

    id = "data_seed"
    rules_out = "A data seed that the sampler ignores."
    cannot_see = "Samplers other than torch's random one and transformers' grouping by length."
    next_step = "Keep accelerate's seedable sampler on, or set `seed`, which the other samplers follow."

    def gather(self, sources: Sources) -> int | None:
        request, seed = amount_of(sources.request), probes.latest(sources, seen.Seed)
        order = [
            one.value
            for one in sources.subject.record.seen.get(seen.IN_FORCE + "train_sampling_strategy", [])
        ]
        if seed.sampler is None and not {"random", "group_by_length"} & set(order):
            raise Unobserved("no sampler that is known here shuffled the data")
        if seed.sampler is None and sources.subject.record.world_size > 1 and request != seed.torch:
            raise Unobserved("the sampler's generator was not seen")
        return seed.torch if seed.sampler is None else seed.sampler

    def judge(self, request: Any, evidence: int | None) -> Outcome:
        return Outcome(int(request) == evidence, f"a sampler that drew from seed {evidence}")
