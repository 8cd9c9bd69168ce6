"""An output directory and its runs. Imports need that too, so it lives in `journal/`."""

from ..journal.place import Place

__all__ = ["Place"]
