"""Judges the checks on data, tokens, length, evaluation and loss on evidence that is written out here."""

import msgspec
import pytest

from asrun_schema.evidence import Site, Stamp
from asrun_schema.manifest import Field, Source
from asrun_schema.probe_evidence.compute import Rewards
from asrun_schema.probe_evidence.data import CacheHit, Loader, MapShard, Samples
from asrun_schema.probe_evidence.evaluation import Evaluation
from asrun_schema.probe_evidence.inputs import FileOpened
from asrun_schema.probe_evidence.sources import DataSource, EncodedAgain, OwnTexts, PreparedFolder
from asrun_schema.probe_evidence.tokens import Tokens
from asrun_schema.probe_evidence.training import Ending, Plan
from asrun_schema.values import Content, pack
from asrun_verify.checks import find
from asrun_verify.context.sources import LaunchContext
from asrun_verify.fields.pairing import pairing_of
from asrun_verify.judging.judge import judge_pair
from asrun_verify.record.evidence import LaunchRecord, Seen
from asrun_verify.topics.length.steps import StepCount, StepsTaken

TRAINER, PLAIN = Plan("transformers"), Plan("plain")
FIRST, SECOND = list(range(16)), list(range(16, 32))


def launch(*ranks, earlier=None):
    """Make a launch from a list of evidence for each rank."""
    record = LaunchRecord([], len(ranks))
    record.missing_ranks = list
    for rank, evidence in enumerate(ranks):
        stamp = Stamp(f"rank-{rank}", 1, 0.0, rank, len(ranks))
        for one in evidence:
            seen = Seen(msgspec.to_builtins(one, str_keys=True), Site(0, one.name, "probe", ""), stamp, 1, 1)
            record.seen.setdefault(one.name, []).append(seen)
    return LaunchContext([], None, record, earlier=earlier)


def field(setting, value):
    name = setting.removeprefix("dataloader_")
    return Field(name, pack(value), "captured", Source("config"), pairing_of(setting, probed=True), setting)


def judged(check, setting, value, context, **others):
    context.fields = [field(setting, value), *(field(*other) for other in others.items())]
    return judge_pair(find(check)(), context.fields[0], context)


def loader(**options):
    return Loader({4: 4}, {4: 4}, **options)


def epoch(rows, number=0):
    return Samples(number, rows, len(rows))


@pytest.mark.parametrize(
    ("other", "once", "verdict"),
    [
        (SECOND, True, "confirmed"),
        (SECOND, False, "inert"),
        (FIRST[::-1], True, "contradicted"),
        (FIRST, False, "contradicted"),
        ([16] * 16, True, "unobserved"),
    ],
)
def test_disjoint_ranks_count_only_under_a_sampler_that_could_not_overlap(other, once, verdict):
    ranks = [[epoch(rows), loader(once=once)] for rows in (FIRST, other)]
    assert judged("ranks_disjoint", "world_size", 2, launch(*ranks)).verdict == verdict


@pytest.mark.parametrize(("last", "verdict"), [(39, "confirmed"), (38, "contradicted")])
def test_the_last_of_many_ranks_is_compared_too(last, verdict):
    fed = [list(range(16 * rank, 16 * rank + 16)) for rank in (*range(39), last)]
    ranks = [[epoch(rows), loader(once=True)] for rows in fed]
    assert judged("ranks_disjoint", "world_size", 40, launch(*ranks)).verdict == verdict


@pytest.mark.parametrize(
    ("shuffle", "second", "verdict"),
    [
        (True, FIRST[::-1], "confirmed"),
        (True, FIRST, "contradicted"),
        (False, FIRST, "confirmed"),
        (False, FIRST[::-1], "contradicted"),
    ],
)
def test_the_order_of_a_second_epoch(shuffle, second, verdict):
    context = launch([epoch(FIRST), epoch(second, 1), loader()])
    assert judged("reshuffled", "shuffle", shuffle, context).verdict == verdict


