import pytest

torch = pytest.importorskip("torch")

import json
import random
import shutil
import sys
from pathlib import Path

import datasets
import lab
import transformers
from twins import after, twin

import asrun
from runs import pairs, verdicts

OTHER = (
    "{% for m in messages %}{{ 'Q' if m.role == 'user' else 'A' }} : "
    "{% generation %}{{ m.content }} <end>{% endgeneration %} {% endfor %}"
)


def write_template(_broken):
    Path("t.jinja").write_text(OTHER)


def with_template():
    tok = lab.tokenizer()
    tok.chat_template = OTHER
    return tok


@twin(
    {"chat_template_path": "template_rendered", "num_proc": "encode_workers"},
    {"chat_template_path": "t.jinja", "num_proc": 2},
)
@after(write_template)
def test_the_template_in_every_worker(broken):
    def encode(row, rank):
        return lab.encode(row, lab.tokenizer() if broken and rank == 2 else with_template())

    data = lab.chats(12).map(encode, with_rank=True, num_proc=3 if broken else 2, remove_columns="messages")
    lab.finish(lab.trainer(data=data, tok=with_template()))


@twin({"chat_template": "template_rendered"})
def test_the_template_that_ships_is_the_trained_one(broken):
    lab.finish(
        lab.trainer(data=lab.rows(tok=with_template()), tok=lab.tokenizer() if broken else with_template())
    )


def encode_earlier(broken):
    write_template(broken)
    lab.forked(lambda: lab.rows(tok=lab.tokenizer() if broken else with_template()).save_to_disk("encoded"))


@twin({"chat_template_path": "template_in_rows"}, {"chat_template_path": "t.jinja"})
@after(encode_earlier)
def test_rows_that_were_encoded_by_another_command(broken):
    lab.finish(lab.trainer(data=datasets.load_from_disk("encoded"), tok=with_template()))


@pytest.mark.parametrize(("later", "verdict"), [("cut", "confirmed"), ("of another template", "unobserved")])
def test_every_row_that_was_encoded_earlier_is_searched_for_the_template(bench, later, verdict):
    def encode():
        right = lab.rows(tok=with_template())
        cut = lab.rows(8, tok=with_template()).map(lambda row: {key: row[key][:3] * 100 for key in row})
        rest = cut if later == "cut" else lab.rows(8)
        datasets.concatenate_datasets([right, rest]).save_to_disk("encoded")

    def script():
        tok, data = with_template(), datasets.load_from_disk("encoded")
        run = lab.trainer(data=data, tok=tok, max_steps=10)
        run._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(data)
        lab.finish(run)

    write_template(False)
    lab.forked(encode)
    report = lab.record(script, {"chat_template_path": "t.jinja", "max_length": 300})

    assert pairs(report, "chat_template_path")["template_in_rows"] == verdict


def test_a_sample_printed_under_the_old_template_is_no_encoding(bench):
    def script():
        print(lab.tokenizer().apply_chat_template(lab.chats()[0]["messages"], tokenize=False))
        lab.finish(lab.trainer(tok=with_template()))

    assert pairs(lab.record(script), "chat_template")["template_rendered"] == "confirmed"


def masked_rows():
    def encode(row):
        out, hidden = lab.encode(row, tok), json.loads(Path("mask.json").read_text())
        return out | {"labels": [-100 if label in hidden else label for label in out["labels"]]}

    tok = lab.tokenizer()
    return datasets.Dataset.from_json("chats.jsonl").map(encode, remove_columns="messages")


def fill_the_cache(broken):
    Path("mask.json").write_text("[10, 11]")
    lab.forked(lambda: (lab.chats().to_json("chats.jsonl"), masked_rows()))
    if broken:
        Path("mask.json").write_text("[10, 11, 12, 13, 14]")


@twin(
    {"mask_path": "cache_fresh", "train_file": "cache_fresh"},
    {"mask_path": "mask.json", "train_file": "chats.jsonl"},
)
@after(fill_the_cache)
def test_a_cache_hit_is_encoded_again(broken):
    lab.finish(lab.trainer(data=masked_rows()))


def test_a_random_function_is_no_stale_cache(bench):
    def rows():
        def noisy(row):
            import random

            return {"input_ids": (ids := random.choices(range(10, 20), k=8)), "labels": ids}

        return datasets.Dataset.from_json("chats.jsonl").map(noisy, remove_columns="messages")

    lab.forked(lambda: (lab.chats().to_json("chats.jsonl"), rows()))
    assert lab.record(lambda: lab.finish(lab.trainer(data=rows()))).ok


def write_two_files(_broken):
    lab.forked(
        lambda: [lab.chats(seed=seed).to_json(name) for seed, name in enumerate(["new.jsonl", "old.jsonl"])]
    )


@twin({"train_file": "file_read"}, {"train_file": "new.jsonl"})
@after(write_two_files)
def test_the_named_file_is_the_one_that_is_loaded(broken):
    lab.finish(lab.sft(data=datasets.Dataset.from_json("old.jsonl" if broken else "new.jsonl")))


