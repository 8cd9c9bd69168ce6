from d2_tracking import Run
from d2_tracking.delivery.status import survey
from d2_tracking.journal.appender import Appender
from d2_tracking.journal.folder import RunFolder
from d2_tracking.journal.records import End, Log, Scalars, Start


def blocked_folder(tmp_path):
    """Nothing can be created under a file, whoever we are."""
    (tmp_path / "journal").touch()
    return RunFolder.new(tmp_path / "journal")


def test_the_backlog_is_bounded_favours_scalars_and_counts_its_losses(tmp_path, monkeypatch):
    monkeypatch.setattr("d2_tracking.journal.appender.BACKLOG_BYTES", 4000)
    folder = blocked_folder(tmp_path)
    appender = Appender(folder, Start())
    for at in range(100):
        appender.append(Log(iteration=at, text="x" * 500), Scalars(iteration=at, values={"a": 1, "b": 2}))
    assert appender.error and appender.path is None

    (tmp_path / "journal").unlink()
    appender.flush()
    assert appender.close(End(status="completed")) == 0

    kept = [at for at, _ in Run.open(folder.path).metrics()["a"]]
    assert 20 < len(kept) < 40 and kept == list(range(len(kept)))
    assert survey(folder)[1] == {
        "scalars: the disk was full": 2 * (100 - len(kept)),
        "log: the disk was full": 98,
    }


def test_what_the_disk_never_took_is_counted(tmp_path):
    appender = Appender(blocked_folder(tmp_path), Start())
    appender.append(Scalars(iteration=0, values={"a": 1}))
    assert appender.close(End(status="completed")) == 3


def test_each_appender_gets_a_file_of_its_own(tmp_path):
    folder = RunFolder.new(tmp_path)
    first, second = Appender(folder, Start()), Appender(folder, Start(role="evaluation"))
    second.append(Scalars(iteration=5, values={"a": 2}))
    first.append(Scalars(iteration=1, values={"a": 1}))
    assert first.path != second.path
    assert Run.open(tmp_path).metrics() == {"a": [(1, 1), (5, 2)]}
