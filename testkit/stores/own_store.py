"""The package that docs/tutorials/own-store.md builds, taken from the page itself."""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import ModuleType

PAGE = Path(__file__).parents[2] / "docs/tutorials/own-store.md"
NAMED_BLOCK = re.compile(r"^`([\w.]+)`:\n\n```\w+\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def install(folder):
    """Write its files to folder/source and install it. Returns the environment that finds it."""
    source, target = Path(folder, "source"), Path(folder, "installed")
    source.mkdir(parents=True)
    for name, text in NAMED_BLOCK.findall(PAGE.read_text()):
        (source / name).write_text(text)
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", *offline]
    subprocess.run([*pip, "--target", target, source], check=True)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(target), os.getenv("PYTHONPATH")]))}


def load(name):
    """One of the page's files as a module, which the page's other files can then import."""
    module = sys.modules[name] = ModuleType(name)
    exec(dict(NAMED_BLOCK.findall(PAGE.read_text()))[f"{name}.py"], vars(module))
    return module
