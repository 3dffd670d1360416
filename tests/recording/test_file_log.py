"""The file log has each access of the program once, and does not grow with a dataset."""

import json
import sys
from pathlib import Path

from asrun.instrument.file_log import LATE_FILES_BY_NAME
from asrun.recorder import file_records
from asrun.recorder.file_records import GivenToProgram, MaybeAnInput, OpenedFile, OtherNetwork
from asrun.recorder.spool import SpoolFolder
from runs import MANIFEST, call

BEGINNING = """
import os, shutil, subprocess
from pathlib import Path
from asrun.instrument.file_log import FileLog
from asrun.instrument.session import SESSION

log, spool = SESSION.watcher(FileLog), os.environ["ASRUN_PART"]
"""


def spool_of(here, source):
    """Run a script, and return a copy of its spool folder as that was at the script's end."""
    Path("script.py").write_text(f"{BEGINNING}{source}\nos.system('cp -r $ASRUN_PART kept')\n")
    call(here, *MANIFEST, "run", sys.executable, "script.py")
    return SpoolFolder(here / "kept")


def opened_under(folder, spool_folder):
    paths = ((Path(each.path), each.written) for each in file_records.read(OpenedFile, spool_folder))
    return [(str(path.relative_to(folder)), written) for path, written in paths if folder in path.parents]


def test_each_use_of_a_file_is_spooled_once_and_in_order(here):
    Path("data").mkdir()
    for name in ("rows.txt", "native.txt", "code.py"):
        Path("data", name).touch()
    source = """
for spelling in ("data/rows.txt", b"./data/rows.txt", Path("data/../data/rows.txt").absolute()):
    open(spelling).close()
log.add_native("data/native.txt")
log.add_native(object())
open("data/rows.txt", "a").close()
open("data/code.py").close()
"""
    spool_folder = spool_of(here, source)
    wanted = [("rows.txt", False), ("native.txt", False), ("rows.txt", True)]
    assert opened_under(here / "data", spool_folder) == wanted
    assert b"".join(path.read_bytes() for path in Path("kept").iterdir()).count(b"rows.txt") == 2


def test_a_reader_gets_the_programs_accesses_and_not_asruns_own(here):
    source = """
import json
from asrun.recorder.atomic import write_whole

seen = []
def reader(access):
    seen.append([access.kind, access.real.name, access.source and access.source.name])
log.follow(reader, "write", "rename")
os.symlink("real.txt", "link.txt")
open("link.txt", "w").close()
write_whole(Path("own.txt"), b"")
os.rename("real.txt", "moved.txt")
Path("seen.json").write_text(json.dumps(seen))
"""
    spool_of(here, source)
    wanted = [["write", "real.txt", None], ["rename", "moved.txt", "real.txt"]]
    assert json.loads(Path("seen.json").read_text()) == wanted


def test_a_reader_that_fails_costs_neither_the_script_nor_another_reader(here):
    source = """
seen = []
log.follow(lambda each: 1 / 0, "write")
log.follow(lambda each: seen.append(each.name), "write")
open("first.txt", "w").close()
Path("seen.txt").write_text(seen[0])
"""
    spool_of(here, source)
    assert Path("seen.txt").read_text() == "first.txt"


def dataset(name, files):
    Path(name).mkdir()
    for number in range(files):
        Path(name, f"{number}.txt").touch()


def test_every_file_that_is_read_before_a_training_is_logged(here):
    dataset("data", 2500)
    spool_folder = spool_of(here, "[path.read_text() for path in Path('data').iterdir()]")
    assert len(opened_under(here / "data", spool_folder)) == 2500


def test_once_a_training_has_begun_the_log_does_not_grow_with_a_dataset(here):
    dataset("data", 1000)
    dataset("prepared", 1000)
    Path("prepared/provenance").mkdir()
    Path("prepared/provenance/manifest.json").touch()
    source = """
Path(spool, "process.trains").touch()
[path.read_text() for folder in ("data", "prepared") for path in Path(folder).glob("*.txt")]
"""
    spool_folder = spool_of(here, source)
    late = [Path(each.path) for each in file_records.read(MaybeAnInput, spool_folder)]
    assert len(opened_under(here / "data", spool_folder)) < 300
    assert (len(late), late[-1]) == (LATE_FILES_BY_NAME + 1, here / "prepared")


def test_safe_open_is_logged_and_behaves_as_before(here):
    source = """
import inspect, numpy, safetensors, safetensors.numpy
os.mkdir("data")
safetensors.numpy.save_file({"rows": numpy.ones(2)}, "data/rows.safetensors")
with safetensors.safe_open(filename="data/rows.safetensors", framework="np") as file:
    assert isinstance(file, safetensors.safe_open) and file.get_tensor("rows").sum() == 2
assert safetensors.safe_open | None and "framework" in inspect.signature(safetensors.safe_open).parameters
"""
    assert ("rows.safetensors", False) in opened_under(here / "data", spool_of(here, source))


def test_a_program_that_is_run_on_each_file_of_a_dataset_adds_no_row_for_each(here):
    source = """
Path(spool, "process.trains").touch()
for number in range(20):
    Path(f"{number}.wav").touch()
    subprocess.run(["true", f"{number}.wav", "release"])
"""
    spool_folder = spool_of(here, source)
    given = {Path(each.path).name for each in file_records.read(GivenToProgram, spool_folder)}
    assert "release" in given
    assert not any(name.endswith(".wav") for name in given)
    assert b"".join(path.read_bytes() for path in Path("kept").iterdir()).count(b"release") == 1


def test_the_rows_of_an_earlier_version_are_read_beside_todays(here):
    spool_folder = spool_of(here, "")
    Path("kept/touched-0123456789abcdef").write_text('["/data/rows.jsonl",false]\n["/data/cut off')
    file_records.append(file_records.own_file("kept"), OtherNetwork("/runs/teacher"))
    assert opened_under(Path("/data"), spool_folder) == [("rows.jsonl", False)]
    assert file_records.read(OtherNetwork, spool_folder) == [OtherNetwork("/runs/teacher")]