@pytest.mark.parametrize(
    ("plan", "after", "verdict"),
    [
        (TRAINER, SECOND, "confirmed"),
        (TRAINER, [], "inert"),
        (PLAIN, SECOND, "confirmed"),
        (PLAIN, FIRST[::-1], "contradicted"),
        (TRAINER, FIRST[::-1], "contradicted"),
        (PLAIN, FIRST, "contradicted"),
    ],
)
def test_an_interrupted_epoch_may_not_begin_again_in_any_order(plan, after, verdict):
    context = launch([plan, epoch(after)], earlier=launch([epoch(FIRST), loader(rows=64, once=True)]))
    assert judged("resume_continues", "resume_from_checkpoint", True, context).verdict == verdict


@pytest.mark.parametrize(
    ("workers", "rows", "verdict"),
    [
        (2, FIRST[:4] + FIRST + SECOND, "confirmed"),
        (-1, FIRST[:4] + FIRST + SECOND, None),
        (8, FIRST[:4] + FIRST + SECOND, "unobserved"),
        (-1, FIRST[:4] * 2 + SECOND[:4] * 2, "contradicted"),
        (8, FIRST[:4] * 2 + SECOND[:4] * 2, "contradicted"),
    ],
)
def test_one_repeated_batch_is_not_a_repeated_stream(workers, rows, verdict):
    context = launch([epoch(rows), loader(streams=True, workers=2)])
    pair = judged("loader_workers", "dataloader_num_workers", workers, context)
    assert (pair and pair.verdict) == verdict


@pytest.mark.parametrize(
    ("opened", "verdict"),
    [
        (FileOpened("train.json", named=True), "confirmed"),
        (FileOpened("other.json", named=False), "contradicted"),
        (FileOpened("other.json", named=True), "unobserved"),
    ],
)
def test_only_other_data_contradicts_a_data_file(opened, verdict):
    file = Content("0" * 64, 1, "train.json")
    assert judged("file_read", "train_data", file, launch([opened])).verdict == verdict


@pytest.mark.parametrize(
    ("written", "found", "verdict"),
    [
        (True, [], "confirmed"),
        (False, [], "unobserved"),
        (False, [OwnTexts(8, 0)], "unobserved"),
        (False, [OwnTexts(8, 8)], "contradicted"),
        (False, [EncodedAgain("a", 24, 0, 0)], "confirmed"),
        (False, [EncodedAgain("a", 0, 0, 0)], "inert"),
        (False, [EncodedAgain("a", 24, 24, 0)], "contradicted"),
        (False, [EncodedAgain("a", 24, 0, 24)], "contradicted"),
        (False, [EncodedAgain("a", 24, 20, 0, whole=False)], "confirmed"),
        (False, [EncodedAgain("a", 24, 0, 0, in_file=24, prepared=48)], "contradicted"),
    ],
)
def test_prepared_data_counts_if_it_is_new_or_was_compared(written, found, verdict):
    context = launch([PreparedFolder(["prepared"], written), *found])
    assert judged("prepared_fresh", "prepared_data", "data/prepared", context).verdict == verdict


LOADED = PreparedFolder(["prepared"], written=False)


@pytest.mark.parametrize(
    ("evidence", "datasets", "limit"),
    [
        ([DataSource(["a"], 10)], "confirmed", "confirmed"),
        ([DataSource(["a"], 20)], "confirmed", "contradicted"),
        ([DataSource(["a"], 5)], "confirmed", "unobserved"),
        ([DataSource(["b"], 10)], "contradicted", "unobserved"),
        ([LOADED, EncodedAgain("a", 10, 0, 0, in_file=10)], "confirmed", "unobserved"),
        ([LOADED, EncodedAgain("a", 10, 10, 0, in_file=10)], "unobserved", "unobserved"),
    ],
)
def test_a_named_dataset_and_its_limit(evidence, datasets, limit):
    assert judged("datasets_loaded", "datasets", ["a"], launch(evidence)).verdict == datasets
    assert judged("sample_limit", "max_samples", 10, launch(evidence), datasets=["a"]).verdict == limit


