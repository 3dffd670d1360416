"""Trains on masked sentences, and keeps them in a cache whose name leaves the mask out."""

import argparse
from pathlib import Path

import torch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--length", type=int, default=8)
parser.add_argument("--mask_first", type=int, default=0, help="tokens of each sentence that carry no loss")
args = parser.parse_args()
torch.manual_seed(0)

cache = Path(f"cache/sentences-{args.length}.pt")
if not cache.exists():
    tokens = torch.randint(50, (240, args.length))
    labels = tokens.roll(-1, 1)
    labels[:, : args.mask_first] = -100
    cache.parent.mkdir(exist_ok=True)
    torch.save((tokens, labels), cache)

torch.manual_seed(1)
model = torch.nn.Sequential(torch.nn.Embedding(50, 16), torch.nn.Linear(16, 50))
optimizer = torch.optim.AdamW(model.parameters())
for inputs, targets in torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*torch.load(cache)), 8):
    torch.nn.functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()
Path("out").mkdir(exist_ok=True)
torch.save(model.state_dict(), "out/model.pt")
