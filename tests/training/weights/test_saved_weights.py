"""`weights` is confirmed only when the directory holds the model that was trained."""

import copy
import json
import os
import shutil
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("trl")

import lab
import peft
from safetensors.torch import load_file, save_file

import asrun
from runs import errors, verdicts


def network(width=16):
    return torch.nn.Sequential(torch.nn.Linear(8, width), torch.nn.Tanh(), torch.nn.Linear(width, 4))


def trained(net=None, lr=0.01, steps=24, each_step=None, scale=1.0):
    net = network() if net is None else net
    optimizer = torch.optim.AdamW(net.parameters(), lr=lr)
    Path("out").mkdir(exist_ok=True)
    for step in range(1, steps + 1):
        inputs = torch.randn(16, 8)
        ((net(inputs) - inputs[:, :4]).square().mean() * scale).backward()
        optimizer.step()
        optimizer.zero_grad()
        if each_step:
            each_step(net, step)
    return net


def save(net, name="model.pt"):
    torch.save(net.state_dict(), f"out/{name}")


def read_back(report):
    (weights,) = [field for field in report.fields if field.name == "weights"]
    pair = [pair for pair in weights.pairs if pair.check == "saved_is_live"][-1]
    return weights.verdict, pair.observed


def seeded(script):
    def run():
        torch.manual_seed(0)
        script()

    return run


def through_a_handle():
    net = trained()
    with open("out/model.pt", "wb") as file:
        torch.save(net.state_dict(), file)


def in_a_checkpoint():
    net = trained()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    torch.save({"epoch": 3, "model": net.state_dict(), "optimizer": optimizer.state_dict()}, "out/last.ckpt")


def best_kept_as_a_copy():
    kept = {}
    trained(each_step=lambda net, step: step == 11 and kept.update(copy.deepcopy(net.state_dict())))
    torch.save(kept, "out/best.pt")


def averaged(decay):
    net = network()
    mean = torch.optim.swa_utils.AveragedModel(
        net, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(decay)
    )
    mean.update_parameters(net)
    trained(net, each_step=lambda net, _: mean.update_parameters(net))
    save(mean)


def in_parts():
    net = trained()
    save(net[0], "encoder.pt")
    save(net[2], "head.pt")


def only_a_checkpoint():
    net = trained()
    Path("out/checkpoint-24").mkdir()
    save(net, "checkpoint-24/model.pt")


def convolutional():
    layers = torch.nn.Unflatten(1, (2, 2, 2)), torch.nn.Conv2d(2, 48, 2), torch.nn.Flatten()
    return torch.nn.Sequential(*layers, torch.nn.Linear(48, 4)).to(memory_format=torch.channels_last)


def transposed_in_memory():
    state = trained().state_dict()
    torch.save({name: p.t().contiguous().t() for name, p in state.items()}, "out/model.pt")


def in_float16():
    """Rounding twice leaves the few values of a bias as they are, and not the many of a matrix."""
    save(trained(network(64)).half())


def from_step_0(first="model_000000.pt"):
    net = network()
    Path("out").mkdir()
    save(net, first)
    save(trained(net), "model_000024.pt")


HEALTHY = {
    "a series of checkpoints from step 0": from_step_0,
    "channels last": lambda: save(trained(convolutional())),
    "transposed in memory": transposed_in_memory,
    "float16": in_float16,
    "a state dict": lambda: save(trained()),
    "the whole module": lambda: torch.save(trained(), "out/model.pth"),
    "a name with no suffix": lambda: save(trained(), "agent"),
    "safetensors": lambda: save_file(trained().state_dict(), "out/weights.safetensors"),
    "half precision": lambda: save(trained().bfloat16()),
    "a file handle": through_a_handle,
    "a checkpoint with an optimizer": in_a_checkpoint,
    "the best step, saved then": lambda: trained(each_step=lambda net, step: step == 11 and save(net)),
    "the best step, kept as a copy": best_kept_as_a_copy,
    "a moving average": lambda: averaged(0.8),
    "a file for each part": in_parts,
    "only a checkpoint": only_a_checkpoint,
}


