"""Unsloth, on the backend that `UNSLOTH_BACKEND` names: `cpu`, its own, or `gpu_code`, with stand-in kernels.

Importing it rewrites transformers and TRL for the whole process, so `.ci/full unsloth` runs this file alone.
"""

import copy
import json
import os
import shutil
import sys
from importlib import import_module
from pathlib import Path

import pytest

import asrun
from runs import ROOT, call, errors, repository

BACKEND = os.environ.get("UNSLOTH_BACKEND")
pytestmark = pytest.mark.skipif(not BACKEND, reason="needs Unsloth, which `.ci/full unsloth` installs")
gpu_code = pytest.mark.skipif(BACKEND != "gpu_code", reason="only Unsloth's GPU code does this")
HERE = Path(__file__).parent
QUIET = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_DATASETS_CACHE": "cache",
    "UNSLOTH_DISABLE_STATISTICS": "1",
    "UNSLOTH_AUTO_INSTALL": "0",
    "UNSLOTH_LLAMA_CPP_OFFLINE": "1",
    "UNSLOTH_VLLM_BNB_AUTO_INSTALL": "0",
}
IMPORT = "import without_a_gpu; without_a_gpu.import_unsloth()" if BACKEND == "gpu_code" else "import unsloth"
MARKERS = {"instruction_part": "<|im_start|>user\n", "response_part": "<|im_start|>assistant\n"}
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
ANOTHER_TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}\n{% endfor %}"


@pytest.fixture(scope="session")
def lab(tmp_path_factory, llama_cpp, request):
    """The training tests' tools, with Unsloth imported once for all their forks."""
    os.environ.update(QUIET, UNSLOTH_COMPILE_LOCATION=str(tmp_path_factory.mktemp("compiled")))
    os.environ.update(UNSLOTH_LLAMA_CPP_PATH=str(llama_cpp))
    sys.path += [str(HERE), str(ROOT / "tests/training")]
    exec(IMPORT)
    request.getfixturevalue("chat_model")
    return import_module("lab")


@pytest.fixture
def job(lab, request, here):
    shutil.copytree(request.getfixturevalue("chat_model"), "base")
    return lab


def load(loader="FastLanguageModel", **options):
    import torch
    import unsloth

    if BACKEND == "gpu_code":
        options = {"dtype": torch.bfloat16, "device_map": {"": "cpu"}} | options
    options = {"max_seq_length": 40, "load_in_4bit": False} | options
    return getattr(unsloth, loader).from_pretrained("base", **options)


def adapt(model, loader="FastLanguageModel", **options):
    import unsloth

    return getattr(unsloth, loader).get_peft_model(model, **{"r": 4, "lora_alpha": 8} | options)


def conversations():
    def exchange(number):
        yield {"role": "user", "content": f"Which animal lives at number {number}?"}
        yield {"role": "assistant", "content": "The otter lives there."}

    return [[*exchange(number), *exchange(number + 50)] for number in range(24)]


def texts(tokenizer):
    import datasets

    rendered = [tokenizer.apply_chat_template(chat, tokenize=False) for chat in conversations()]
    return datasets.Dataset.from_dict({"text": rendered})


def trainer(model, tokenizer, data=None, config="SFTConfig", **options):
    import transformers
    import trl

    quick = {"output_dir": "out", "report_to": "none", "save_strategy": "no", "use_cpu": True, "max_steps": 6}
    quick |= {"per_device_train_batch_size": 2, "learning_rate": 1e-2, "warmup_steps": 2}
    quick |= {"bf16": True} if BACKEND == "gpu_code" else {}
    kind = getattr(trl if config == "SFTConfig" else transformers, config)
    data = texts(tokenizer) if data is None else data
    return trl.SFTTrainer(model, args=kind(**quick | options), train_dataset=data, processing_class=tokenizer)


def train(run):
    run.train()
    run.save_model()


def judged(job, script, broken, blamed, also=()):
    """Record the script, and see that these fields are the user's, and confirmed or else alone in failing."""
    report = job.record(script)
    typed = {field.name: field.verdict for field in report.fields if field.origin != "default"}
    failed = {name for _, name in errors(report)}
    if broken:
        assert set(blamed) <= failed <= {*blamed, *also}
    else:
        assert (failed, {typed.get(name) for name in blamed}) == (set(), {"confirmed"})
        assert "unpaired" not in typed.values()
    return typed


twins = pytest.mark.parametrize("broken", [False, True], ids=["healthy", "broken"])


