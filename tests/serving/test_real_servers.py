"""SmolLM2 with a LoRA, served by the real llama-server and Ollama. `.ci/full serving` installs those."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from asrun.replay.servers.connection import Connection
from asrun_verify.errors import CannotJudge
from runs import MANIFEST, call, manifest

if not (os.environ.get("LLAMA_ENV") and shutil.which("ollama")):
    pytest.skip("needs llama.cpp and Ollama", allow_module_level=True)

TOOLS = Path(os.environ["LLAMA_ENV"], "bin")
ALL_CONFIRMED = dict.fromkeys(["prompt_tokens", "stop_token", "outputs"], "confirmed")
SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
CHATML = (
    "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"
)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    from huggingface_hub import snapshot_download

    folder = tmp_path_factory.mktemp("models")
    wanted = ["*.json", "merges.txt", "model.safetensors"]
    base = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=wanted)
    shutil.copytree(base, folder / "base")
    shutil.copy(Path(__file__).with_name("train.py"), folder)
    call(folder, *MANIFEST, "run", "--", sys.executable, "train.py")
    python = TOOLS / "python"
    call(folder, python, TOOLS / "convert_hf_to_gguf.py", "base", "--outfile=base.gguf", "--outtype=f16")
    (folder / "adapter").mkdir()
    convert = [
        python,
        TOOLS / "convert_lora_to_gguf.py",
        "tuned",
        "--base=base",
        "--outfile=adapter/lora.gguf",
    ]
    call(folder, *MANIFEST, "run", "--dir=adapter", "--", *convert)
    return folder


@pytest.fixture(autouse=True)
def among_the_models(models, monkeypatch):
    monkeypatch.chdir(models)
    monkeypatch.setenv("PATH", f"{TOOLS}{os.pathsep}{os.environ['PATH']}")


@contextmanager
def running(command, ready, **variables):
    """Starts a server on a free port of loopback, which its command or variables name as {port}."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    variables = os.environ | {name: value.format(port=port) for name, value in variables.items()}
    with subprocess.Popen(command.format(port=port).split(), env=variables) as server:
        try:
            for _ in range(1200):
                with suppress(CannotJudge):
                    Connection(url, 10).ask(ready)
                    break
                time.sleep(0.1)
            yield url
        finally:
            server.terminate()


def llama_server(arguments):
    fixed = "llama-server --host 127.0.0.1 --port {port} --offline --threads 1 --ctx-size 1024 -m base.gguf"
    return running(f"{fixed} {arguments}", "/health")


def replayed(*words):
    done = manifest("replay", *words, "--timeout=300", "--format=json")
    fields = json.loads(done.stdout)["fields"]
    assert fields, done.output
    said = " ".join(pair["observed"] for field in fields for pair in field["pairs"])
    return {field["name"]: field["verdict"] for field in fields}, said


def test_a_gguf_adapter_that_was_copied_elsewhere(tmp_path):
    copy = shutil.copytree("adapter", tmp_path / "copy")
    assert replayed(copy, "--base=base.gguf")[0] == ALL_CONFIRMED


def test_a_server_that_lost_its_adapter():
    with llama_server("") as url:
        verdicts, said = replayed("tuned", "--url", url)
    assert verdicts == ALL_CONFIRMED | {"outputs": "contradicted"}
    assert "the adapter is not loaded" in said


def test_a_server_with_its_adapter_and_another_template_and_end_token():
    faults = "--no-jinja --chat-template zephyr --override-kv tokenizer.ggml.eot_token_id=int:47"
    with llama_server(f"--lora adapter/lora.gguf {faults}") as url:
        verdicts, said = replayed("tuned", "--url", url)
    assert verdicts == {"prompt_tokens": "contradicted", "stop_token": "contradicted", "outputs": "confirmed"}
    assert 'cut short at "?"' in said


def test_ollamas_default_modelfile_drops_the_system_prompt(tmp_path):
    default = (
        "FROM ./base.gguf\nADAPTER ./adapter/lora.gguf\nPARAMETER num_thread 1\nPARAMETER num_ctx 1024\n"
    )
    modelfiles = {"default": default, "right": f'{default}TEMPLATE """{CHATML}"""\nSYSTEM {SYSTEM}\n'}
    private = {"HOME": str(tmp_path), "OLLAMA_HOST": "127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    with running("ollama serve", "/api/version", **private) as url:
        for name, text in modelfiles.items():
            Path("Modelfile").write_text(text)
            call(Path.cwd(), "ollama", "create", name, env=private | {"OLLAMA_HOST": url})
        (wrong, said), (right, _) = (replayed("tuned", "--url", url, "--model", name) for name in modelfiles)

    assert wrong == ALL_CONFIRMED | {"prompt_tokens": "contradicted"}
    assert 'where the training has "system\\nYou are a"' in said
    assert right == ALL_CONFIRMED
