"""Files that are damaged, copied, secret or not there."""

import errno
import os
import shutil
import subprocess
import sys
import time
from datetime import datetime
from pathlib import Path

import pytest

from d2_tracking import Run
from d2_tracking.cli import main
from d2_tracking.delivery.lease import DirectoryLease
from d2_tracking.importing.directory import parse_config
from d2_tracking.journal.meanings import Meaning
from tests.importing.output import LONG_AGO, Output, live, losses
from tests.support.jobs import ROOT


def test_a_torn_last_line_waits(capsys):
    out = live().start().write(19)
    out.append("metrics.json", '{"iteration": 39, "total_loss": 1.')
    assert list(losses(*out.imported())) == [19]
    assert "the last line of metrics.json has no newline yet, and waits" in capsys.readouterr().out
    out.append("metrics.json", "25}\n")
    assert out.imported()[0].metrics()["total_loss"][-1] == (39, 1.25) and not out.records("dropped")


def test_damaged_lines_are_counted_once_and_cost_nothing_else(capsys):
    out = Output().start(max_iter=100).write(19)
    out.append(
        "metrics.json", b'\x00\xff\n[1]\n\n{"iteration": 29, "lr": 0.5, "note": "x"}\n{"iteration": 39, "tot'
    )
    out.append("log.txt", b"[03/04 05:06:40] d2.utils.ev\xc3")
    out.start(40, max_iter=100).write(59)
    out.imported()
    (run,) = out.imported()

    assert (losses(run), run.metrics()["lr"]) == ({19: 1, 59: 2}, [(29, 0.5)])
    assert [start.iteration for start in out.records("start")] == [0, 40]
    assert sum(each.counts["damaged lines in metrics.json"] for each in out.records("dropped")) == 4
    assert "not JSON of numbers in metrics.json: 4, from line 2 on" in capsys.readouterr().out


def test_files_that_windows_has_saved_give_the_same_run():
    out = Output().start().evaluate(4).write(19, 39).finish()
    shutil.copytree("out", "clean")
    assert main(["import", "clean"]) == 0
    for name in ("log.txt", "metrics.json", "config.yaml"):
        data = (out.path / name).read_bytes().replace(b"\n", b"\r\n")
        (out.path / name).write_bytes(b"\xef\xbb\xbf" + (data.rstrip() if name == "metrics.json" else data))
    (run,), clean = out.imported(), Run.open("clean")
    assert (run.status, run.config, repr(run.metrics())) == (
        clean.status,
        clean.config,
        repr(clean.metrics()),
    )


def test_lines_that_end_in_carriage_returns_alone_are_named(capsys):
    out = Output().start().finish()
    Path("out/log.txt").write_bytes(Path("out/log.txt").read_bytes().replace(b"\n", b"\r"))
    out.imported()
    assert "log.txt is left out: its lines end in carriage returns" in capsys.readouterr().out


def test_files_in_another_encoding_are_named(capsys):
    out = Output().start().finish()
    for name, code, message in [
        ("config.yaml", 0, "config.yaml is left out: it is not YAML in UTF-8"),
        ("log.txt", 0, "log.txt is left out: no line begins as detectron2's do, in UTF-8"),
        ("metrics.json", 2, "metrics.json is not as detectron2 writes it"),
    ]:
        (out.path / name).write_text((out.path / name).read_text(), encoding="utf-16")
        out.imported(code=code)
        assert message in "".join(capsys.readouterr())


@pytest.fixture
def in_zone():
    """Sets this machine's time zone, as `TZ` spells it."""
    with pytest.MonkeyPatch.context() as patch:
        yield lambda zone: (patch.setenv("TZ", zone), time.tzset())
    time.tzset()


@pytest.mark.parametrize(("zone", "east"), [("UTC", 0), ("JST-9", 9 * 3600), ("MST7", -7 * 3600)])
@pytest.mark.parametrize("began", ["2019-12-31T23:59:30", "2020-02-29T12:00:00", "2021-02-28T23:59:30"])
def test_a_log_from_this_zone_is_dated_by_its_own_time(began, zone, east, in_zone, capsys):
    in_zone(zone)
    began = datetime.fromisoformat(f"{began}+00:00").timestamp()
    out = Output(now=began - 10, zone=east).start().write(19, 39).finish()
    out.imported()
    start, end = out.records("start", "end")
    assert (start.time, end.time) == pytest.approx((began, began + 65), abs=0.1)
    assert "assumed" not in capsys.readouterr().out


@pytest.mark.parametrize("east", [9 * 3600, -7 * 3600])
def test_a_live_log_from_another_zone_is_running_and_its_dates_are_said_to_be_assumed(east, in_zone, capsys):
    in_zone("UTC")
    assert live(zone=east).start().write(19).imported()[0].status == "running"
    assert "this machine's time zone. To use another zone, set TZ" in capsys.readouterr().out


def test_a_copy_takes_its_year_from_the_name_of_the_event_file(in_zone, capsys):
    in_zone("UTC")
    out = Output().start().write(19)
    (out.path / f"events.out.tfevents.{LONG_AGO + 4:.0f}.node7.12.0").touch()
    for name in out.files:
        os.utime(out.path / name)
    (run,) = out.imported()
    assert (run.id[:15], run.status) == ("20210304-050617", "failed")
    assert "dates are assumed to begin in 2021" in capsys.readouterr().out


