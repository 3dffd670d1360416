import pytest

torch = pytest.importorskip("torch")

import datasets
import lab
import transformers
from torch.utils.data import DistributedSampler, IterableDataset, get_worker_info
from twins import after, twin

import asrun
from runs import pairs, warnings


def distributed(data, wrapped=True, **options):
    torch.distributed.init_process_group("gloo")
    net = lab.model().train()
    wrapper = torch.nn.parallel.DistributedDataParallel(net)
    sampler = DistributedSampler(data, **options)
    epochs = iter(range(1, 100))

    class Epochs:
        def __iter__(self):
            sampler.set_epoch(next(epochs))
            return iter(batches)

    batches = lab.loader(data, sampler=sampler)
    lab.loop(wrapper if wrapped else net, Epochs(), save=False)
    if torch.distributed.get_rank() == 0:
        net.save_pretrained("out")


@twin({"world_size": "ranks_disjoint", "train_data": "ranks_disjoint"}, ranks=2)
def test_ranks_that_are_fed_the_same_rows(broken):
    distributed(lab.rows(), **{"num_replicas": 1, "rank": 0} if broken else {})


@twin({"world_size": "ranks_agree", "weights": "ranks_agree"}, ranks=2)
def test_a_model_that_is_called_outside_its_wrapper(broken):
    distributed(lab.rows(), wrapped=not broken)


class OwnMean(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        return model(**inputs).loss


@twin({"average_tokens_across_devices": "token_weight"}, ranks=2)
def test_tokens_averaged_across_ranks(broken):
    kind = OwnMean if broken else transformers.Trainer
    lab.finish(
        lab.trainer(
            kind=kind,
            average_tokens_across_devices=True,
            ddp_backend="gloo",
            ddp_find_unused_parameters=False,
        )
    )


@twin({"train_data": "reshuffled"})
def test_a_distributed_sampler_without_set_epoch(broken):
    data = lab.rows()
    sampler = DistributedSampler(data, 1, 0)
    steps = iter(range(1, 100))
    lab.loop(
        batches=lab.loader(data, sampler=sampler), after_step=lambda: broken or sampler.set_epoch(next(steps))
    )


@twin(
    {"shuffle": "reshuffled", "drop_last": "last_batch", "batch_size": "batch_size"},
    {"shuffle": True, "drop_last": True, "batch_size": 5},
)
def test_a_loader_that_is_built_without_its_options(broken):
    lab.loop(
        batches=lab.loader(
            lab.rows(31), **{} if broken else {"shuffle": True, "drop_last": True, "batch_size": 5}
        )
    )


class Stream(IterableDataset):
    def __init__(self, split):
        self.rows, self.split = list(lab.rows()), split

    def __iter__(self):
        return iter(self.rows[get_worker_info().id :: 2] if self.split else self.rows)


@twin({"dataloader_num_workers": "loader_workers"})
def test_a_stream_that_every_worker_repeats(broken):
    lab.finish(lab.trainer(data=Stream(split=not broken), dataloader_num_workers=2))


class Interruption(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 5:
            raise KeyboardInterrupt


def interrupted(**options):
    def prepare(broken):
        saving = {"save_strategy": "steps", "save_steps": 4} | (options if broken else {})
        lab.record(
            lambda: lab.finish(
                lab.trainer(data=lab.rows(64), parts={"callbacks": [Interruption()]}, **saving)
            ),
            status=1,
        )

    return prepare


@twin({"resume_from_checkpoint": "state_kept"})
@after(interrupted())
def test_a_resume_that_is_only_in_the_arguments(broken):
    run = lab.trainer(data=lab.rows(64), resume_from_checkpoint="out/checkpoint-4")
    lab.finish(run, resume_from_checkpoint=None if broken else run.args.resume_from_checkpoint)


@twin({"resume_from_checkpoint": "state_kept"}, also=["lr_scheduler_type", "learning_rate", "warmup_steps"])
@after(interrupted(save_only_model=True))
def test_a_resume_without_the_optimizers_state(broken):
    lab.finish(lab.trainer(data=lab.rows(64)), resume_from_checkpoint=True)


class Restarts(transformers.Trainer):
    def train(self, **options):
        vars(self.args)["ignore_data_skip"] = self.skip_nothing
        return super().train(**options)


def resume(skip_nothing, **arguments):
    run = lab.trainer(data=lab.rows(64), kind=Restarts, **arguments)
    run.skip_nothing = skip_nothing
    lab.finish(run, resume_from_checkpoint=True)


@twin({"resume_from_checkpoint": "resume_continues", "train_data": "resume_continues"})
@after(interrupted())
def test_a_resume_that_starts_the_data_over(broken):
    resume(skip_nothing=broken)


@twin({"ignore_data_skip": "data_skip"})
@after(interrupted())
def test_a_resume_that_is_meant_to_start_the_data_over(broken):
    resume(skip_nothing=not broken, ignore_data_skip=True)


@twin({"eval_data": "held_out"})
def test_oversampling_before_the_split(broken):
    data = datasets.concatenate_datasets([lab.rows(12)] * 4) if broken else lab.rows(48)
    split = data.train_test_split(test_size=0.25, seed=0)
    lab.finish(
        lab.trainer(
            data=split["train"], parts={"eval_dataset": split["test"]}, eval_strategy="steps", eval_steps=4
        )
    )


class Graphs:
    def __init__(self, nodes):
        self.nodes = nodes


def test_examples_are_not_told_by_their_labels_alone(here):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch, _index):
            return (self.layer(batch[0].nodes)[:, 0] - batch[1]).square().mean()

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def loader():
        def collate(labels):
            return Graphs(torch.randn(len(labels), 4)), torch.tensor(labels)

        return torch.utils.data.DataLoader([n / 32 for n in range(32)], 8, collate_fn=collate)

    def script():
        trainer = lightning.Trainer(default_root_dir="out", max_epochs=2, enable_progress_bar=False)
        trainer.fit(Module(), loader(), loader())

    assert lab.record(script).ok
    report = asrun.verify("out", all=True)
    assert "held_out" not in [finding.code for finding in report.findings]
    assert "a form that asrun cannot read" in repr(report.fields)


class OneLoader(transformers.Trainer):
    def get_eval_dataloader(self, eval_dataset=None):
        return super().get_eval_dataloader("first")


@twin({"eval_data": "named_sets"})
def test_one_loader_for_every_named_set(broken):
    sets = {"first": lab.rows(8, seed=1), "second": lab.rows(8, seed=2), "train": lab.rows(8)}
    kind = OneLoader if broken else transformers.Trainer
    lab.finish(lab.trainer(kind=kind, parts={"eval_dataset": sets}, eval_strategy="steps", eval_steps=4))


@twin({"seed": "seed_in_force"}, {"seed": 7})
def test_a_seed_that_other_code_sets_again(broken):
    torch.manual_seed(7)
    if broken:
        torch.manual_seed(0)
    lab.loop()


def test_a_seed_that_is_set_after_initialisation_is_a_warning(bench):
    def script():
        net = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(lab.BASE))
        lab.finish(lab.trainer(net, seed=7))

    report = lab.record(script)
    assert report.ok
    assert pairs(report, "seed") == {"seed_in_force": "confirmed"}
    assert "seed_in_force" in [warning.code for warning in warnings(report)]


@twin({"data_seed": "data_seed"})
def test_a_data_seed_that_the_sampler_ignores(broken):
    class Unseeded(transformers.Trainer):
        def get_train_dataloader(self):
            return lab.loader(shuffle=True)

    lab.finish(lab.trainer(kind=Unseeded if broken else transformers.Trainer, data_seed=5))
