"""Keys that act at once, late or never, each in another way. A late one changes nothing in five steps."""

import argparse
import atexit
import json
import random
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path

import numpy as np
import torch
import yaml

parser = argparse.ArgumentParser()
parser.add_argument("config")
parser.add_argument("-w", "--live_flag_weight", type=float, default=1.0)
parser.add_argument("--live_centre", action="store_true")
parser.add_argument("--late_extra_batches", type=int, default=0)
parser.add_argument("--late_in_the_loop", type=float, default=1.0)
parser.add_argument("--late_remembered", type=float, default=1.0)
parser.add_argument("--dead_behind_a_switch", type=float, default=1.0)
parser.add_argument("--label_title")
args = parser.parse_args()
config = yaml.safe_load(Path(args.config).read_text())
live, late, dead = config["live"], config["late"], config["dead"]


@dataclass
class Finish:
    in_a_copy: float


class Shrinker:
    def __init__(self, factor, unused):
        self.factor, self.unused = factor, unused

    def finish(self, net):
        net[0].bias.data *= self.factor


class Defaults:
    decay = 1.0


@cache
def remembered():
    return args.late_remembered


def guard_with(limit):
    seen = []
    net[0].weight.register_hook(lambda gradient: gradient * (limit if seen.append(0) or len(seen) > 9 else 1))


def export(net, by_splat, **_):
    net[0].weight.data *= by_splat


def batches(rows, stretch):
    for number in range(40):
        yield rows[number] * (stretch if number > 9 else 1)


def make_rows():
    rows = torch.tensor(np.random.default_rng().normal(size=(40, 8, 4))).float() * random.Random().random()
    rows[10:] += late["rows_further_on"]
    rows.clamp(max=dead["thrown_away"])
    rows = (
        rows.clamp(-live["far_threshold"], live["far_threshold"])
        * json.loads(Path(live["file"]).read_text())[0]
    )
    return rows - rows[:5].mean() * args.live_centre


def scale_later(factor):
    return lambda step: factor if step > 9 else 1.0


def save():
    net[2].bias.data += late["at_exit"]
    torch.save(net.state_dict(), f"out/{args.label_title}.pt")


activation = torch.nn.Tanh() if live["choice"].lower() == "tanh" else torch.nn.ReLU()
net = torch.nn.Sequential(torch.nn.Linear(4, 4), activation, torch.nn.Linear(4, 2))
never_saved = torch.optim.swa_utils.AveragedModel(net, avg_fn=lambda a, b, _: a.lerp(b, dead["average"]))
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [10], gamma=late["in_a_library"])
scale, shrinker = scale_later(late["in_a_closure"]), Shrinker(late["renamed"], dead["kept_for_nothing"])
finish, stream = Finish(late["in_a_copy"]), batches(make_rows(), late["in_a_generator"])
Defaults.decay = late["on_a_class"]
guard_with(late["in_a_hook"])
remembered()
Path("cache").mkdir(exist_ok=True)
Path("cache/shift.txt").write_text(f"{3 * late.pop('through_a_file') + 1}")
Path("out").mkdir(exist_ok=True)
atexit.register(save)
print(config)
for step, batch in enumerate(islice(stream, 14 + args.late_extra_batches)):
    loss = (net(batch).square() * torch.tensor(live["shares"])).mean() * args.live_flag_weight * scale(step)
    if step > 9:
        loss = loss * args.late_in_the_loop
    if args.live_flag_weight > 1e6:
        loss = loss * args.dead_behind_a_switch
    if live["choice"] == "other":
        loss = loss * dead["other_branch"]
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()
    never_saved.update_parameters(net)
shrinker.finish(net)
export(net, **config["export"])
net[2].weight.data *= finish.in_a_copy * float(Path("cache/shift.txt").read_text())
net[0].bias.data += Defaults.decay + remembered()
