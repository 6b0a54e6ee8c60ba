"""The packages that exist only beside an NPU. Any name in them imports, and raises if called.

vllm-ascend imports hundreds of such names, and a tiny model calls few. Those few are filled in
with `provide`. So no kernel is ever skipped in silence.
"""

import collections
import importlib
import importlib.abc
import importlib.machinery
import sys
import types

import torch

EXTENSION = "vllm_ascend.vllm_ascend_C"  # the host's own compiled kernels
PACKAGES = [
    EXTENSION,
    "acl",
    "fla_npu",
    "npugraph_ex",
    "torch_npu",
    "torchvision",  # its builds do not import beside the CPU's torch, and no model here has eyes
    "triton.language.extra.cann",
]
_provided = collections.defaultdict(dict)  # by module


class NoStandIn(NotImplementedError):
    """The host called a kernel or a function of the driver that nothing here stands in for."""


class Absent:
    """A function, class or namespace that has no stand-in."""

    def __init__(self, name):
        self.__name__ = name

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Absent(f"{self.__name__}.{name}")

    def __call__(self, *args, **kwargs):
        shown = [*map(_show, args), *(f"{name}={_show(value)}" for name, value in kwargs.items())]
        raise NoStandIn(
            f"{self.__name__}({', '.join(shown)}) has no stand-in. Write one in testkit/ascend"
        )

    def __mro_entries__(self, _bases):  # as a base class
        return ()

    def __or__(self, _other):  # in an annotation
        return object

    __ror__ = __or__


class _Module(types.ModuleType):
    __getattr__ = Absent.__getattr__


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path=None, target=None):
        if any(f"{name}.".startswith(f"{package}.") for package in PACKAGES):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return _Module(spec.name)

    def exec_module(self, module):
        vars(module).update(_provided[module.__name__])


def install():
    sys.meta_path.insert(0, _Importer())


def provide(module, **names):
    """Give these names of an absent module their stand-ins."""
    _provided[module].update(names)
    if module != EXTENSION:  # whose package must not be imported while torch still is
        vars(importlib.import_module(module)).update(names)


def do_nothing(*_args, **_kwargs):
    """For a call whose work a CPU does not need."""


def _show(value):
    if isinstance(value, torch.Tensor):
        return f"<{value.dtype} {list(value.shape)}>"
    return repr(value)[:60]