@twin({"assistant_only_loss": "mask_fed"})
def test_a_collator_that_rebuilds_the_labels(broken):
    def collate(rows):
        batch = transformers.DataCollatorForSeq2Seq(tok)([{"input_ids": row["input_ids"]} for row in rows])
        return dict(batch, labels=batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100))

    tok = lab.tokenizer()
    lab.finish(lab.sft(assistant_only_loss=True, parts={"data_collator": collate} if broken else {}))


@twin({"loss_mask": "mask_fed", "loss": "loss_finite"}, also=["weights", "logging_nan_inf_filter"])
def test_labels_that_are_all_masked(broken):
    data = lab.rows().map(lambda row: {"labels": [-100 if broken else label for label in row["labels"]]})
    lab.finish(lab.trainer(data=data))


def plain_rows(tok, **options):
    def encode(row):
        return tok(tok.apply_chat_template(row["messages"], tokenize=False), **options)

    return lab.chats().map(encode, remove_columns="messages")


def causal(tok):
    return {"data_collator": transformers.DataCollatorForLanguageModeling(tok, mlm=False)}


@twin({"eos_token": "end_supervised"})
def test_a_pad_token_that_is_the_end_of_turn(broken):
    tok = lab.tokenizer()
    tok.pad_token = tok.eos_token if broken else tok.pad_token
    lab.finish(lab.trainer(data=plain_rows(tok), tok=tok, parts=causal(tok)))


@twin({"bos_token": "single_prefix"})
def test_a_doubled_prefix(broken):
    tok = lab.tokenizer(bos_token="<start>")
    data = plain_rows(tok).map(lambda row: {key: row[key][:1] * broken + row[key] for key in row})
    lab.finish(lab.trainer(data=data, tok=tok, parts=causal(tok)))


@twin({"pad_token": "padding_masked"})
def test_labels_copied_from_padded_ids(broken):
    tok = lab.tokenizer()
    data = plain_rows(tok, padding="max_length", max_length=40)
    copied = data.map(lambda row: {"labels": [t if t or broken else -100 for t in row["input_ids"]]})
    lab.finish(lab.trainer(data=copied, tok=tok))


@twin({"max_seq_length": "length_limit"}, {"max_seq_length": 24})
def test_a_length_limit_that_is_not_applied(broken):
    tok = lab.tokenizer()
    lab.finish(
        lab.trainer(
            data=plain_rows(tok, truncation=not broken, max_length=None if broken else 24),
            tok=tok,
            parts=causal(tok),
        )
    )


@twin({"max_length": "rows_kept"}, also=["train_data"])
def test_a_limit_that_cuts_off_the_answers(broken):
    lab.finish(lab.sft(data=lab.chats(longest=30), assistant_only_loss=True, max_length=16 if broken else 48))


@twin({"packing": "packing"}, also=["train_data"])
def test_packed_rows_under_a_plain_mask(broken):
    run = lab.sft(packing=True, max_length=96, per_device_train_batch_size=2)
    collate = run.data_collator
    if broken:
        run.data_collator = lambda rows: (
            (b := collate(rows)) | {"attention_mask": torch.ones_like(b["input_ids"])}
        )
    lab.finish(run)


@lab.needs_trl_1
@twin({"padding_free": "padding_share"})
def test_padding_free_batches(broken):
    run = lab.sft(padding_free=True, max_length=None)
    if broken:
        run.data_collator = transformers.DataCollatorForSeq2Seq(lab.tokenizer())
    lab.finish(run)


@lab.needs_trl_1
def test_the_settings_of_trls_preparation_are_confirmed(bench):
    def script():
        texts = [{"body": row["messages"][0]["content"], "title": "Q"} for row in lab.tiny.chats()]
        options = {
            "dataset_text_field": "body",
            "max_length": 6,
            "pad_to_multiple_of": 4,
            "shuffle_dataset": False,
        }
        lab.finish(
            lab.sft(
                str(lab.BASE),
                datasets.Dataset.from_list(texts),
                model_init_kwargs={"attn_implementation": "eager"},
                **options,
            )
        )

    found = verdicts(lab.record(script))
    names = [
        "dataset_text_field",
        "pad_to_multiple_of",
        "shuffle_dataset",
        "model_init_kwargs",
        "attn_implementation",
    ]
    assert {found[name] for name in names} == {"confirmed"}


@twin({"tokenizer": "shipped_vocabulary"})
def test_the_base_tokenizer_saved_over_the_trained_one(broken):
    tok, net = lab.tokenizer(), lab.model()
    tok.add_tokens(["<tool>"])
    net.resize_token_embeddings(len(tok))
    lab.finish(lab.trainer(net, tok=tok))
    if broken:
        lab.tokenizer().save_pretrained("out")


@twin({"tokenizer": "shipped_vocabulary"})
def test_a_saved_tokenizer_that_has_the_trained_vocabulary_and_other_rules(broken):
    from tokenizers import normalizers

    tok = lab.tokenizer()
    tok.backend_tokenizer.normalizer = normalizers.Lowercase()
    tok.backend_tokenizer.enable_truncation(4)
    lab.finish(lab.trainer(tok=tok))
    saved = lab.tokenizer()
    if not broken:  # Another spelling of the same rule.
        saved.backend_tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase()] * 2)
    saved.save_pretrained("out")