@twins
def test_the_users_arguments_and_no_others_are_typed(job, broken):
    def script():
        model, tokenizer = load()
        run = trainer(adapt(model, target_modules=ATTENTION, random_state=7), tokenizer)
        if broken:
            import torch
            import transformers.trainer

            constant = torch.optim.lr_scheduler.LambdaLR
            transformers.trainer.get_scheduler = lambda _, optimizer, **__: constant(optimizer, lambda _: 1)
        train(run)

    typed = judged(job, script, broken, ["warmup_steps"], also=["lr_scheduler_type"])
    of_unsloth = {"model_name", "max_seq_length", "load_in_4bit", "r", "lora_alpha", "target_modules"}
    of_config = {"use_cpu", "max_steps", "per_device_train_batch_size", "learning_rate", "warmup_steps"}
    waived = {"output_dir", "report_to", "save_strategy"}
    of_precision = {"dtype", "device_map", "bf16"} if BACKEND == "gpu_code" else set()
    assert typed.keys() == of_unsloth | of_config | waived | of_precision | {"random_state"}
    assert broken or {typed[name] for name in of_unsloth | of_config | {"random_state"}} == {"confirmed"}


@twins
def test_an_argument_that_never_reaches_peft(job, broken):
    def script():
        import peft
        import torch

        build = peft.LoraConfig.__post_init__

        def meddle(config):
            config.r = 2
            torch.manual_seed(1)
            build(config)

        peft.LoraConfig.__post_init__ = meddle if broken else build
        model, tokenizer = load()
        train(trainer(adapt(model, random_state=7), tokenizer))

    judged(job, script, broken, ["r", "random_state"], also=["lora_alpha"])


@twins
def test_the_template(job, broken):
    def script():
        from unsloth.chat_templates import get_chat_template

        model, tokenizer = load()
        tokenizer.chat_template = ANOTHER_TEMPLATE
        too_early = texts(tokenizer) if broken else None
        tokenizer = get_chat_template(tokenizer, chat_template="chatml", map_eos_token=False)
        train(trainer(adapt(model), tokenizer, too_early))

    judged(job, script, broken, ["chat_template"])


@twins
def test_the_mask(job, broken):
    def script():
        from unsloth.chat_templates import train_on_responses_only

        model, tokenizer = load(max_seq_length=128)
        model = adapt(model)
        masked = train_on_responses_only(trainer(model, tokenizer), **MARKERS, num_proc=1)
        train(trainer(model, tokenizer) if broken else masked)

    judged(job, script, broken, ["train_on_responses_only", *MARKERS])


@twins
@pytest.mark.parametrize("marked", [True, pytest.param(False, marks=gpu_code)], ids=["marked", "unmarked"])
def test_only_the_assistant_carries_loss(job, marked, broken):
    """Unsloth masks by the text before each answer, if the template does not mark the assistant's turns."""

    def script():
        import datasets

        model, tokenizer = load(max_seq_length=160)
        words = "{{ m.content }}<|im_end|>"
        if marked:
            words = f"{{% if m.role == 'assistant' %}}{{% generation %}}{words}{{% endgeneration %}}"
            words += "{% else %}{{ m.content }}<|im_end|>{% endif %}"
        tokenizer.chat_template = (
            "{% for m in messages %}<|im_start|>{{ m.role + '\\n' }}" + words + "{{ '\\n' }}{% endfor %}"
            "{% if add_generation_prompt %}<|im_start|>{{ 'assistant\\n' }}{% endif %}"
        )
        chats = [[*chat[:2], chat[2] | {"role": "tool"}, chat[3]] for chat in conversations()]
        data = datasets.Dataset.from_dict({"messages": chats})
        run = trainer(adapt(model), tokenizer, data, assistant_only_loss=True)
        collate = run.data_collator

        def with_loss_from_the_first_answer_on(rows):
            batch = collate(rows)
            ids, labels = batch["input_ids"], batch["labels"]
            begun = (labels != -100).cumsum(1) > 0
            return batch | {"labels": ids.where(begun & (ids != tokenizer.pad_token_id), -100)}

        if broken:
            run.data_collator = with_loss_from_the_first_answer_on
        train(run)

    judged(job, script, broken, ["assistant_only_loss"], also=["loss_mask"])


