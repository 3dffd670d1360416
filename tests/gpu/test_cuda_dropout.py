"""Dropout inside CUDA's fused kernels, whose nodes keep their own probability."""

import os
import sys
from pathlib import Path

import pytest

import asrun
from runs import MANIFEST, call, verdicts

torch = pytest.importorskip("torch")
DEVICE = os.environ.get("TEST_DEVICE", "cuda")
pytestmark = pytest.mark.skipif(DEVICE == "cuda" and not torch.cuda.is_available(), reason="needs a GPU")

SCRIPT = """
import argparse, os, torch
from torch import nn

parser = argparse.ArgumentParser()
for flag in ("--attention_dropout", "--rnn_dropout", "--head_dropout", "--unused_dropout"):
    parser.add_argument(flag, type=float)
args, device = parser.parse_args(), os.environ["TEST_DEVICE"]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.recur = nn.LSTM(64, 64, 2, dropout=args.rnn_dropout, batch_first=True)
        self.attend = nn.MultiheadAttention(64, 2, args.attention_dropout, batch_first=True)
        self.head = nn.Sequential(nn.Dropout(args.head_dropout), nn.Linear(64, 1))
        self.unused = nn.Dropout(args.unused_dropout)

    def forward(self, rows):
        rows = self.recur(rows)[0]
        return self.head(self.attend(rows, rows, rows, need_weights=False)[0])


model = Model().to(device)
model.drop_rate = 0.05  # A rate that is only a number makes the recorder watch the generators.
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for rows in torch.randn(6, 8, 16, 64, device=device):
    model(rows).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
os.makedirs("out", exist_ok=True)
torch.save(model.state_dict(), "out/model.pt")
"""
RATES = {"attention_dropout": 0.1, "rnn_dropout": 0.2, "head_dropout": 0.3, "unused_dropout": 0.4}


def test_dropout_that_ran_is_told_from_dropout_that_did_not(here):
    Path("train.py").write_text(SCRIPT)
    flags = [f"--{name}={rate}" for name, rate in RATES.items()]
    command = [*MANIFEST, "run", "--dir=out", "--", sys.executable, "train.py", *flags]
    call(here, *command, env={"TEST_DEVICE": DEVICE})

    found = verdicts(asrun.verify("out"))

    assert [found[name] for name in RATES] == ["confirmed", "confirmed", "confirmed", "contradicted"]
