import pytest

pytest.importorskip("torch")

from rehearsing import rehearse

DATA = "dataset_unchanged draws_fresh every_row_fed evaluation_repeats"
WORKERS = "--num_workers=2"


def test_a_healthy_classifier_holds_every_property_that_applies():
    found = rehearse(f"classifier.py --with=own_generator,reseeded,batch_norm,cached {WORKERS}")
    found.require(f"{DATA} rows_apart padding_ignored gradients_arrive scores_are_logits")
    assert "only in training mode" in found.observed("rows_apart")


def test_each_fault_of_a_classifier_is_found():
    faults = "edited_in_place,in_order,augmented_evaluation,batch_second,pools_padding,softmax"
    found = rehearse(f"classifier.py --with={faults}")
    found.require(
        broken="dataset_unchanged",
        doubtful="every_row_fed evaluation_repeats rows_apart padding_ignored scores_are_logits",
    )
    assert found.observed("every_row_fed") == "the same 4 of 100 rows are left out of every epoch"
    assert found.observed("rows_apart").endswith("in the output of body (GRU)")


def test_a_generator_that_workers_copy_is_found_beside_one_that_they_do_not():
    found = rehearse(f"classifier.py --with=own_generator {WORKERS}").require(broken="draws_fresh")
    assert "from a Generator of its own in workers 0 and 1" in found.observed("draws_fresh")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "ranks", "broken", "doubtful"),
    [
        ("own_generator --num_workers=1", 1, "draws_fresh", ""),
        (f"streamed {WORKERS}", 1, "draws_fresh", ""),
        ("distributed_sampler,no_set_epoch", 1, "draws_fresh", ""),
        (f"edited_in_place {WORKERS}", 1, "", "dataset_unchanged evaluation_repeats"),
        ("own_iterator,edited_in_place,in_order", 1, "dataset_unchanged", "every_row_fed evaluation_repeats"),
        ("mixed_with_recent", 1, "", "dataset_unchanged"),
        ("detached", 1, "", "gradients_arrive"),
        ("no_signal", 1, "", "gradients_arrive"),
        ("normalised_over_rows", 1, "", "rows_apart"),
        ("one_dataset", 1, "", "evaluation_repeats"),
        ("no_eval_mode", 1, "", "evaluation_repeats"),
        ("dropout_always", 1, "", "evaluation_repeats"),
        ("unsplit,plain_data", 2, "ranks_differ", ""),
        ("unsplit,no_loader,noise_by_rank,reduced_by_hand", 2, "ranks_differ", ""),
        ("unsplit,no_loader", 2, "ranks_differ", ""),
        ("summed_over_ranks,plain_data --batch_size=4", 2, "", "same_as_one_batch"),
    ],
)
def test_a_fault_in_another_form(words, ranks, broken, doubtful):
    rehearse(f"classifier.py --with={words}", ranks).require(broken=broken, doubtful=doubtful)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "ranks", "held"),
    [
        (f"own_generator,seeded_by_index {WORKERS}", 1, DATA),
        ("own_iterator,persistent --num_workers=1", 1, DATA),
        ("views_in_turn,plain_data", 1, "dataset_unchanged"),
        (f"streamed,split_stream {WORKERS}", 1, "draws_fresh"),
        ("plain_data --batch_size=4", 2, f"{DATA} ranks_differ same_as_one_batch"),
        ("no_loader,batch_norm", 2, "ranks_differ"),
    ],
)
def test_a_design_that_looks_like_a_fault_gets_no_finding(words, ranks, held):
    rehearse(f"classifier.py --with={words}", ranks).require(held)
