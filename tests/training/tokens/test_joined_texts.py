import pytest

torch = pytest.importorskip("torch")

from types import SimpleNamespace

from asrun.instrument.batches import Batch, SpecialTokens
from asrun.probes.tokens import token_counts
from asrun.probes.tokens.texts import texts_of
from asrun_schema.probe_evidence.tokens import Tokens

PAD, BOS, EOS, NO = 0, 1, 2, -100
SPECIAL = SpecialTokens()
SPECIAL.read(SimpleNamespace(pad_token_id=PAD, bos_token_id=BOS, eos_token_id=EOS))


def batches():
    end_is_masked = {
        "input_ids": [[BOS, 5, 6, EOS], [BOS, 7, PAD, PAD]],
        "labels": [[NO, NO, 6, NO], [BOS, 7, NO, NO]],
        "attention_mask": [[1, 1, 1, 1], [1, 1, 0, 0]],
    }
    follows_a_text_with_loss = {"input_ids": [[EOS]], "labels": [[NO]], "attention_mask": [[1]]}
    only_padding = {"input_ids": [[PAD, PAD]], "labels": [[PAD, NO]], "attention_mask": [[0, 0]]}
    packed = {
        "input_ids": [[BOS, BOS, 5, EOS, 8, 9]],
        "labels": [[BOS, BOS, 5, EOS, 8, 9]],
        "position_ids": [[0, 1, 2, 3, 0, 1]],
    }
    given = end_is_masked, follows_a_text_with_loss, only_padding, packed
    return [Batch({key: torch.tensor(rows) for key, rows in each.items()}, 1, SPECIAL) for each in given]


def test_no_text_runs_into_the_next_batch():
    found = [ids.tolist() for ids, _ in texts_of(batch.parts[0] for batch in batches())]
    assert found == [[BOS, 5, 6, EOS], [BOS, 7], [EOS], [BOS, BOS, 5, EOS], [8, 9]]


@pytest.mark.parametrize("reads_each", [False, True])
def test_batches_count_the_same_whenever_they_are_read(reads_each):
    probe = token_counts.TokenProbe(SimpleNamespace(special_tokens=SPECIAL))
    for batch in batches():
        probe.on_batch(batch)
        if reads_each:
            probe.on_read()
    probe.on_read()

    sizes = {"rows": 5, "texts": 5, "tokens": 13, "padding": 4, "lengths": {4: 2}, "packed_rows": 1}
    edges = {"prefixed": 3, "unprefixed": 2, "doubled_prefix": 1, "ends_in_eos": 3}
    loss = {"eligible": 8, "supervised": 6, "causal": 4, "without_loss": 1, "prompt_masked": 1}
    ends = {"end_supervised": 1, "end_masked": 1, "padding_supervised": 1, "boundaries_supervised": 1}
    assert probe._tokens == Tokens(**sizes, **edges, **loss, **ends)
