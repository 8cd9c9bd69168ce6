"""Build an old environment in .conda-old/, and install d2_tracking there with the README's own command.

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


def main():
    command = re.search(r"^pip install \..*", (ROOT / "README.md").read_text(encoding="utf-8"), re.M)[0]
    inputs = digest(f"{PREFIX}\n{SPECIFICATION.read_text(encoding='utf-8')}\n{pip_inputs()}\n{command}")
    if STAMP.exists() and STAMP.read_text() == inputs:
        return
    STAMP.unlink(missing_ok=True)
    create(PREFIX, SPECIFICATION)
    activated = {"PATH": f"{PREFIX / 'bin'}{os.pathsep}{os.environ['PATH']}", "PYTHONNOUSERSITE": "1"}
    run("bash", "-c", 'pip list --format=freeze > "$0"', PREFIX / "before.txt", **activated)
    with tempfile.TemporaryDirectory() as source:  # pip leaves its build folders in the one that it installs.
        shutil.copytree(ROOT / "d2_tracking", f"{source}/d2_tracking")
        for name in ("pyproject.toml", "README.md"):
            shutil.copy(ROOT / name, source)
        run("bash", "-c", f'cd "$0" && {command}', source, **activated)
    STAMP.write_text(inputs)


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError:
        raise SystemExit("Building .conda-old/ failed; the cause is above.") from None
