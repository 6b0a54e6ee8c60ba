"""`vllm serve` on a release of vllm-ascend, with no NPU.

For example:

    with AscendRig(folder, "0.35.0rc1") as rig:
        engine = rig.engine(models.model("gqa"), rig.pool())
        print(engine.complete(prompt(300)), engine.what_runs())
"""

import functools
import json

from testkit.ascend.environment import environment
from testkit.engines import Forked, ForkServer
from testkit.rig import PoolEngine, Rig
from vllm_kvpool.cli.engines import servers

STEP_TOKENS = 256


def additional_config(**settings):
    """The flag, with the passes off that fuse kernels: they trace some that have no reference."""
    passes = dict.fromkeys(["fuse_norm_quant", "fuse_qknorm_rope", "fuse_muls_add"], False)
    return f"--additional-config={json.dumps({'ascend_compilation_config': passes, **settings})}"


# Graphs, async scheduling and all else that is not named here are as the release has them.
FLAGS = [
    "--dtype=float16",
    "--max-model-len=2048",
    f"--max-num-batched-tokens={STEP_TOKENS}",
    "--max-num-seqs=2",  # which also keeps the graphs few
    "--kv-cache-memory-bytes=67108864",
    "--enable-prompt-tokens-details",
    "--worker-extension-cls=testkit.ascend.probe.Probe",
    additional_config(),
]


@functools.cache
def fork_server(release):
    return ForkServer("testkit.ascend.preloaded", servers.ENV | environment(release))


class AscendEngine(PoolEngine):
    """It has no `plain` engine to compare with. checks.py compares its answers instead."""

    def __init__(self, release, model, *flags, log, kv=None, env=None):
        self.release = release
        env = servers.ENV | environment(release) | {"VLLM_SERVER_DEV_MODE": "1"} | (env or {})
        # Not through the classes in between, which add the flags of vLLM's CPU engine.
        servers.Engine.__init__(self, model, *FLAGS, *flags, log=log, kv=kv, env=env)

    def _launch(self, argv, env):
        return Forked(argv, env, self.log, server=fork_server(self.release))

    def forget(self):
        """Also wipes the KV cache, or a load might land in the very blocks that held its prompt."""
        self.settle()
        self.post("/reset_prefix_cache")  # vLLM 0.23 does not say whether it could
        self.on_workers("wipe_kv")

    def on_workers(self, method, *args):
        """Each worker's result of a method of `Probe`. Arguments arrive as strings."""
        body = {"method": method, "args": [str(arg) for arg in args]}
        return self.post("/collective_rpc", body)["results"]

    def what_runs(self):
        return self.on_workers("what_runs")


class AscendRig(Rig):
    """Starts pools, and engines of one release, in one folder, and stops them at its end."""

    def __init__(self, folder, release):
        super().__init__(folder)
        self.release = release

    def engine(self, model, pool, *flags, role="kv_both", env=None, **options):
        kv = servers.connector(role, **pool.options, **options)
        log = self.path("engine.log")
        env = pool.env | (env or {})
        engine = AscendEngine(self.release, model, *flags, log=log, kv=kv, env=env)
        self.enter_context(engine).wait()
        return engine
