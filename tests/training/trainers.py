"""One small job on conversations for each trainer that asrun supports. Each trains, and saves into `out`."""

import datasets
import lab
import pytest
import torch
import trl

_ONLINE = {"num_generations": 2, "max_completion_length": 4, "max_steps": 3}


def _exchanges():
    return [(row["messages"][:1], row["messages"][1:]) for row in lab.tiny.chats(32)]


def _preferences():
    rejected = [{"role": "assistant", "content": "um well um"}]
    return [{"prompt": prompt, "chosen": answer, "rejected": rejected} for prompt, answer in _exchanges()]


def _reward(completions, **_):
    return [float(sum(map(ord, str(completion))) % 7) for completion in completions]


def _of_trl(name, rows, net, tok, arguments, **parts):
    if not hasattr(trl, f"{name}Trainer"):
        pytest.skip(f"this TRL has no {name}Trainer")
    config = getattr(trl, f"{name}Config")(**lab.QUICK | {"gradient_checkpointing": False} | arguments)
    data = datasets.Dataset.from_list(rows)
    kind = getattr(trl, f"{name}Trainer")
    lab.finish(kind(model=net, args=config, train_dataset=data, processing_class=tok, **parts))


def trainer(net, tok, **arguments):
    lab.finish(lab.trainer(net, tok=tok, **arguments))


def sft(net, tok, **arguments):
    _of_trl("SFT", lab.tiny.chats(32), net, tok, arguments)


def dpo(net, tok, **arguments):
    _of_trl("DPO", _preferences(), net, tok, arguments)


def kto(net, tok, **arguments):
    rows = [
        {"prompt": prompt, "completion": answer, "label": bool(index % 2)}
        for index, (prompt, answer) in enumerate(_exchanges())
    ]
    _of_trl("KTO", rows, net, tok, arguments)


def reward(net, tok, **arguments):
    _of_trl("Reward", _preferences(), net, tok, arguments)


def grpo(net, tok, reward=_reward, **arguments):
    rows = [{"prompt": prompt} for prompt, _ in _exchanges()]
    _of_trl("GRPO", rows, net, tok, _ONLINE | arguments, reward_funcs=reward)


def rloo(net, tok, **arguments):
    rows = [{"prompt": prompt} for prompt, _ in _exchanges()]
    _of_trl("RLOO", rows, net, tok, _ONLINE | arguments, reward_funcs=_reward)


def lightning(net, tok, **arguments):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net.train()

        def training_step(self, batch):
            return self.net(**batch).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=1e-3)

    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    fit = lightning.Trainer(**{"default_root_dir": "out", "max_epochs": 1} | quiet | arguments)
    fit.fit(Module(), lab.loader(lab.rows(tok=tok)))
    net.save_pretrained("out")
    tok.save_pretrained("out")


def plain_loop(net, tok):
    lab.loop(net.train(), lab.loader(lab.rows(tok=tok)), epochs=1)
    tok.save_pretrained("out")


ALL = [trainer, sft, dpo, kto, reward, grpo, rloo, lightning, plain_loop]
