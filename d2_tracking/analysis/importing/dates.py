"""Turning the log's stamps, which have no year and no time zone, into times."""

import time
from contextlib import suppress
from datetime import datetime, timedelta
from functools import lru_cache
from typing import TypeAlias

# What a log's clock shows, in seconds since the New Year before its first line. Every year has 366 days.
Stamp: TypeAlias = int

DAY = 24 * 3600
_YEAR = 366 * DAY
_NEW_YEAR = datetime(2000, 1, 1)  # Of a leap year.


@lru_cache(maxsize=16)
def parse_stamp(text: str) -> Stamp | None:
    """Read "MM/DD HH:MM:SS" as a time in the first year, if there is such a time."""
    with suppress(ValueError):
        return int((datetime.fromisoformat("2000-" + text.replace("/", "-")) - _NEW_YEAR).total_seconds())
    return None


def following(stamp: Stamp, earlier: Stamp) -> Stamp:
    """Put a stamp into the first year in which it follows another. Clocks may step back by up to a day."""
    return earlier - DAY + (stamp - earlier + DAY) % _YEAR


def time_of(stamp: Stamp, first_year: int) -> float:
    """Return a stamp's epoch seconds in this machine's time zone."""
    years, seconds = divmod(stamp, _YEAR)
    date = _NEW_YEAR + timedelta(seconds=seconds)
    return time.mktime((first_year + years, *date.timetuple()[1:6], 0, 0, -1))


def first_year_of(stamp: Stamp, moment: float) -> int:
    """Return the latest year in which a log can begin if a stamp is to be at most a day after a moment."""
    year = time.localtime(moment + DAY).tm_year - stamp // _YEAR
    return year - (time_of(stamp, year) > moment + DAY)
