"""Create a conda environment without conda: rattler_create.py ENVIRONMENT_YML PREFIX."""

import asyncio
import sys
from pathlib import Path

import rattler
import yaml


async def create(specification, prefix):
    wanted = yaml.safe_load(Path(specification).read_text(encoding="utf-8"))
    # Detected drivers decide between CUDA and CPU builds, as with conda.
    machine = rattler.VirtualPackage.detect()
    packages = await rattler.solve(wanted["channels"], wanted["dependencies"], virtual_packages=machine)
    await rattler.install(packages, prefix, show_progress=sys.stderr.isatty())


if __name__ == "__main__":
    asyncio.run(create(*sys.argv[1:]))