@pytest.mark.parametrize("name", HEALTHY)
def test_the_trained_model_however_it_is_saved(here, name):
    report = lab.record(seeded(HEALTHY[name]))
    assert (read_back(report)[0], errors(report)) == ("confirmed", [])


def newly_built():
    trained()
    save(network())


def initialised_again():
    net = trained()
    net.apply(lambda module: hasattr(module, "reset_parameters") and module.reset_parameters())
    save(net)


def copy_from_before():
    net = network()
    before = copy.deepcopy(net)
    trained(net)
    save(before)


def truncated(name, write):
    write(trained().state_dict(), f"out/{name}")
    os.truncate(f"out/{name}", 700)


def saved_elsewhere():
    torch.save(trained().state_dict(), "model.pt")


def half_of_it():
    torch.save({name: p for name, p in trained().state_dict().items() if name[0] == "0"}, "out/model.pt")


def loader_takes_the_wrong_one():
    save(trained(), "best.pt")
    save(network(), "pytorch_model.bin")


def new_and_channels_last():
    trained(convolutional())
    save(convolutional())


def half_of_it_in_float16():
    torch.save(trained(network(64)).half()[:1].state_dict(), "out/model.pt")


FAULTY = {
    "a new model, channels last": (new_and_channels_last, "unrelated to the trained ones"),
    "half of it in float16": (half_of_it_in_float16, "2 trained tensors not saved: 2.weight, 2.bias"),
    "a newly built model": (newly_built, "unrelated to the trained ones"),
    "initialised again in place": (initialised_again, "unrelated to the trained ones"),
    "a copy from before": (copy_from_before, "from before the training"),
    "nothing": (trained, "no weights in the directory"),
    "elsewhere": (saved_elsewhere, "no weights in the directory; the run saved to "),
    "a truncated archive": (lambda: truncated("model.pt", torch.save), "truncated"),
    "truncated safetensors": (lambda: truncated("weights.safetensors", save_file), "truncated"),
    "half of it": (half_of_it, "2 trained tensors not saved: 2.weight, 2.bias"),
    "the file that a loader takes": (
        loader_takes_the_wrong_one,
        "pytorch_model.bin holds weights that are unr",
    ),
}


@pytest.mark.parametrize("name", FAULTY)
def test_anything_else_fails(here, name):
    script, said = FAULTY[name]
    report = lab.record(seeded(script))
    verdict, observed = read_back(report)
    assert (verdict, report.status) == ("contradicted", "fail")
    assert said in observed


@pytest.mark.parametrize("how", ["left", "copied over"])
def test_another_runs_file_from_the_same_start_fails(here, how):
    def other():
        torch.save(trained(steps=20).state_dict(), "other.pt")

    def script():
        if how == "left":
            saved_elsewhere()
        else:
            save(trained())
            shutil.copyfile("other.pt", "out/model.pt")

    assert lab.forked(seeded(other)) == [0]
    shutil.copyfile("other.pt", "out/model.pt")
    os.utime("out/model.pt", (1e9, 1e9))
    verdict, observed = read_back(lab.record(seeded(script)))
    assert verdict == "contradicted"
    assert ("was there before this run" if how == "left" else "was replaced after") in observed


def in_another_format():
    import numpy

    numpy.savez("out/model.npz", **{name: p.numpy() for name, p in trained().state_dict().items()})


def beside_an_untrained_one():
    save(trained(), "last.pt")
    save(network(), "best.pt")


