"""Translates the settings of UCM, the Unified Cache Management project, into the pool's options.

docs/options.md lists them. The plugin claims the names of UCM's connectors.

top_level.py    `translate`, and the names at the top level
file.py         reads UCM's YAML file
store.py        a store's stages, as backends
servers.py      the stages on Mooncake and Yuanrong, in place of those backends' files
kinds.py        the kinds of value that stages share
methods.py      the sparse methods
translation.py  the result
"""

from vllm_kvpool.settings.ucm.top_level import HONOURED, NO_EFFECT, REFUSED, translate
from vllm_kvpool.settings.ucm.translation import Translation

__all__ = ["HONOURED", "NO_EFFECT", "REFUSED", "Translation", "translate"]
