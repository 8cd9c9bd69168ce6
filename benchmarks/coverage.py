"""How often the intervals of `compare` hold the true difference, on simulated test sets and seeds."""

from tests.support.simulated import World, coverage

from . import report
from .lab import Lab

_TARGET = 93.5
_FEWEST_INTERVALS = 200  # A class's coverage is not told from fewer.
_ALIKE = {"skills": (1, 1), "noise": 0, "shares": (1,), "crowding": 0}

WORLDS = {
    "10 images": World(10, shares=(1, 0.9)),
    "20 images": World(20),
    "50 images": World(50),
    "200 images": World(200),
    "25 crowded images": World(25, crowding=8),
    "A class in about 12 of 60 images": World(60, shares=(0.8, 0.2), crowding=0),
    "A class in about 2 of 100 images": World(100, shares=(0.8, 0.02), crowding=0, noise=1),
    "20 classes in about 2 images each": World(50, shares=(0.04,) * 20, crowding=0, skills=(-1.5, -0.5)),
    "Nearly equal models": World(60, skills=(1, 1.03), noise=0.02),
    "Equal, but one fails on 5 % of the images": World(100, lapses=0.05, **_ALIKE),
    "Equal, but one fails on 20 % of the images": World(100, lapses=0.2, **_ALIKE),
    "Close, and one fails on 4 % of the images": World(100, skills=(2, 2), noise=0.15, lapses=0.04),
    "Very different models": World(40, skills=(-1, 2.5)),
    "High AP": World(40, skills=(2.5, 3.5)),
    "Low AP": World(40, skills=(-2, -1.3)),
    "The best of 20 evaluations against one": World(100, skills=(1, 1), choices=20),
    "2 seeds each": World(50, seeds=(2, 2), spreads=(0.2, 0.2)),
    "3 seeds each": World(50, seeds=(3, 3), spreads=(0.2, 0.2)),
    "3 seeds each, which matter little": World(50, skills=(0, 1), noise=0.1, seeds=(3, 3)),
    "2 wide seeds against 5 close ones": World(50, noise=0.1, seeds=(2, 5), spreads=(0.6, 0.02)),
    "3 wide seeds against 2 close ones": World(50, noise=0.1, seeds=(3, 2), spreads=(0.6, 0.02)),
    "Seeds alone, 2 each": World(seeds=(2, 2), spreads=(0.2, 0.2), keeps_matches=False),
    "Seeds alone, 3 each": World(seeds=(3, 3), spreads=(0.2, 0.2), keeps_matches=False),
    "Seeds alone, 2 wide against 6 close": World(
        noise=0.1, seeds=(2, 6), spreads=(0.6, 0), keeps_matches=False
    ),
    "Seeds alone, 3 wide against 3 close": World(
        noise=0.1, seeds=(3, 3), spreads=(0.6, 0), keeps_matches=False
    ),
}


def measure(lab: Lab) -> list[str]:
    trials = lab.size(2000)
    rows = []
    for name, world in WORLDS.items():
        repeats = 1 if world.keeps_matches else 3  # Without resamples, a trial is quick.
        rows.append(_row(name, world, repeats * trials))
    head = "Case", "Trials", "AP", "The class that is covered least", f"At least {_TARGET} %"
    return [report.table(head, rows)]


def _row(name: str, world: World, trials: int) -> report.Row:
    given, held = coverage(world, trials)
    whole = 100 * held[0] / given[0]
    classes = [
        100 * hits / count
        for hits, count in zip(held[1:], given[1:], strict=True)
        if count >= _FEWEST_INTERVALS
    ]
    worst = f"{min(classes):.1f} %" if classes else "no interval"
    return name, f"{trials:,}", f"{whole:.1f} %", worst, report.verdict(min([whole, *classes]) >= _TARGET)
