"""Mooncake Store: memory that the engines lend, indexed by a master."""

from vllm_kvpool.backends.mooncake.backend import MooncakeBackend

__all__ = ["MooncakeBackend"]
