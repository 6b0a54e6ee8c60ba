"""Changes a module once somebody imports it.

The stand-ins are installed while torch is still being imported, which is too early to import
vllm-ascend or Mooncake. Both read settings as they load.
"""

import importlib.abc
import importlib.machinery
import sys


class _Patcher(importlib.abc.MetaPathFinder):
    def __init__(self, name, patch):
        self._name, self._patch = name, patch

    def find_spec(self, name, path=None, target=None):
        if name != self._name or not (spec := importlib.machinery.PathFinder.find_spec(name, path)):
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            self._patch(module)

        spec.loader.exec_module = execute_and_patch
        return spec


def after_import(name, patch):
    """Call `patch(module)` before any importer sees the module."""
    sys.meta_path.insert(0, _Patcher(name, patch))
