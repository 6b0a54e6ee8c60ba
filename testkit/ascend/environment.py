"""The environment in which Python finds a release of vllm-ascend, and stand-ins for its NPU."""

import functools
import hashlib
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from testkit.engines import CHECKOUT
from testkit.hosts import releases
from testkit.npu import mock_npu

# What vllm-ascend imports and the CPU engine lacks. They stay out of the other tests' sight.
PACKAGES = ["scipy==1.17.1"]
# `import torch` calls this, as it does the real torch_npu's.
_ENTRY_POINT = "[torch.backends]\ntorch_npu = testkit.ascend.standins.install:install\n"


@functools.cache
def environment(release):
    """Variables under which a plain `vllm serve` runs on `release`. Installs what is missing."""
    host, own = releases.install(release), _own_folder(release)
    _pass_for("torchvision", host, own)
    (_pass_for("torch-npu", host, own) / "entry_points.txt").write_text(_ENTRY_POINT)
    return {
        "PYTHONPATH": ":".join(map(str, [host, _packages(), own, CHECKOUT])),
        "LD_LIBRARY_PATH": str(own),
        "HOME": str(own),  # where the host leaves logs and settings
        "TRITON_INTERPRET": "1",
        # vllm-ascend 0.23 has such an operator. torch only warns of it, unless CI is set.
        "TORCHINDUCTOR_ERROR_ON_CUSTOM_OP_ALIASING": "0",
        "VLLM_DISABLE_COMPILE_CACHE": "1",  # its keys know nothing of the references
    }


def _packages():
    recipe = hashlib.sha256(" ".join(PACKAGES).encode()).hexdigest()[:8]
    folder = Path(sys.prefix, "host-packages", recipe)
    if not folder.exists():
        print(f"Installing {', '.join(PACKAGES)}", flush=True)
        folder.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as work:
            draft = Path(work, recipe)
            pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", "install"]
            subprocess.run(
                [*pip, "--no-deps", "--no-compile", f"--target={draft}", *PACKAGES], check=True
            )
            if not folder.exists():  # another test process may have been quicker
                draft.rename(folder)
    return folder


@functools.cache
def _scratch():
    return tempfile.TemporaryDirectory(prefix="kvpool-ascend-")


def _own_folder(release):
    """A new folder, in which the mock driver has the name of CANN's."""
    folder = Path(_scratch().name, release)
    folder.mkdir()
    (folder / "libacl_rt.so").symlink_to(mock_npu.library(old_cann=False))
    return folder


def _pass_for(name, host, folder):
    """Let the distribution seem installed, at the version that the host requires."""
    (metadata,) = host.glob("vllm_ascend-*.dist-info/METADATA")
    version = re.search(rf"Requires-Dist: {name}==(\S+)", metadata.read_text())[1]
    info = folder / f"{name.replace('-', '_')}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    return info