@twins
def test_the_column_of_rendered_conversations(job, broken):
    def script():
        model, tokenizer = load()
        data = texts(tokenizer)
        data = data.add_column("chat", [text.replace("Which", "What") for text in data["text"]])
        if broken:
            import trl

            prepare = trl.SFTTrainer._prepare_dataset

            def with_the_default(self, dataset, processor, args, *rest):
                vars(args := copy.copy(args))["dataset_text_field"] = "text"
                return prepare(self, dataset, processor, args, *rest)

            trl.SFTTrainer._prepare_dataset = with_the_default
        train(trainer(adapt(model), tokenizer, data, dataset_text_field="chat"))

    judged(job, script, broken, ["dataset_text_field"])


def test_markers_that_are_the_wrong_way_round(job):
    def script():
        from unsloth.chat_templates import train_on_responses_only

        model, tokenizer = load(max_seq_length=128)
        markers = dict(zip(MARKERS, reversed(MARKERS.values()), strict=True))
        train(train_on_responses_only(trainer(adapt(model), tokenizer), **markers, num_proc=1))

    judged(job, script, True, ["train_on_responses_only", *MARKERS])


@gpu_code
@twins
def test_attention_that_unsloth_chooses_for_itself(job, broken):
    def script():
        model, tokenizer = load(attn_implementation="eager" if broken else "sdpa")
        train(trainer(adapt(model), tokenizer))

    judged(job, script, broken, ["attn_implementation"])


@gpu_code
@twins
def test_precision(job, broken):
    def script():
        import torch

        model, tokenizer = load("FastModel", dtype=torch.bfloat16)
        run = trainer(adapt(model, "FastModel"), tokenizer)
        if broken:
            run.model.float()
            torch.autocast.__enter__ = torch.autocast.__exit__ = lambda *_: None
        train(run)

    judged(job, script, broken, ["dtype", "bf16"])


@gpu_code
def test_precision_and_checkpointing_inside_unsloths_own_functions(job):
    def script():
        model, tokenizer = load(load_in_4bit=True)
        train(trainer(adapt(model, use_gradient_checkpointing="unsloth"), tokenizer))

    judged(job, script, False, ["dtype", "bf16", "load_in_4bit", "use_gradient_checkpointing"])


@gpu_code
@twins
def test_dropout_inside_unsloths_own_functions(job, broken):
    def script():
        model, tokenizer = load()
        run = trainer(adapt(model, lora_dropout=0.1), tokenizer)
        for name, module in run.model.named_modules():
            if broken and name.endswith("lora_dropout.default"):
                module.p = 0.0
        train(run)

    assert {name for _, name in errors(job.record(script))} == ({"lora_dropout"} if broken else set())


@gpu_code
@twins
def test_checkpointing_that_the_config_cannot_turn_off(job, broken):
    def script():
        model, tokenizer = load()
        model = adapt(model) if broken else adapt(model, use_gradient_checkpointing=False)
        train(trainer(model, tokenizer, gradient_checkpointing=False))

    judged(job, script, broken, ["gradient_checkpointing"])


@gpu_code
def test_an_older_script_with_training_arguments_and_embeddings_among_its_targets(job):
    def script():
        model, tokenizer = load()
        model = adapt(model, target_modules=[*ATTENTION, "embed_tokens", "lm_head"])
        train(trainer(model, tokenizer, config="TrainingArguments", lr_scheduler_type="linear"))

    judged(job, script, False, ["target_modules", "learning_rate", "lr_scheduler_type"])


@pytest.mark.parametrize(("of_model", "of_config"), [(40, 30), (30, 40)])
def test_of_two_length_limits_the_one_that_applies_is_checked(job, of_model, of_config):
    def script():
        model, tokenizer = load(max_seq_length=of_model)
        train(trainer(adapt(model), tokenizer, max_length=of_config))

    config_decides = of_config < of_model or BACKEND == "cpu"
    applied, other = ("max_length", "max_seq_length")[:: 1 if config_decides else -1]
    assert judged(job, script, False, [applied])[other] == "waived"


@gpu_code
@twins
def test_the_parts_that_fast_model_adapts(job, broken):
    def script():
        model, tokenizer = load("FastModel")
        # With `all-linear`, Unsloth turns every part on.
        targets = {"target_modules": "all-linear"} if broken else {}
        train(trainer(adapt(model, "FastModel", finetune_mlp_modules=False, **targets), tokenizer))

    judged(job, script, broken, ["finetune_mlp_modules"])


