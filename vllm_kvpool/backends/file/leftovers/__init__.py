"""What a folder keeps of KV that no key names."""

from vllm_kvpool.backends.file.leftovers.strays import Strays
from vllm_kvpool.backends.file.leftovers.trash import describe_trash

__all__ = ["Strays", "describe_trash"]
