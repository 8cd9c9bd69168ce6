"""Build an old environment in .conda-old/, and install d2_tracking there with the README's own commands.

That needs a network, which the tests do without. They find the list of what was there before beside it.
"""

import os
import re
import shutil
import subprocess
import tempfile

from make_env import ROOT, create, digest, pip_inputs, run

PREFIX = ROOT / ".conda-old"
SPECIFICATION = ROOT / "tools" / "old-environment.yml"
STAMP = PREFIX / "install.stamp"


def install_commands():
    """The README's `pip list` line, and the `pip install` line that follows it."""
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    found = re.search(r"^pip list .*\npip install .*", readme, re.M)
    if not found:
        raise SystemExit("README.md has no `pip list` line that is followed by a `pip install` line.")
    return found[0]


def main():
    commands = install_commands()
    inputs = digest(f"{PREFIX}\n{SPECIFICATION.read_text(encoding='utf-8')}\n{pip_inputs()}\n{commands}")
    if STAMP.exists() and STAMP.read_text() == inputs:
        return
    STAMP.unlink(missing_ok=True)
    create(PREFIX, SPECIFICATION)
    activated = {"PATH": f"{PREFIX / 'bin'}{os.pathsep}{os.environ['PATH']}", "PYTHONNOUSERSITE": "1"}
    run("sh", "-c", 'pip list --format=freeze > "$0"', PREFIX / "before.txt", **activated)
    with tempfile.TemporaryDirectory() as source:  # pip leaves its build folders in the one that it installs.
        shutil.copytree(ROOT / "d2_tracking", f"{source}/d2_tracking")
        for name in ("pyproject.toml", "README.md"):
            shutil.copy(ROOT / name, source)
        run("sh", "-ec", f'cd "$0"\n{commands}', source, **activated)
    STAMP.write_text(inputs)


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError:
        raise SystemExit("Building .conda-old/ failed; the cause is above.") from None
