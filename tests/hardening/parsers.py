"""Every parser of the project as a function of bytes, for the tests and for fuzz/parsers.py."""

import io
import zipfile

from asrun_schema.codec import Malformed, TooNew, decode_manifest, encode
from asrun_verify.errors import CannotJudge, Unreadable
from asrun_verify.readers import arguments, cards, documents, encoded, logs
from asrun_verify.readers.tensors import gguf, safetensors, torch_files
from asrun_verify.record.evidence import Process

REFUSALS = (Unreadable, Malformed, TooNew, CannotJudge)


def streamed(reader):
    return lambda data: reader(io.BytesIO(data), len(data))


def zipped(pickle):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("archive/data.pkl", pickle)
        for key in range(3):
            archive.writestr(f"archive/data/{key}", bytes(1024))
    return file.getvalue()


def manifest(data):
    document = decode_manifest(data)
    assert decode_manifest(encode(document)) == document


def zipped_pickle(data):
    streamed(arguments.read_arguments)(zipped(data))
    streamed(torch_files.read_state)(zipped(data))


PARSERS = {
    "manifest": manifest,
    "evidence": lambda data: Process(io.BytesIO(data)),
    "json": documents.read_json,
    "yaml": documents.read_yaml,
    "toml": documents.read_toml,
    "metrics": logs.read_metrics,
    "trainer_state": logs.read_trainer_state,
    "trainer_log": logs.read_trainer_log,
    "card": cards.read_card,
    "encoded": streamed(encoded.count_tokens),
    "safetensors": streamed(safetensors.read_header),
    "gguf": streamed(gguf.read_header),
    "arguments": streamed(arguments.read_arguments),
    "state": streamed(torch_files.read_state),
    "zipped_pickle": zipped_pickle,
}
