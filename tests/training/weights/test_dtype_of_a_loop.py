import pytest

torch = pytest.importorskip("torch")

import lab
from twins import twin

from asrun_verify.settings.table import row_of
from runs import verdicts


@twin({"dtype": "in_force"}, {"dtype": "bfloat16"})
def test_a_dtype_that_is_meant_for_autocast(broken):
    net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for _ in range(4):
        with torch.autocast("cpu", torch.bfloat16, enabled=not broken):
            loss = net(torch.randn(8, 4)).float().square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    lab.Path("out").mkdir(exist_ok=True)
    torch.save(net.state_dict(), "out/model.pt")


def test_a_model_in_floats_confirms_no_way_to_quantise(bench):
    assert (
        verdicts(lab.record(lab.loop, {"quantization_config": "awq"}))["quantization_config"] == "unobserved"
    )

    matches, floats = row_of("quantization_config").in_use.matches, {"load_in_4bit": False}
    assert matches({"_load_in_4bit": False}, floats)
    assert not matches({"quant_method": "gptq", "bits": 4}, floats)
