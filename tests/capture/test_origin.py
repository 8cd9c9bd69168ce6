"""A job is recorded so that clearml-agent starts its clone in the same way."""

import subprocess
import sys
import types
from dataclasses import replace
from importlib.machinery import ModuleSpec

import pytest

from d2_tracking.backends.clearml.script import script_section
from d2_tracking.capture import origin
from tests.support.clearml_server.agent import commit_all

RUN = "-m torch.distributed.run"


@pytest.fixture
def record(monkeypatch, tmp_path):
    """Gives the origin of `tmp_path/pkg/FILE ARGUMENTS`, under ancestors with these command lines."""
    (tmp_path / "pkg").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])

    def record(command, module=None, parents=(), wrapper=()):
        file, *arguments = command.split()
        (script := tmp_path / "pkg" / file).touch()
        main = types.ModuleType("__main__")
        main.__spec__ = module and ModuleSpec(module, None, origin=str(script))
        monkeypatch.setitem(sys.modules, "__main__", main)
        monkeypatch.setattr(sys, "argv", [str(script), *arguments])
        monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
        ancestors = [types.SimpleNamespace(cmdline=parent.split) for parent in parents]
        monkeypatch.setattr(origin.psutil.Process, "parents", lambda process: ancestors)
        return replace(origin.command_line(wrapper), root=str(tmp_path))

    return record


@pytest.mark.parametrize(
    ("command", "module", "parents", "replayed"),
    [
        ("train.py -m 1", None, [], "pkg/train.py -m 1"),
        ("train.py 1", "pkg.train", [], "-m pkg.train 1"),
        ("__main__.py 1", "pkg.__main__", [], "-m pkg 1"),
        ("__main__.py 1", None, [], "-m pkg 1"),  # As a spawned rank sees it.
        (
            "train.py --tag pkg/train.py",
            None,
            [
                "python -u pkg/train.py",
                "/env/python3 /env/torchrun --nproc_per_node 2 pkg/train.py --tag pkg/train.py",
            ],
            f"{RUN} --nproc_per_node 2 pkg/train.py --tag pkg/train.py",
        ),
        (
            "train.py",
            "pkg.train",
            [f"python {RUN} -m --standalone pkg.train"],
            f"{RUN} --standalone -m pkg.train",
        ),
        (
            "train.py --local-rank=0 1",
            None,
            ["python -m torch.distributed.launch --nproc_per_node=2 pkg/train.py 1"],
            "-m torch.distributed.launch --nproc_per_node=2 pkg/train.py 1",
        ),
    ],
)
def test_the_entry_point_is_the_command_that_started_the_job(record, command, module, parents, replayed):
    section = script_section(record(command, module, parents))
    assert (section["entry_point"], section["working_dir"]) == (replayed, ".")


def test_torchrun_around_our_own_command_is_replayed_and_a_lone_script_keeps_its_name(record):
    parent = "python /env/torchrun --no-python --standalone d2-tracking run pkg/train.py"
    found = record("train.py", parents=[parent], wrapper=["-m", "d2_tracking", "run"])
    section = script_section(replace(found, root=""))
    assert section["entry_point"] == f"{RUN} --standalone -m d2_tracking run train.py"
    assert section["working_dir"] == ".:train.py"


def test_outside_git_a_module_is_run_as_one_only_if_it_is_installed(record):
    found = replace(record("train.py", "pkg.train"), root="")
    assert script_section(found)["entry_point"] == "train.py"
    assert script_section(replace(found, cwd="/elsewhere"))["entry_point"] == "-m pkg.train"


def test_the_diff_can_be_applied_whatever_git_is_set_to_and_covers_submodules(record, tmp_path):
    def git(*arguments, **options):
        subprocess.run(["git", *arguments], check=True, capture_output=True, text=True, **options)

    found, files = record("train.py"), [tmp_path / "pkg/train.py", tmp_path / "inner/model.py"]
    files[1].parent.mkdir()
    for file in files:
        file.write_text("a\nb\nc\n")
    commit_all(files[1].parent)
    commit_all(tmp_path)
    for name, value in {"noprefix": "true", "context": "0"}.items():
        git("config", f"diff.{name}", value)
    for file in files:
        file.write_text("a\nchanged\nc\n")
    git("apply", "--reverse", input=origin.with_code(found).diff)
    assert [file.read_text() for file in files] == ["a\nb\nc\n"] * 2


@pytest.mark.parametrize(
    ("content", "why"),
    [(b"\x00\x01\x02", "it would not apply"), ("caf\xe9\n".encode("latin-1"), "it is not UTF-8")],
    ids=["binary", "latin-1"],
)
def test_a_diff_that_would_not_apply_is_left_out_with_a_message(record, tmp_path, caplog, content, why):
    found, data = record("train.py"), tmp_path / "labels"
    data.write_text("a\n")
    commit_all(tmp_path)
    data.write_bytes(content)
    assert origin.with_code(found).diff == "" and f"The git diff is not recorded: {why}" in caplog.text


def test_a_diff_of_windows_lines_without_a_last_newline_is_kept_as_it_is(record, tmp_path):
    found, data = record("train.py"), tmp_path / "labels"
    data.write_bytes(b"a\r\nb ")
    commit_all(tmp_path)
    data.write_bytes(b"a\r\nc ")
    subprocess.run(["git", "apply", "--reverse"], input=origin.with_code(found).diff.encode(), check=True)
    assert data.read_bytes() == b"a\r\nb "


def test_the_origin_says_which_code_it_lacks(record, tmp_path):
    found = record("train.py")
    commit_all(tmp_path)
    assert origin.with_code(found).omission == ""
    untracked = "The script is not recorded: git does not track it."
    assert origin.with_code(record("new.py")).omission == untracked
    (tmp_path / "pkg/train.py").write_bytes(b"caf\xe9")
    assert (
        origin.with_code(record("new.py")).omission
        == f"The git diff is not recorded: it is not UTF-8. {untracked}"
    )
