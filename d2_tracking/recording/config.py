"""A live job's config, and the records that describe it."""

from collections.abc import Iterator
from contextlib import suppress

from ..analysis.redacted_config import RedactedConfig, flatten
from ..compat import configs
from ..journal.records import Cell, Config, Record, Table


class ConfigSnapshot(RedactedConfig):
    """A yacs config or a LazyConfig as it was at one moment, with its secrets removed."""

    def __init__(self, cfg: configs.Config) -> None:
        tree = configs.plain(cfg)
        # A LazyConfig's script hands the built model to the optimizer so. That is no setting.
        with suppress(KeyError, TypeError):
            if tree["optimizer"]["params"]["model"][:1] == "<":
                del tree["optimizer"]["params"]["model"]
        super().__init__(tree)
        self._has_defaults = configs.is_yacs(cfg)

    def records(self, iteration: int) -> Iterator[Record]:
        yield Config(text=self.text, parameters=self.parameters)
        if self._has_defaults:
            defaults = dict(flatten(configs.yacs_defaults()))
            rows: list[list[Cell]] = [
                [key, str(defaults[key]) if key in defaults else None, str(value)]
                for key, value in sorted(self.parameters.items())
                if key not in defaults or defaults[key] != value
            ]
            name = "config/changes from defaults"
            yield Table(iteration=iteration, name=name, columns=["key", "default", "value"], rows=rows)
