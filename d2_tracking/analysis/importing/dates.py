"""Finding the year and the time zone, which detectron2's log leaves out."""

import calendar
import time
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import lru_cache
from typing import TypeAlias

# What a log's clock shows, in seconds since the New Year before its first line. Every year has 366 days.
Stamp: TypeAlias = int

DAY = 24 * 3600
YEAR = 366 * DAY
WIDEST_ZONE = 14 * 3600
_NEW_YEAR = datetime(2000, 1, 1)  # Of a leap year.
_ZONE_STEP = 15 * 60
_WRITE_SECONDS = 5  # Between a line's stamp and the file's time, which may be a file server's.
_WRITER_SECONDS = 180  # Between the start of training and the opening of TensorBoard's event file.


@lru_cache(maxsize=16)
def parse_stamp(text: str) -> Stamp:
    """Read "MM/DD HH:MM:SS" as a time in the first year. Raise `ValueError` if there is no such time."""
    month, day, hour, minute, second = (int(text[at : at + 2]) for at in range(0, 14, 3))
    return int((datetime(_NEW_YEAR.year, month, day, hour, minute, second) - _NEW_YEAR).total_seconds())


def following(stamp: Stamp, earlier: Stamp) -> Stamp:
    """Put a stamp into the first year in which it follows another. Clocks may step back by up to a day."""
    return earlier - DAY + (stamp - earlier + DAY) % YEAR


@dataclass(frozen=True)
class Calendar:
    """Turns one log's stamps into epoch seconds."""

    first_year: int
    zone: int | None  # Seconds east of UTC. None is this machine's zone, with its summer time.
    is_guessed: bool = False

    @classmethod
    def find(cls, last: Stamp, modified: float, started: Stamp | None, opened: float | None) -> "Calendar":
        """Work it out from two moments that are known both ways.

        The `last` line was written when the file was `modified`, unless it is a copy. The latest training
        `started` about when TensorBoard `opened` its event file, whose name keeps that time in a copy too.
        """
        found = cls._fitting(last, modified, _WRITE_SECONDS)
        if started is not None and opened is not None:
            by_writer = cls._fitting(started, opened, _WRITER_SECONDS)
            return found or by_writer or cls._guess(started, opened + DAY)
        return found or cls._guess(last, modified)

    def time_of(self, stamp: Stamp) -> float:
        years, seconds = divmod(stamp, YEAR)
        fields = (self.first_year + years, *(_NEW_YEAR + timedelta(seconds=seconds)).timetuple()[1:6])
        if self.zone is None:
            return time.mktime((*fields, 0, 0, -1))
        return float(calendar.timegm(fields) - self.zone)

    @classmethod
    def _fitting(cls, stamp: Stamp, moment: float, tolerance: float) -> "Calendar | None":
        year = time.gmtime(moment).tm_year - stamp // YEAR
        for first_year in (year, year - 1, year + 1):
            ahead = cls(first_year, 0).time_of(stamp) - moment
            zone = round(ahead / _ZONE_STEP) * _ZONE_STEP
            if abs(zone) <= WIDEST_ZONE and abs(ahead - zone) <= tolerance:
                return cls(first_year, None if zone == time.localtime(moment).tm_gmtoff else zone)
        return None

    @classmethod
    def _guess(cls, stamp: Stamp, latest: float) -> "Calendar":
        """Take this machine's zone, and the last year in which the stamp is not after `latest`."""
        year = time.gmtime(latest + WIDEST_ZONE).tm_year - stamp // YEAR
        guess = cls(year, None, is_guessed=True)
        return guess if guess.time_of(stamp) <= latest + WIDEST_ZONE else cls(year - 1, None, is_guessed=True)