@twin({"tokenizer": "shipped_vocabulary"})
def test_a_tokenizer_that_is_saved_before_its_rules_are_changed(broken):
    from tokenizers import normalizers

    tok = lab.tokenizer()
    tok.save_pretrained("early")
    if broken:
        tok.backend_tokenizer.normalizer = normalizers.Lowercase()
    lab.finish(lab.trainer(tok=tok))
    shutil.copy("early/tokenizer.json", "out")


@twin({"packing": "packing"}, also=["train_data"])
def test_boundaries_that_are_dropped_on_the_way_to_the_model(broken):
    run = lab.sft(packing=True, max_length=96, per_device_train_batch_size=2)
    keys = ["input_ids", "labels"] + ["position_ids"] * (not broken)
    run.compute_loss = lambda model, inputs, **_: (
        model(**{key: inputs[key] for key in keys}, use_cache=False).loss
    )
    lab.finish(run)


@twin({"padding_free": "boundaries_fed"}, {"padding_free": True})
def test_rows_that_are_joined_and_lose_their_position_ids(broken):
    flatten = transformers.DataCollatorWithFlattening(return_position_ids=not broken)
    lab.finish(lab.trainer(parts={"data_collator": flatten}))


@twin({"tokenizer": "shipped_vocabulary"})
def test_added_tokens_that_the_trainers_tokenizer_lacks(broken):
    tok, net = lab.tokenizer(), lab.model()
    tok.add_tokens(["<think>"])
    net.resize_token_embeddings(len(tok))
    data = lab.rows(tok=tok).map(lambda row: {"input_ids": [len(tok) - 1, *row["input_ids"][1:]]})
    lab.finish(lab.trainer(net, data, lab.tokenizer()))
    if not broken:
        tok.save_pretrained("out")


@pytest.mark.parametrize("has_tokenizer", [True, False])
def test_an_end_of_turn_is_missed_only_where_it_is_known(bench, has_tokenizer):
    def script():
        _held = has_tokenizer and lab.tokenizer()
        net, ids = lab.model(), torch.arange(10, 18)
        rows = [{"input_ids": ids, "labels": ids.masked_fill(ids < 14, -100)}] * 8
        optimizer = torch.optim.SGD(net.parameters(), 0.01)
        for batch in torch.utils.data.DataLoader(rows, 2):
            net(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        net.save_pretrained("out")

    warned = [finding.code for finding in lab.record(script).findings]
    assert ("end_supervised" in warned) == has_tokenizer


def test_encoding_a_cached_set_again_leaves_the_scripts_own_state_alone(bench):
    lab.forked(lambda: lab.chats().to_json("chats.jsonl"))
    Path("own_encoding.py").write_text(
        "import random\ngenerator = random.Random(0)\n"
        "def encode(row):\n    generator.random()\n    return {'input_ids': [3, 4, 5], 'labels': [3, 4, 5]}\n"
    )

    def script():
        sys.path.insert(0, ".")
        import own_encoding

        rows = datasets.Dataset.from_json("chats.jsonl").map(own_encoding.encode, remove_columns="messages")
        Path("drawn").write_text(str(own_encoding.generator.random()))
        lab.loop(batches=lab.loader(rows))

    lab.forked(script)
    report = lab.record(script)
    assert Path("drawn").read_text() == str(random.Random(0).random())
    assert pairs(asrun.verify("out", all=True), "loss_mask")["cache_fresh"] == "confirmed"
    assert report.ok


def with_default(prompt):
    """Make a template that begins with this system prompt where a conversation has none."""
    default = f"{{% if messages[0].role != 'system' %}}<start> so {prompt} <end> {{% endif %}}"
    return default * bool(prompt) + lab.tiny.TEMPLATE.replace(
        "m.role }}", "m.role | replace('system', 'so') }}"
    )


@pytest.mark.parametrize(
    ("configured", "encoded", "verdict"),
    [
        ("um well", "um well", "confirmed"),
        ("um well", "", "contradicted"),
        ("um well", "please", "unobserved"),
        ("", "please", "unobserved"),
    ],
)
def test_rows_that_were_encoded_under_another_default_system_prompt(bench, configured, encoded, verdict):
    def tokenizer(prompt):
        return lab.tokenizer(chat_template=with_default(prompt))

    def script():
        data = datasets.load_from_disk("encoded")
        lab.finish(lab.trainer(data=data, tok=tokenizer(configured), max_steps=2))

    Path("t.jinja").write_text(with_default(configured))
    lab.forked(lambda: lab.rows(8, tok=tokenizer(encoded)).save_to_disk("encoded"))
    report = lab.record(script, {"chat_template_path": "t.jinja"})

    assert verdicts(report)["chat_template_path"] == verdict
    assert report.ok == (verdict != "contradicted")