@pytest.mark.parametrize(
    ("ranks", "verdict"),
    [
        ([[MapShard(None, 8)]], "confirmed"),
        ([[CacheHit(8, {}, False)]], "contradicted"),
        ([[], [MapShard(None, 8)]], "inert"),
    ],
)
def test_a_bypassed_cache_counts_only_if_the_first_rank_encoded(ranks, verdict):
    assert judged("cache_bypassed", "overwrite_cache", True, launch(*ranks)).verdict == verdict


@pytest.mark.parametrize(
    ("ends", "verdict"),
    [({"end_supervised": 8}, "confirmed"), ({"end_masked": 8}, "contradicted"), ({}, "inert")],
)
def test_answers_with_no_end_token_have_none_to_mask(ends, verdict):
    context = launch([Tokens(texts=8, causal=8, prompt_masked=8, **ends)])
    assert judged("end_supervised", "eos_token", None, context).verdict == verdict


@pytest.mark.parametrize(
    ("starts", "verdict"),
    [
        ({"prefixed": 8}, "confirmed"),
        ({"prefixed": 8, "doubled_prefix": 8}, "contradicted"),
        ({"unprefixed": 8}, "contradicted"),
        ({"unprefixed": 2}, "inert"),
    ],
)
def test_a_bos_token_counts_only_if_an_example_began_with_one(starts, verdict):
    context = launch([Tokens(texts=8, **starts)])
    assert judged("single_prefix", "add_bos_token", True, context).verdict == verdict


@pytest.mark.parametrize(
    ("plan", "labelled", "verdict", "warns"),
    [
        (TRAINER, 0, "confirmed", False),
        (PLAIN, 0, "confirmed", False),
        (TRAINER, 20, "contradicted", False),
        (PLAIN, 20, "inert", True),
    ],
)
def test_padding_with_labels(plan, labelled, verdict, warns):
    context = launch([plan, Tokens(tokens=80, eligible=70, padding=20, padding_supervised=labelled)])
    pair = judged("padding_masked", "pad_token", None, context)
    assert (pair.verdict, pair.warning is not None) == (verdict, warns)


@pytest.mark.parametrize(
    ("trained", "leaked", "verdict"),
    [(FIRST, 0, "confirmed"), (FIRST, 8, "contradicted"), ([0] * 16, 0, "inert")],
)
def test_a_held_out_set_counts_only_where_examples_do_not_meet_by_chance(trained, leaked, verdict):
    context = launch([epoch(trained), Evaluation("eval", 8, "digest", leaked)])
    assert judged("held_out", "eval_data", None, context).verdict == verdict


@pytest.mark.parametrize(("functions", "verdict"), [(1, "contradicted"), (2, "confirmed"), (3, "inert")])
def test_a_reward_that_the_trainer_added_could_hide_a_dropped_one(functions, verdict):
    context = launch([Ending(), Rewards(["reward"] * functions, 4, [4] * functions)])
    assert judged("rewards_vary", "reward_funcs", ["first", "second"], context).verdict == verdict


@pytest.mark.parametrize(
    ("taken", "agrees", "observed"),
    [
        (StepsTaken(10, "step"), True, "10 steps"),
        (StepsTaken(11, "step"), False, "11 steps"),
        (StepsTaken(11, "step", counted_by_script=True), True, "11 steps, numbered 0 to 10"),
        (StepsTaken(13, "step", counted_by_script=True, skipped=3), True, "10 steps"),
        (StepsTaken(13, "step", skipped=3), False, "13 steps"),
    ],
)
def test_only_a_scripts_own_loop_may_count_its_steps_otherwise(taken, agrees, observed):
    outcome = StepCount().judge(10, taken)
    assert (outcome.agrees, outcome.observed) == (agrees, observed)


def test_the_advice_to_split_a_stream_is_only_for_one_that_repeats():
    def advice(rows, **options):
        return judged(
            "loader_workers", "dataloader_num_workers", 2, launch([epoch(rows), loader(**options)])
        ).next_step

    assert "Split the stream" in advice(FIRST[:4] * 2 + SECOND[:4] * 2, streams=True, workers=2)
    assert advice(FIRST, workers=0) is None
