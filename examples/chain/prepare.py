"""Encodes conversations, with loss on the answers only."""

import argparse

import datasets
import transformers


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--tokenizer", "--data", "--out"):
        parser.add_argument(flag, required=True)
    args = parser.parse_args(words)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.tokenizer)

    def encode(row):
        out = tokenizer.apply_chat_template(
            row["messages"], return_assistant_tokens_mask=True, return_dict=True
        )
        pairs = zip(out["input_ids"], out["assistant_masks"], strict=True)
        return {"input_ids": out["input_ids"], "labels": [token if kept else -100 for token, kept in pairs]}

    datasets.Dataset.from_json(args.data).map(encode, remove_columns="messages").save_to_disk(args.out)


if __name__ == "__main__":
    main()
