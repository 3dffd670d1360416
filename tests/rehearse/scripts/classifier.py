"""A small classifier of sequences. Each word of `--with` puts a fault or an unusual design in it."""

import argparse
import os

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data

parser = argparse.ArgumentParser()
parser.add_argument("--with", dest="parts", default="")
parser.add_argument("--batch_size", type=int, default=8)
parser.add_argument("--num_workers", type=int, default=0)
args = parser.parse_args()
has = set(args.parts.split(",")).__contains__
ranks, rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
torch.manual_seed(0)


class Clips(data.Dataset):
    def __init__(self, count, noise):
        self.clips = [torch.randn(length, 6) for length in torch.randint(3, 12, (count,))]
        self.noise, self.epoch, self.generator = noise, 0, np.random.default_rng(0)
        self.reads, self.cache = np.zeros(count, int), {}
        self.recent = torch.zeros(6)

    def __len__(self):
        return len(self.clips)

    def __getitem__(self, index):
        clip = (
            self.cache.setdefault(index, self.clips[index].double()).float()
            if has("cached")
            else self.clips[index]
        )
        if has("edited_in_place"):
            clip *= 0.9
        if has("views_in_turn") and len(self) == 100:
            self.reads[index] += 1
            clip = clip * (1 + self.reads[index] / 100)
        if has("mixed_with_recent") and len(self) == 100:
            self.recent.mul_(0.9).add_(clip.mean(0))
            clip = clip + 0.1 * self.recent
        if has("seeded_by_index"):
            self.generator = np.random.default_rng([self.epoch, index])
        if self.noise:
            clip = clip + self.noise * torch.randn_like(clip)
            clip = clip * (self.generator.uniform(0.5, 1.5) if has("own_generator") else 1)
        return clip, int(self.clips[index][0, 0] > 0)


class Stream(data.IterableDataset):
    def __init__(self, clips):
        self.clips = clips

    def __iter__(self):
        worker = data.get_worker_info()
        part = slice(worker.id, None, worker.num_workers) if has("split_stream") else slice(None)
        return map(self.clips.__getitem__, range(len(self.clips))[part])


def collate(rows):
    clips, labels = zip(*rows, strict=True)
    mask = pad_sequence([torch.ones(len(clip)) for clip in clips], batch_first=True)
    return pad_sequence(clips, batch_first=True), mask, torch.tensor(labels)


def reseed(_):
    worker = data.get_worker_info()
    worker.dataset.generator = np.random.default_rng(worker.seed)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.GRU(6, 16, batch_first=not has("batch_second"))
        self.norm = nn.BatchNorm1d(16) if has("batch_norm") else nn.Identity()
        self.drop, self.head = nn.Dropout(0.2), nn.Linear(16, 2)

    def forward(self, clips, mask):
        states = self.body(clips)[0]
        if has("asks_other_ranks"):
            torch.distributed.all_reduce(mask.sum())
        if has("pools_padding"):
            pooled = states.mean(1)
        else:
            pooled = (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        pooled = F.dropout(pooled, 0.2) if has("dropout_always") else self.drop(pooled)
        scores = self.head(self.norm(pooled.detach() if has("detached") else pooled))
        scores = scores.log_softmax(0) if has("normalised_over_rows") else scores
        return scores.softmax(-1) if has("softmax") else scores


class OwnIterator(data.DataLoader):
    """Builds its iterator without `DataLoader.__iter__`, as torchdata's `StatefulDataLoader` does."""

    def __iter__(self):
        if self._iterator and self.persistent_workers:
            self._iterator._reset(self)
        else:
            self._iterator = self._get_iterator()
        return self._iterator


clips = Clips(100, 0 if has("streamed") or has("plain_data") else 0.1)
options = {"collate_fn": collate, "num_workers": args.num_workers}
if has("streamed"):
    train = data.DataLoader(Stream(clips), args.batch_size, **options)
else:
    is_split = ranks > 1 and not has("unsplit")
    sampler = data.DistributedSampler(clips, ranks, rank) if is_split or has("distributed_sampler") else None
    options |= {"sampler": sampler, "shuffle": sampler is None and not has("in_order"), "drop_last": True}
    options["persistent_workers"] = has("persistent")
    train = (OwnIterator if has("own_iterator") else data.DataLoader)(
        clips, args.batch_size, worker_init_fn=reseed if has("reseeded") else None, **options
    )
valid = data.DataLoader(Clips(24, 0.1 * has("augmented_evaluation")), args.batch_size, collate_fn=collate)
if has("one_dataset"):
    train = data.DataLoader(clips, 8, sampler=data.SubsetRandomSampler(range(76)), collate_fn=collate)
    valid = data.DataLoader(clips, 8, sampler=data.SubsetRandomSampler(range(76, 100)), collate_fn=collate)
if has("noise_by_rank"):
    torch.manual_seed(rank)
net = Classifier()
model = (
    nn.parallel.DistributedDataParallel(net) if "RANK" in os.environ and not has("reduced_by_hand") else net
)
optimizer = torch.optim.AdamW(net.parameters(), lr=1e-2)
for epoch in range(3):
    clips.epoch = epoch
    if hasattr(train.sampler, "set_epoch") and not has("no_set_epoch"):
        train.sampler.set_epoch(epoch)
    batches = train
    if has("no_loader"):
        chosen = np.random.default_rng(epoch).integers(100, size=(ranks, 12, args.batch_size))[
            0 if has("unsplit") else rank
        ]
        batches = (collate([clips[index] for index in indices]) for indices in chosen.tolist())
    model.train()
    for inputs, mask, labels in batches:
        loss = F.cross_entropy(model(inputs, mask), labels)
        (loss * (ranks if has("summed_over_ranks") else not has("no_signal"))).backward()
        for parameter in net.parameters() if has("reduced_by_hand") else ():
            torch.distributed.all_reduce(parameter.grad)
        optimizer.step()
        optimizer.zero_grad()
    model.train(has("no_eval_mode"))
    with torch.no_grad():
        print(sum((net(inputs, mask).argmax(1) == labels).sum() for inputs, mask, labels in valid))
if rank == 0:
    os.makedirs("out", exist_ok=True)
    torch.save(net.state_dict(), "out/model.pt")
