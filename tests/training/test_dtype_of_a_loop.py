import pytest

torch = pytest.importorskip("torch")

import lab
from twins import twin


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
