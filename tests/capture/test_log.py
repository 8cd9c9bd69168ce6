"""Which loggers' lines a run keeps."""

import logging
from contextlib import nullcontext

import pytest
from detectron2.utils.logger import setup_logger

from d2_tracking import TensorBoardWriter, track
from d2_tracking.capture.log import LogBuffer
from d2_tracking.journal import records
from tests.support.scripts import events, plain_loop


@pytest.fixture
def new_name(request):
    """The name of a logger that nobody has set up."""
    name = request.node.name
    yield name
    handlers = logging.getLogger(name).handlers
    assert not any(isinstance(handler, LogBuffer) for handler in handlers)
    handlers.clear()


def messages(text):
    return [line.partition(": ")[2] for line in text.splitlines()]


@pytest.mark.parametrize("by", ["writer", "track"])
@pytest.mark.parametrize("when", ["before", "after", "in training"])
def test_a_logger_of_setup_loggers_is_kept_from_its_first_line(new_name, in_process, by, when):
    def set_up(now):
        if now == when:
            setup_logger(name=new_name)

    def each_step(storage):
        if storage.iter == 25:
            set_up("in training")
            logging.getLogger(f"{new_name}.data.mapper").info("first")
            logging.getLogger("some_library").warning("theirs")

    factory = logging.getLogRecordFactory()
    set_up("before")
    with track() if by == "track" else nullcontext():
        writers = [TensorBoardWriter("out")] if by == "writer" else None
        set_up("after")
        assert logging.getLogRecordFactory() is factory
        plain_loop(writers=writers, each_step=each_step)
    for writer in writers or ():
        writer.close()
    kept = messages("\n".join(record.text for record in events(records.Log)))
    assert (kept.count("first"), kept.count("theirs")) == (1, 0)


def test_a_warning_of_a_logger_without_handlers_is_still_shown_once(monkeypatch, capsys):
    for logger in (logging.root, logging.getLogger("detectron2")):
        monkeypatch.setattr(logger, "handlers", [])
    buffers = [LogBuffer(), LogBuffer()]
    for log_buffer in buffers:
        log_buffer.attach()
    logging.getLogger("detectron2.tracking").warning("look")
    for log_buffer in buffers:
        log_buffer.detach()
        assert messages(log_buffer.take()) == ["look"]
    assert capsys.readouterr().err == "look\n"


def test_detectron2s_coloured_formatter_neither_hides_a_line_nor_has_it_shown_twice(monkeypatch, capsys):
    """It renames the records that it formats, and was set up before the buffer."""
    for logger in (logging.root, logging.getLogger("detectron2")):
        monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", logger.propagate)
    monkeypatch.setattr(logger, "level", logger.level)
    setup_logger.__wrapped__(color=True)
    (log_buffer := LogBuffer()).attach()
    logging.getLogger("detectron2.engine.hooks").info("training")
    logging.getLogger("detectron2.tracking").warning("look")
    log_buffer.detach()
    shown = capsys.readouterr()
    assert messages(log_buffer.take()) == ["training", "look"] and (shown.out + shown.err).count("look") == 1