def the_other_network():
    critic, actor = network(), network()
    optimizers = [torch.optim.AdamW(net.parameters(), lr=0.01) for net in (critic, actor)]
    for _ in range(8):
        for net, optimizer in zip((critic, actor), optimizers, strict=True):
            net(torch.randn(16, 8)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    Path("out").mkdir()
    save(actor)


@pytest.mark.parametrize(
    "script",
    [
        *(in_another_format, beside_an_untrained_one, the_other_network),
        *(lambda: averaged(0.995), lambda: from_step_0("model_000100.pt")),
    ],
)
def test_what_cannot_be_shown_is_neither_green_nor_red(here, script):
    report = lab.record(seeded(script))
    assert (read_back(report)[0], errors(report)) == ("unobserved", [])


def test_another_runs_adapter_beside_a_plain_loops_model(bench):
    def other():
        peft.get_peft_model(lab.model(), peft.LoraConfig(init_lora_weights=False)).save_pretrained("out")

    assert lab.forked(other) == [0]
    os.utime("out/adapter_model.safetensors", (1e9, 1e9))
    verdict, observed = read_back(lab.record(seeded(lambda: save(trained()))))
    assert (verdict, "an adapter that this run did not train" in observed) == ("contradicted", True)


def test_checkpoints_may_be_pruned_after_the_seal(here):
    lab.record(seeded(only_a_checkpoint))
    shutil.rmtree("out/checkpoint-24")
    report = asrun.verify("out")
    assert (read_back(report)[0], errors(report)) == ("unobserved", [])


@pytest.mark.parametrize(("restores", "verdict"), [(True, "confirmed"), (False, "unobserved")])
def test_an_average_that_a_save_leaves_in_the_model(here, restores, verdict):
    def script():
        net = network()
        mean = copy.deepcopy(net)

        def each_step(net, step):
            for average, live in zip(mean.parameters(), net.parameters(), strict=True):
                average.data.lerp_(live.data, 0.2)
            if step % 8 == 0:
                live = copy.deepcopy(net.state_dict())
                for average, parameter in zip(mean.parameters(), net.parameters(), strict=True):
                    parameter.data.copy_(average.data)
                save(net)
                if restores:
                    net.load_state_dict(live)

        trained(net, each_step=each_step)

    found, observed = read_back(lab.record(seeded(script)))
    assert (found, "the save after step 8 overwrote" in observed) == (verdict, not restores)


def test_a_script_that_clamps_its_weights_after_every_step(here):
    def each_step(net, step):
        if step % 8 == 0:
            save(net)
        net[0].weight.data.clamp_(-0.2, 0.2)

    def script():
        save(trained(each_step=each_step))

    assert read_back(lab.record(seeded(script)))[0] == "confirmed"


def with_adapter(**options):
    config = peft.LoraConfig(r=4, lora_alpha=16, target_modules=["q_proj", "v_proj"], **options)
    net = peft.get_peft_model(lab.model(), config)
    lab.trainer(net, learning_rate=0.01).train()
    return net


def merged_twice():
    net = with_adapter()
    for module in net.modules():
        if hasattr(module, "lora_A"):
            module.scaling["default"] *= 2
    net.merge_and_unload().save_pretrained("out")


MERGES = {
    "merged": (lambda: with_adapter().merge_and_unload().save_pretrained("out"), "confirmed"),
    "unloaded without a merge": (lambda: with_adapter().unload().save_pretrained("out"), "contradicted"),
    "at another scale": (merged_twice, "contradicted"),
    "DoRA": (lambda: with_adapter(use_dora=True).merge_and_unload().save_pretrained("out"), "confirmed"),
}


@pytest.mark.parametrize("name", MERGES)
def test_a_merged_export_is_compared_with_base_plus_adapter(bench, name):
    script, verdict = MERGES[name]
    assert read_back(lab.record(script))[0] == verdict


@pytest.mark.parametrize(
    ("tied", "has_head", "version", "verdict"),
    [
        (False, True, "5.0.0", "confirmed"),
        (True, True, "5.0.0", "confirmed"),
        (True, True, "4.57.0", "contradicted"),
        (True, False, "5.0.0", "contradicted"),
    ],
)
def test_a_trained_head_that_the_config_ties_again(bench, tied, has_head, version, verdict):
    def script():
        with_adapter(modules_to_save=["lm_head"]).merge_and_unload().save_pretrained("out")
        config = json.loads(Path("out/config.json").read_text())
        changes = {"tie_word_embeddings": tied, "transformers_version": version}
        Path("out/config.json").write_text(json.dumps(config | changes))
        if not has_head:
            tensors = load_file("out/model.safetensors")
            save_file(
                {n: t.clone() for n, t in tensors.items() if "lm_head" not in n}, "out/model.safetensors"
            )

    found, observed = read_back(lab.record(script))
    assert (found, "config.json ties it" in observed) == (verdict, verdict == "contradicted")


FOLDS = {
    "healthy": ({}, []),
    "another learning rate": ({"lr": 0.1}, ["lr"]),
    "NaN": ({"scale": float("nan")}, ["loss", "weights"]),
}


@pytest.mark.parametrize("name", FOLDS)
def test_every_fold_is_judged(here, name):
    change, blamed = FOLDS[name]

    def script():
        for fold in range(3):
            save(trained(**(change if fold == 0 else {})), f"fold{fold}.pt")

    report = lab.record(seeded(script), {"lr": 0.01})
    assert (sorted({field for _, field in errors(report)}), len(report.launches)) == (blamed, 3)
    assert blamed or verdicts(report)["weights"] == "confirmed"


def test_a_fold_that_saves_a_new_model_fails(here):
    def script():
        for fold in range(3):
            net = trained()
            save(network() if fold == 1 else net, f"fold{fold}.pt")

    assert errors(lab.record(seeded(script))) == [("saved_is_live", "weights")]


@pytest.mark.parametrize("kept", [0, 1, 2])
def test_a_search_is_judged_by_the_trial_that_it_kept(here, kept):
    def script():
        for trial, width in enumerate([16, 32, 24]):
            net = trained(network(width), scale=1.0 if trial == kept else float("nan"))
            if trial <= kept:
                save(net)

    report = lab.record(seeded(script))
    assert (report.status, verdicts(report)["weights"], len(report.launches)) == ("pass", "confirmed", 1)


def test_a_search_with_trainer_that_keeps_its_first_trial(bench):
    def script():
        lab.finish(lab.trainer(learning_rate=1e-3))
        lab.trainer(learning_rate=1e-5).train()

    report = lab.record(script)
    fields = {field.name: (field.asked, field.verdict) for field in report.fields}
    assert (report.status, fields["learning_rate"]) == ("pass", (1e-3, "confirmed"))


STAGES = {
    "healthy": [],
    "the first at another learning rate": ["learning_rate"],
    "the last not saved": ["weights"],
}


@pytest.mark.parametrize("name", STAGES)
def test_stages_of_one_model(bench, name):
    def script():
        net = lab.model()
        own = torch.optim.AdamW(net.parameters(), lr=0.05) if "first" in name else None
        first = lab.trainer(net, parts={"optimizers": (own, None)}, max_steps=6)
        lab.finish(first)
        second = lab.trainer(net, learning_rate=1e-4)
        second.train()
        if "last" not in name:
            second.save_model()

    report = lab.record(script, {"max_steps": 8})
    assert (sorted({field for _, field in errors(report)}), len(report.launches)) == (STAGES[name], 2)


def all_but_the_first_layer():
    net = network()
    optimizer = torch.optim.AdamW(net[2].parameters(), lr=0.01)
    for _ in range(4):
        net(torch.randn(16, 8)).square().mean().backward()
        optimizer.step()
        net.zero_grad()
    Path("out").mkdir()
    save(net)


@pytest.mark.parametrize(
    ("script", "advice"),
    [
        (all_but_the_first_layer, "requires_grad_(False)"),
        (half_of_it, "a file of its own"),
        (trained, "meant to keep no model"),
    ],
)
def test_a_design_that_runs_as_a_fault_does_is_told_how_to_state_itself(here, script, advice):
    (error,) = [each for each in lab.record(seeded(script)).findings if each.severity == "error"]
    assert advice in error.next_step


@pytest.mark.parametrize("is_used", [True, False])
def test_a_head_outside_the_model_is_called_trained_only_if_it_changed(here, is_used):
    def script():
        net, head = network(), torch.nn.Linear(4, 2)
        optimizer = torch.optim.AdamW([*net.parameters(), *head.parameters()], lr=0.01)
        for _ in range(4):
            hidden = net(torch.randn(16, 8))
            (head(hidden) if is_used else hidden).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        Path("out").mkdir()
        save(net)

    verdict, observed = read_back(lab.record(seeded(script)))
    assert verdict == "unobserved"
    assert ("trained another network" if is_used else "not seen to change") in observed
