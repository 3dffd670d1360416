"""A change through `.data` after a plain loop's last step is not the training's work."""

import pytest

torch = pytest.importorskip("torch")

import lab
import small_loop

from runs import errors, verdicts


def prune(p):
    p.data[p.data.abs() < 0.1] = 0


def replace(p):
    p.data = p.data * (p.data.abs() > 0.1)


def one_element(p):
    p.data.view(-1)[1] += 1


def clone(p):
    p.data = p.data.clone()


def offload_and_restore(p):
    kept = p.detach().clone()
    p.untyped_storage().resize_(0)
    p.data = kept


def read(p):
    with torch.inference_mode():
        p.data.norm()
    p.data.clone().zero_()


class ThroughData(torch.optim.SGD):
    def step(self):
        for p in self.param_groups[0]["params"]:
            p.data.add_(p.grad.data, alpha=-self.param_groups[0]["lr"])


CASES = {
    "pruned": (prune, None, torch.optim.SGD, "unobserved"),
    "replaced": (replace, None, torch.optim.SGD, "unobserved"),
    "one element, read in each epoch": (one_element, read, torch.optim.SGD, "unobserved"),
    "after an optimizer that uses it": (one_element, None, ThroughData, "unobserved"),
    "only read": (read, read, torch.optim.SGD, "confirmed"),
    "given the same values": (clone, None, torch.optim.SGD, "confirmed"),
    "freed and given back": (offload_and_restore, None, torch.optim.SGD, "confirmed"),
    "pruned in each epoch": (prune, prune, torch.optim.SGD, "confirmed"),
    "only by the optimizer": (read, None, ThroughData, "confirmed"),
}


@pytest.mark.parametrize("name", CASES)
def test_a_change_through_data_is_seen(here, name):
    at_the_end, in_each_epoch, kind, verdict = CASES[name]

    def script():
        net, optimizer = small_loop.parts(kind=kind)
        small_loop.save = lambda _: None
        small_loop.train(net, optimizer, after_epoch=in_each_epoch and (lambda: in_each_epoch(net[0].weight)))
        at_the_end(net[0].weight)
        lab.save(net)

    report = lab.record(script)
    assert (verdicts(report)["weights"], errors(report)) == (verdict, [])
    assert ("changed 0.weight after the last" in report.not_checked.get("weights", "")) == (
        verdict != "confirmed"
    )


def test_a_change_to_every_parameter_is_not_taken_for_a_loaded_state(here):
    def script():
        net, optimizer = small_loop.parts()
        small_loop.save = lambda _: None
        small_loop.train(net, optimizer)
        for p in net.parameters():
            prune(p)
        lab.save(net)

    assert verdicts(lab.record(script))["weights"] == "unobserved"


@pytest.mark.parametrize("end", ["the model is freed", "a compile"])
def test_torch_gets_its_own_attribute_back(here, end):
    def script():
        net, optimizer = small_loop.parts()
        small_loop.train(net, optimizer)
        assert "data" in vars(torch.nn.Parameter)
        if end == "a compile":
            torch.compile(net, backend="eager")
        else:
            del net
        assert "data" not in vars(torch.nn.Parameter)

    assert lab.record(script).ok
