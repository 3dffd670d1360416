"""A small language model. Each word of `--with` puts a fault or an unusual design in it."""

import argparse
import os
import time

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils import checkpoint
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser()
parser.add_argument("--with", dest="parts", default="")
parser.add_argument("--batch_size", type=int, default=4)
parser.add_argument("--gradient_accumulation_steps", type=int, default=1)
parser.add_argument("--gradient_checkpointing", action="store_true")
parser.add_argument("--attn_implementation", default="eager")
parser.add_argument("--fused_norm", action="store_true")
args = parser.parse_args()
has = set(args.parts.split(",")).__contains__
torch.manual_seed(0)
WIDTH, WORDS, LONGEST = 32, 60, 24


class OwnCheckpoint(torch.autograd.Function):
    """Recomputes a block without putting the generator back."""

    @staticmethod
    def forward(context, block, states, allowed):
        context.saved = block, states.detach().requires_grad_(), allowed
        return block(states, allowed)

    @staticmethod
    def backward(context, gradient):
        block, states, allowed = context.saved
        with torch.enable_grad():
            block(states, allowed).backward(gradient)
        return None, states.grad, None


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(WIDTH))
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.drop = nn.Dropout(0.1)

    def forward(self, states, allowed):
        if args.fused_norm:
            normed = F.layer_norm(states, [WIDTH], eps=0.5 if has("fused_epsilon") else 1e-5)
        else:
            centred = states - states.mean(-1, keepdim=True)
            normed = centred * (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt()
        q, k, v = self.qkv(normed * self.scale).chunk(3, -1)
        if args.attn_implementation == "sdpa":
            scale = 1.0 if has("backend_scale") else None
            mixed = F.scaled_dot_product_attention(q, k, v, allowed, dropout_p=0.1, scale=scale)
        else:
            scores = (q @ k.mT / WIDTH**0.5).masked_fill(~allowed, -torch.inf)
            mixed = F.dropout(scores.softmax(-1), 0.1) @ v
        if has("scaled_if_compiled") and torch.compiler.is_compiling():
            mixed = mixed * 1.2
        if has("unsteady"):
            mixed = mixed * (1 + time.perf_counter_ns() % 3 * 2e-7)
        return states + self.drop(self.out(mixed))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.place = nn.Embedding(WORDS, WIDTH), nn.Embedding(LONGEST + 1, WIDTH)
        self.blocks, self.head = nn.ModuleList([Block(), Block()]), nn.Linear(WIDTH, WORDS)
        self.conv, self.norm = nn.Conv1d(WIDTH, WIDTH, 3), nn.BatchNorm1d(WIDTH)
        self.summary, self.router = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1)
        self.backwards = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.second_head = nn.Linear(WIDTH, WORDS) if has("both_ways") or has("only_far_head") else None

    def forward(self, ids, positions):
        if has("shifts_its_input"):
            ids = F.pad(ids[:, :-1], (1, 0), value=1)
        words = self.embed(ids)
        states = self._mixed(words + self.place(positions))
        document = (positions == 0).cumsum(1) * (not has("no_borders"))
        allowed = (document[:, :, None] == document[:, None]).tril() | has("looks_both_ways")
        for block in self.blocks:
            states = self._through(block, states, allowed)
        if has("trimmed"):
            return self.head(states[:, 1:]), states
        if has("head_outside"):
            return None, states
        if has("both_ways"):
            return self.head(states), self.second_head(self.backwards(words.flip(1))[0].flip(1))
        return self.head(states), states

    def _mixed(self, states):
        if has("centred_convolution") or has("causal_convolution"):
            states = states + self.conv(F.pad(states.mT, (1, 1) if has("centred_convolution") else (2, 0))).mT
        if has("fourier_convolution"):
            length = states.shape[1]
            taps = torch.fft.rfft(0.5 ** torch.arange(length), 2 * length)[:, None]
            states = torch.fft.irfft(torch.fft.rfft(states, 2 * length, 1) * taps, dim=1)[:, :length]
        if has("normalised_over_time"):
            states = states + 0.01 * F.instance_norm(states.mT).mT
        if has("batch_norm"):
            states = self.norm(states.mT).mT
        if has("autoencoder"):
            states = states + self.summary(states.mean(1))[:, None]
        if has("experts_choose"):
            gates = self.router(states).sigmoid()
            states = states + gates * (gates >= gates.median()) * self.summary(states)
        return states

    def _through(self, block, states, allowed):
        if not args.gradient_checkpointing:
            return block(states, allowed)
        if has("own_checkpoint"):
            return OwnCheckpoint.apply(block, states, allowed)
        if has("late_binding"):
            self.current = block
            return checkpoint.checkpoint(lambda x: self.current(x, allowed), states, use_reentrant=False)
        if has("frozen_input"):
            return checkpoint.checkpoint(block, states.detach(), allowed, use_reentrant=True)
        return checkpoint.checkpoint(block, states, allowed, use_reentrant=has("reentrant"))


def example():
    lengths = torch.randint(5, 9, (3,)) if has("packed") else torch.randint(6, LONGEST, (1,))
    documents = [torch.randint(2, WORDS, (length,)) for length in lengths]
    shift = 0 if has("never_shifted") or has("shifts_its_input") else 1
    shift += has("shifted_twice") + has("only_far_head")
    labels = [F.pad(ids[shift:], (0, shift), value=-100) for ids in documents]
    if has("corrects"):
        labels = [ids.clone() for ids in documents]
        documents = [ids.masked_fill(torch.rand(len(ids)) < 0.05, 1) for ids in documents]
    return torch.cat(documents), torch.cat([*map(torch.arange, lengths)]), torch.cat(labels)


def collate(rows):
    columns = zip(zip(*rows, strict=True), (0, 0, -100), strict=True)
    return [pad_sequence(column, batch_first=True, padding_value=fill) for column, fill in columns]


def loss_of(ids, positions, labels, targets):
    with torch.autocast("cpu", enabled=has("bf16")):
        logits, other = model.forward(ids, positions) if has("calls_forward") else model(ids, positions)
    logits = model.head(other) if logits is None else logits
    labels = labels[:, 1:] if has("trimmed") else labels
    loss = F.cross_entropy(logits.float().mT, labels, reduction="sum")
    if has("means_averaged") or has("undivided"):
        loss = loss / (labels != -100).sum() / (1 if has("undivided") else args.gradient_accumulation_steps)
    else:
        loss = loss / targets
    if has("both_ways"):
        loss = loss + F.cross_entropy(other[:, 1:].mT, ids[:, :-1], ignore_index=0)
    if has("live_term") or has("dead_term") or has("term_as_a_number"):
        size = other[:, 0].float().square().mean()
        size = size.item() if has("term_as_a_number") else size
        loss = loss + 0.1 * (size.detach() if has("dead_term") else size) + ids.float().std() / 100
    return loss


model = torch.compile(Decoder(), backend="aot_eager") if has("compiled") else Decoder()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
loader = DataLoader([example() for _ in range(96)], args.batch_size, shuffle=True, collate_fn=collate)
for _ in range(2):
    for window in zip(*[iter(loader)] * args.gradient_accumulation_steps, strict=False):
        if has("seeded_each_step"):
            torch.manual_seed(0)
        for batch in window:
            loss_of(*batch, sum((labels != -100).sum() for *_, labels in window)).backward()
        optimizer.step()
        optimizer.zero_grad()
os.makedirs("out", exist_ok=True)
torch.save(model.state_dict(), "out/model.pt")
