"""A tiny language model on packed documents. Without `--keep_apart`, its convolution reads across their
borders."""

import argparse
import os

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=1e-3)
parser.add_argument("--keep_apart", action="store_true")
args = parser.parse_args()
torch.manual_seed(0)


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.mix, self.head = nn.Embedding(50, 16), nn.Linear(32, 16), nn.Linear(16, 50)

    def forward(self, ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        states = self.embed(ids)
        before = nn.functional.pad(states, (0, 0, 1, -1))
        if args.keep_apart:
            before = before * (positions > 0)[..., None]
        return self.head(self.mix(torch.cat([before, states], -1)).tanh())


def pack(first: int) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.randint(50, (16,)), torch.cat([torch.arange(first), torch.arange(16 - first)])


model = Model()
optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
for ids, positions in torch.utils.data.DataLoader([pack(5 + at % 6) for at in range(64)], 4, shuffle=True):
    labels = ids.masked_fill(positions == 0, -100)
    nn.functional.cross_entropy(model(ids, positions)[:, :-1].mT, labels[:, 1:]).backward()
    optimizer.step()
    optimizer.zero_grad()
os.makedirs("out", exist_ok=True)
torch.save(model.state_dict(), "out/model.pt")
