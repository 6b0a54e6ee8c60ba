"""Small but real KV caches of each model family, for a process on vllm-ascend 0.35.

`FAMILIES` maps a name to a `Family`. Asking for it boots the host, so that pytest can collect this
package in any process.
"""

HOST = "0.35.0rc1"


def __getattr__(name):
    if name == "FAMILIES":
        from testkit.families.catalogue import FAMILIES

        return FAMILIES
    raise AttributeError(name)
