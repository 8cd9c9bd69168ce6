"""The HParams tab, which compares and filters runs: the config, and where the latest attempt ran."""

from typing import Any

from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import metadata
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

from ...journal.records import Config, Origin
from .. import display

SERIES = metadata.SESSION_START_INFO_TAG, "tensor"
_ENVIRONMENT = "run_environment."
_LONGEST = 500


def updated(earlier: Any | None, record: Config | Origin) -> Any | None:
    """Return the run's summary value with the record's part replaced, or None if that changes nothing."""
    before = HParamsPluginData.FromString(earlier.metadata.plugin_data.content if earlier else b"")
    data = HParamsPluginData()
    data.CopyFrom(before)
    session, is_origin = data.session_start_info, isinstance(record, Origin)
    for name in list(session.hparams):
        if name.startswith(_ENVIRONMENT) == is_origin:
            del session.hparams[name]
    if isinstance(record, Origin):
        values: dict[str, Any] = {_ENVIRONMENT + name: text for name, text in record.environment.items()}
    else:
        values = record.parameters
    for name, value in values.items():
        if isinstance(value, bool):
            session.hparams[name].bool_value = value
        elif isinstance(value, int | float):
            session.hparams[name].number_value = value
        else:
            session.hparams[name].string_value = display.shortened(str(value), _LONGEST)
    if dict(session.hparams) == dict(before.session_start_info.hparams):
        return None
    session.start_time_secs = session.start_time_secs or record.time
    described = metadata.create_summary_metadata(data)
    return Summary.Value(tag=SERIES[0], tensor=metadata.NULL_TENSOR, metadata=described)