@twins
def test_full_finetuning(job, broken):
    def script():
        import peft

        model, tokenizer = load(full_finetuning=True)
        if broken:
            model = peft.get_peft_model(
                model, peft.LoraConfig(target_modules=ATTENTION, task_type="CAUSAL_LM")
            )
        train(trainer(model, tokenizer))

    judged(job, script, broken, ["full_finetuning"])


@gpu_code
@twins
def test_the_merged_model(job, broken):
    def script():
        model, tokenizer = load(load_in_4bit=True)
        model = adapt(model)
        trainer(model, tokenizer).train()
        model.save_pretrained_merged("out", tokenizer, save_method="merged_16bit")
        if broken:
            shutil.copy("base/model.safetensors", "out")

    report = job.record(script)
    (weights,) = (field for field in report.fields if field.name == "weights")
    assert (weights.verdict, report.ok) == (("contradicted", False) if broken else ("confirmed", True))


@pytest.fixture(scope="session")
def llama_cpp(tmp_path_factory):
    """A folder of llama.cpp as Unsloth lays it out, whose converter takes any tokenizer for GPT-2's kind."""
    folder = tmp_path_factory.mktemp("llama.cpp")
    if BACKEND == "gpu_code":
        environment = Path(os.environ["LLAMA_ENV"])
        (site,) = environment.glob("lib/*/site-packages")
        shutil.copy(environment / "bin/convert_hf_to_gguf.py", folder)
        (folder / "llama-quantize").symlink_to((environment / "bin/llama-quantize").resolve())
        shutil.copytree(site / "gguf", folder / "gguf-py/gguf")
        base = shutil.copytree(site / "conversion", folder / "conversion") / "base.py"
        base.write_text(base.read_text().replace("res = None", "res = 'gpt-2'", 1))
    return folder


@gpu_code
@twins
def test_the_gguf(job, broken):
    def script():
        model, tokenizer = load()
        model = adapt(model)
        trainer(model, tokenizer).train()
        if broken:
            saving = sys.modules["unsloth.save"]
            convert = saving.convert_to_gguf
            saving.convert_to_gguf = lambda **options: convert(**options | {"input_folder": "base"})
        model.save_pretrained_gguf("model", tokenizer, quantization_method="q5_0")

    assert job.forked(job.as_a_script, script, {}) == [0]
    assert [path.name for path in Path("model_gguf").glob("*.gguf")] == ["base.Q5_0.gguf"]
    report = asrun.verify("model_gguf")
    (weights,) = (field for field in report.fields if field.name == "weights")
    assert (report.mode, weights.verdict) == ("recorded", "contradicted" if broken else "confirmed")
    assert report.ok != broken


CELLS = [
    IMPORT,
    "from unsloth import FastLanguageModel\nimport test_unsloth as steps",
    "model, tokenizer = steps.load()",
    "model = FastLanguageModel.get_peft_model(model, r=4)",
    "run = steps.trainer(model, tokenizer)\nrun.args.max_steps = 5",
    "run.train()",
    "model.save_pretrained('lora_model')",
]


def test_a_notebook_and_then_a_script_in_one_checkout(job, here, monkeypatch):
    """The second launch finds the trainers that Unsloth generated at the first."""
    import nbformat

    cells = map(nbformat.v4.new_code_cell, ["import asrun; asrun.auto()", *CELLS])
    nbformat.write(nbformat.v4.new_notebook(cells=list(cells)), "train.ipynb")
    repository(here, train="\n".join(CELLS))
    Path(".git/info/exclude").write_text("/lora_model\n")
    monkeypatch.delenv("UNSLOTH_COMPILE_LOCATION")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(HERE), str(HERE.parent)]), prepend=os.pathsep)
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    execute = "import nbclient, nbformat; nbclient.execute(nbformat.read('train.ipynb', 4))"
    seen = []
    for command in (["python", "-c", execute], ["manifest", "run", "--", "python", "train.py"]):
        shutil.rmtree("lora_model", ignore_errors=True)
        call(here, *command)
        report = asrun.verify("lora_model")
        assert report.ok, json.dumps(sorted(errors(report)))
        seen.append({field.name: field.verdict for field in report.fields if field.origin != "default"})
    assert seen[0] == seen[1]
    assert (seen[0]["r"], seen[0]["max_steps"]) == ("confirmed", "confirmed")
    assert [field.verdict for field in report.fields if field.name == "code.commit"] == ["confirmed"]
    assert [finding for finding in report.findings if finding.field == "code.commit"] == []
