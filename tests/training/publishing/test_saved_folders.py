"""Every folder into which a command saves the model gets the record, and a verdict of its own."""

import pytest

pytest.importorskip("peft")

import os
import shutil
import subprocess
from pathlib import Path

import lab
import peft
import small_loop
import torch

import asrun
from runs import errors, verdicts

pytestmark = pytest.mark.slow


def recorded(script, **options):
    """Returns the folders that have a record."""
    assert lab.forked(lab.as_a_script, script, options) == [0]
    return sorted(str(path.parent.parent) for path in Path().rglob("provenance/manifest.json"))


def weights_in(*folders):
    return [(asrun.verify(folder).status, verdicts(asrun.verify(folder))["weights"]) for folder in folders]


def adapted():
    return peft.get_peft_model(lab.model(), peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))


@pytest.mark.parametrize("forgets", [False, True], ids=["healthy", "saves the base"])
def test_an_adapter_and_its_merge_beside_an_empty_output_directory(bench, capfd, forgets):
    def script():
        lab.trainer(net := adapted(), learning_rate=0.01).train()
        net.save_pretrained("lora_model")
        (net.unload() if forgets else net.merge_and_unload()).save_pretrained("merged")

    assert recorded(script) == ["lora_model", "merged"]
    merged = ("fail", "contradicted") if forgets else ("pass", "confirmed")
    assert weights_in("lora_model", "merged") == [("pass", "confirmed"), merged]
    verdict_lines = [
        line.split()[:2] for line in capfd.readouterr().err.splitlines() if line[:4] in ("PASS", "FAIL")
    ]
    assert verdict_lines == [["PASS", "lora_model"], [merged[0].upper(), "merged"]]
    assert "also saved in  merged" in str(asrun.verify("lora_model"))


def test_an_inner_folder_can_be_shipped_alone_and_checkpoints_get_no_record(bench):
    def script():
        trainer = lab.trainer(save_strategy="steps", save_steps=4)
        trainer.train()
        trainer.save_model("out/final")

    assert recorded(script) == ["out", "out/final"]
    shutil.copytree("out/final", "shipped")
    assert weights_in("out", "shipped") == [("pass", "confirmed")] * 2


def test_a_folder_outside_the_named_one_and_one_that_is_renamed_or_copied(bench):
    def script():
        lab.loop().save_pretrained("staging")
        os.rename("staging", "release")
        shutil.copytree("out", "backup")

    assert recorded(script, directory="out") == ["backup", "out", "release"]
    assert weights_in("backup", "release") == [("pass", "confirmed")] * 2


def test_a_folder_that_another_program_copies_the_model_into(bench):
    shutil.copytree(lab.BASE, "base")

    def script():
        lab.loop()
        subprocess.run(["cp", "-r", "out", "release"], check=True)
        subprocess.run(["touch", "base/model.safetensors"], check=True)  # As another job might.
        os.system("ls base . && mkdir one && cp out/model.safetensors one/model.safetensors")

    assert recorded(script) == ["one", "out", "release"]
    assert weights_in("one", "release") == [("pass", "confirmed")] * 2


def test_of_a_series_only_the_last_and_no_folder_of_other_tensors(bench):
    def script():
        net, optimizer = small_loop.parts()
        epochs = iter(range(3))

        def save(folder, tensors):
            os.makedirs(folder)
            torch.save(tensors, f"{folder}/model.pt")

        save("start", net.state_dict())
        small_loop.train(
            net, optimizer, after_epoch=lambda: save(f"out/epoch_{next(epochs)}", net.state_dict())
        )
        save("features", {"rows": torch.randn(40, 5)})
        save("wandb/files", net.state_dict())

    assert recorded(script, directory="out") == ["out", "out/epoch_2"]


@pytest.mark.parametrize("loses_the_head", [False, True])
def test_a_model_that_is_saved_in_parts(bench, loses_the_head):
    def script():
        net, optimizer = small_loop.parts()
        small_loop.train(net, optimizer)
        shutil.rmtree("out")
        for folder, part in zip(["encoder", "head"], net[:1] if loses_the_head else net, strict=False):
            os.mkdir(folder)
            torch.save(part.state_dict(), f"{folder}/model.pt")

    folders = recorded(script)
    wanted = (
        {"encoder": ("fail", "contradicted")}
        if loses_the_head
        else dict.fromkeys(["encoder", "head"], ("pass", "unobserved"))
    )
    assert dict(zip(folders, weights_in(*folders), strict=True)) == wanted


def test_a_parent_that_holds_other_runs_is_not_sealed(bench):
    shutil.copytree(lab.BASE, "outputs/earlier")

    def script():
        net = lab.loop(save=False)
        net.save_pretrained("outputs/full")
        net.half().save_pretrained("outputs/half")

    assert recorded(script) == ["outputs/full", "outputs/half"]


def test_an_export_has_the_launches_that_were_resumed(bench):
    lab.record(
        lambda: lab.finish(
            lab.trainer(save_strategy="steps", save_steps=4, max_steps=4, lr_scheduler_type="constant")
        )
    )

    def script():
        trainer = lab.trainer(lr_scheduler_type="constant")
        trainer.train(resume_from_checkpoint=True)
        trainer.save_model("export")

    assert recorded(script) == ["export", "out"]
    report = asrun.verify("export")
    assert (errors(report), [launch.first_step for launch in report.launches]) == ([], [0, 4])
    assert asrun.verify("out").ok


@pytest.mark.parametrize("is_the_reference", [True, False])
def test_an_untrained_copy_fails_unless_it_is_the_trainers_reference(bench, is_the_reference):
    def script():
        untrained, trainer = lab.model(), lab.trainer(max_steps=2)
        trainer.ref_model = untrained if is_the_reference else None
        lab.finish(trainer)
        untrained.save_pretrained("copy")

    statuses = {folder: asrun.verify(folder).status for folder in recorded(script)}
    assert statuses == {"out": "pass"} | ({} if is_the_reference else {"copy": "fail"})


@pytest.mark.parametrize("saves_the_student", [True, False])
def test_a_teacher_is_left_alone_unless_it_is_all_that_was_saved(bench, saves_the_student):
    def script():
        teacher = lab.model()
        torch.manual_seed(1)
        student = lab.loop(type(teacher)(teacher.config), save=False)
        (student if saves_the_student else teacher).save_pretrained("student")
        teacher.save_pretrained("teacher")

    folders = recorded(script)
    wanted = {"student": "pass"} if saves_the_student else {"student": "fail", "teacher": "fail"}
    assert {folder: asrun.verify(folder).status for folder in folders} == wanted


def test_a_model_that_is_built_anew_for_the_export_fails_there(bench):
    def script():
        net = lab.loop()
        type(net)(net.config).save_pretrained("export")

    assert recorded(script) == ["export", "out"]
    assert weights_in("export") == [("fail", "contradicted")]


def test_an_inner_folder_of_checkpoints_gets_no_record(bench):
    def script():
        net, optimizer = small_loop.parts()
        os.makedirs("out/steps")
        paths = (f"out/steps/step_{number}.pt" for number in range(3))
        small_loop.train(net, optimizer, after_epoch=lambda: torch.save(net.state_dict(), next(paths)))

    assert recorded(script) == ["out"]