def test_a_copy_with_no_other_sign_is_dated_within_the_last_year_and_says_so(capsys):
    out = Output().start().finish()
    os.utime("out/log.txt", (LONG_AGO + 3e7,) * 2)
    out.imported()
    assert time.localtime(out.records("start")[0].time)[:6] == (2021, 3, 4, 5, 6, 17)
    assert "assumed to begin in 2021 and to be in this machine's time zone" in capsys.readouterr().out


def test_dates_without_a_log_are_said_to_be_assumed(capsys):
    Output(files=["metrics.json"]).start().write(19).imported()
    assert "their dates are assumed" in capsys.readouterr().out


def test_a_secret_of_an_overwritten_configs_command_line_is_hidden_in_the_log():
    out = Output()
    out.log("Rank of current process: 0. World size: 1")
    out.log(f"Command line arguments: Namespace(opts={['store.api_key=Zq81-old-k3y', 'note=it' + chr(39)]})")
    out.log("Starting training from iteration 0")
    out.log("Logging in with Zq81-old-k3y")
    out.write(19).start().finish().imported()
    kept = b"".join(path.read_bytes() for path in Path("out/tracking").rglob("*.jsonl"))
    assert b"Logging in with <redacted>" in kept and b"Zq81" not in kept


def test_long_messages_are_cut_into_records_that_keep_the_number_of_lines():
    out = Output().start()
    out.log("\n".join(["", "a" * 30_000, "", "b" * 30_000, "c" * 70_000, ""]))
    out.finish().imported()
    out.imported()
    assert max(len(record.text) for record in out.records("log")) == 50_000
    assert out.imported_log() == out.plain_log().replace("c" * 70_000, "c" * 50_000)


def test_secrets_stay_out_of_the_journal_and_escapes_off_the_terminal(capsys):
    out = Output().start(STORE={"API_KEY": "k3y-0f-the-st0re"})
    out.log("Fetching https://me:hunter2hunter2@example.org/a with k3y-0f-the-st0re")
    out.write(19).save("model_best").crash("OSError: \x1b]0;title\x07[red] k3y-0f-the-st0re was refused")
    (run,) = out.imported()

    kept = b"".join(path.read_bytes() for path in Path("out/tracking").rglob("*") if path.is_file())
    assert b"k3y-0f" not in kept and b"hunter2" not in kept and run.config["STORE.API_KEY"] == "<redacted>"
    assert r"\x1b]0;title\x07[red] <redacted> was refused" in capsys.readouterr().out


def test_python_objects_in_a_config_are_named_and_never_built():
    text = "a: !!python/object/apply:os.mkdir [made]\nb: !!python/tuple [1, .inf]\n3: !!python/name:x.y ''"
    assert parse_config(text) == {"a": "<mkdir>", "b": [1, "inf"], "3": "x.y"} and not os.path.exists("made")


def test_a_target_is_the_same_however_its_module_is_spelled():
    old = {"model._target_": "detectron2.modeling.meta_arch.rcnn.GeneralizedRCNN"}
    old = Meaning(settings=old)
    assert not old.changed_keys(Meaning(settings={"model._target_": "detectron2.modeling.GeneralizedRCNN"}))
    assert old.changed_keys(Meaning(settings={"model._target_": "detectron2.modeling.RetinaNet"}))


def test_what_cannot_be_imported_is_named_and_the_rest_still_is(capsys):
    Output("runs/a").start().finish()
    Output("starting").setup()
    assert main(["import", "missing", "runs", "starting", "runs/a/log.txt", "runs/a"]) == 2
    assert capsys.readouterr().err.splitlines() == [
        "d2-tracking: missing does not exist.",
        "d2-tracking: runs has no log.txt or metrics.json. Give a job's OUTPUT_DIR, such as runs/a.",
        "d2-tracking: starting has nothing to import yet: its log.txt shows no training step or evaluation.",
        "d2-tracking: runs/a/log.txt is not a directory.",
    ]
    assert Run.open("runs/a").status == "completed" and not os.path.exists("starting/tracking")
    assert main(["import", "runs/a", "starting", "--name", "one"]) == 2


def test_a_read_only_directory_is_imported_into_a_journal_dir(monkeypatch, capsys):
    def acquire(lease, original=DirectoryLease.acquire):
        if "D2_TRACKING_JOURNAL_DIR" not in os.environ:  # Permissions do not bind root.
            raise OSError(errno.EROFS, "Read-only file system")
        return original(lease)

    monkeypatch.setattr(DirectoryLease, "acquire", acquire)
    Output().start().finish().imported(code=2)
    assert (
        "(Read-only file system), and the run is kept there. Set D2_TRACKING_JOURNAL_DIR"
        in capsys.readouterr().err
    )
    monkeypatch.setenv("D2_TRACKING_JOURNAL_DIR", "journals")
    for _ in range(2):
        assert main(["import", "out"]) == 0
        Path("out/tracking-location.txt").unlink(missing_ok=True)  # It could not be written either.
    assert [run.status for run in Run.find("journals")] == ["completed"]


def test_an_import_needs_neither_torch_nor_detectron2():
    Output().start().finish()
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'detectron2', 'fvcore', 'omegaconf'])); "
        "from d2_tracking.cli import main; sys.exit(main(['import', 'out']))"
    )
    subprocess.run([sys.executable, "-c", code], check=True, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert Run.open("out").urls["tensorboard"]
