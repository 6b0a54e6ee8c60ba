"""Runs a tutorial's commands, word for word, on hosts that are network namespaces.

The pages' ports and addresses exist only there. The model that they name is a link to a tiny one.
"""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from testkit.engines import CHECKOUT, entering, launch
from testkit.rig import SMALL_CACHE, eventually
from vllm_kvpool.cli.engines import servers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK = re.compile(r"^```sh\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.MULTILINE | re.DOTALL)
# Notes down how the shell called `vllm`, so that the engine can come from the fork server.
RECORD_VLLM = """vllm() { printf '%s\\0' "$@" >"$CALL.argv"; env -0 >"$CALL.env"; }\n"""
SMALL = ["--enforce-eager", "--max-model-len=4096", "--gpu-memory-utilization=0.1", SMALL_CACHE]
SMALL += servers.CPU_FLAGS


class Terminal(servers.Server):
    """A command that runs until it is stopped."""

    clean_up_s = 0  # forked engines use the tests' resource tracker

    def __init__(self, argv, env, log, vllm_beside=None):
        self.beside = vllm_beside
        super().__init__(argv, "", "", log, env)

    def _launch(self, argv, env):
        if self.beside:
            return launch(argv, env, self.log, self.beside)
        return super()._launch(argv, env)

    def stop(self):
        self.send(signal.SIGTERM)  # as Ctrl-C does, this reaches the shell's children too
        super().stop()


class Host:
    """A home folder and a network of its own. With `peer`, a cable joins it to that host."""

    def __init__(self, rig, model, peer=None):
        self.rig, self.home = rig, rig.path("home")
        (self.home / MODEL).parent.mkdir(parents=True)
        (self.home / MODEL).symlink_to(model)
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin:/sbin"
        self.env = servers.ENV | {"HOME": str(self.home), "PATH": path, "no_proxy": "*"}
        create = [*entering(peer.pid), "unshare"] if peer else ["unshare", "--map-root-user"]
        argv = [*create, "--net", "sh", "-c", "echo && exec cat"]
        holder = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.pid = rig.enter_context(holder).pid
        assert holder.stdout.readline(), "these tests need user and network namespaces"
        self.run("ip link set lo up")
        if peer:
            peer.run(f"ip link add name eth0 type veth peer name eth0 netns {self.pid}")
            for number, host in enumerate((peer, self), 1):
                host.run(f"ip address add 10.0.0.{number}/24 dev eth0; ip link set eth0 up")

    def run(self, script, check=True, **env):
        argv, env = self._shell(script), os.environ | self.env | env
        done = subprocess.run(argv, env=env, capture_output=True, text=True, check=False)
        assert not check or done.returncode == 0, script + done.stdout + done.stderr
        return done

    def serve(self, script, port):
        """Run a script in a terminal of its own, and return once it listens on `port`."""
        log = self.home / self.rig.path("terminal.log").name
        if "vllm serve" in script:
            self.run(RECORD_VLLM + script, CALL=str(log))
            argv, env = (
                Path(f"{log}.{part}").read_text().split("\0")[:-1] for part in ("argv", "env")
            )
            argv = [sys.executable, "-m", "vllm.entrypoints.cli.main", *argv, *SMALL]
            terminal = Terminal(argv, dict(line.split("=", 1) for line in env), log, self.pid)
        else:
            terminal = Terminal(self._shell(script), self.env, log)
        self.rig.enter_context(terminal)

        def listening():
            assert terminal.process.poll() is None, terminal.tail()
            return self.run(f"ss --listening --tcp --no-header sport = {port}").stdout

        eventually(listening, f"port {port} is open")
        return terminal

    def _shell(self, script):
        return [*entering(self.pid), "bash", "-euo", "pipefail", "-c", f"cd\n{script}"]


class Page:
    """A tutorial's `sh` blocks, in order. A `text` block right after one is part of its output."""

    def __init__(self, name):
        blocks = BLOCK.findall((CHECKOUT / "docs/tutorials" / name).read_text())
        self.blocks = [block for block in blocks if not block[0].startswith("# Ascend only")]

    def serve(self, host, port):
        return host.serve(self.blocks.pop(0)[0], port)

    def run(self, *hosts):
        script, shown = self.blocks.pop(0)
        for host in hosts:
            output = host.run(script).stdout
            assert shown.strip() in output
        return output
