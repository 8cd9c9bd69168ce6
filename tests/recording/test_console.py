"""Which loggers' lines a run keeps."""

import io
import logging
import sys

import pytest
from detectron2.utils.logger import setup_logger

from d2_tracking.recording.console import Console


@pytest.fixture
def console(monkeypatch):
    factory, known = logging.getLogRecordFactory(), set(logging.root.manager.loggerDict)
    (console := Console()).attach()
    yield console
    console.detach()
    assert logging.getLogRecordFactory() is factory
    for name in set(logging.root.manager.loggerDict) - known:
        logger = logging.getLogger(name)
        assert console not in logger.handlers
        logger.handlers.clear()


def messages(console):
    return [line.partition(": ")[2] for line in console.take().splitlines()]


def from_a_library(name, level, text):
    logger = logging.getLogger(name)
    logger.handle(logger.makeRecord(name, level, "/env/site-packages/some/module.py", 1, text, (), None))


@pytest.mark.parametrize("has_file", [False, True])
def test_a_project_that_sets_its_logger_up_later_is_kept_from_its_first_line(console, tmp_path, has_file):
    name = f"former{has_file}"
    setup_logger(str(tmp_path) if has_file else None, name=name)
    from_a_library(f"{name}.data.mapper", logging.INFO, "first")  # The project may be installed.
    logging.getLogger(name).info("second")
    assert messages(console) == ["first", "second"]


def test_the_scripts_own_lines_are_kept_if_shown_and_a_librarys_are_not(console, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging.root, "level", logging.root.level)
    logging.basicConfig(stream=sys.stdout, level=logging.INFO)
    logging.getLogger("my_project.data").info("mine")
    logging.getLogger("my_project.data").debug("not shown")
    from_a_library("urllib9", logging.WARNING, "theirs")
    private = logging.getLogger("my_audit")
    private.propagate = False
    private.addHandler(logging.StreamHandler(io.StringIO()))
    private.warning("for another reader")
    assert messages(console) == ["mine"]


def test_a_warning_of_a_logger_without_handlers_is_still_shown_once(console, monkeypatch, capsys):
    monkeypatch.setattr(logging.root, "handlers", [])
    logging.getLogger("my_plain").warning("look")
    assert messages(console) == ["look"] and capsys.readouterr().err == "look\n"


def test_detectron2s_coloured_formatter_neither_hides_a_line_nor_has_it_shown_twice(monkeypatch, capsys):
    """It renames the records that it formats, and was set up before the console."""
    for logger in (logging.root, logging.getLogger("detectron2")):
        monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", logger.propagate)
    monkeypatch.setattr(logger, "level", logger.level)
    setup_logger.__wrapped__(color=True)
    (console := Console()).attach()
    from_a_library("detectron2.engine.hooks", logging.INFO, "training")
    logging.getLogger("detectron2.tracking").warning("look")
    console.detach()
    shown = capsys.readouterr()
    assert messages(console) == ["training", "look"] and (shown.out + shown.err).count("look") == 1
