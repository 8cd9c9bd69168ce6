"""Checking that the installed SDK has the names that we use and that it does not promise to keep."""

import pkgutil
import sys

from ..base import Unavailable

_TESTED = "2.1.12"


class MissingName(Unavailable):
    """The SDK has dropped or moved a private name."""

    def __init__(self, name: str) -> None:
        version = getattr(sys.modules.get("clearml"), "__version__", "of an unknown version")
        super().__init__(
            f"clearml {version} has no {name.replace(':', '.')}, a private name that d2_tracking uses. "
            f"Upgrade d2_tracking, or run `pip install 'clearml<={_TESTED}'`"
        )


def require(*names: str) -> None:
    """Import names that are written as `module:attribute.attribute`, and raise `MissingName` for a gap."""
    for name in names:
        try:
            pkgutil.resolve_name(name)
        except (AttributeError, ImportError) as error:
            # An SDK that is absent, or that lacks a dependency, is another matter.
            if isinstance(error, ImportError) and not (error.name or "").startswith("clearml."):
                raise
            raise MissingName(name) from None
