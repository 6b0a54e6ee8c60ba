"""Puts one build of the copy engine to work, and reports what happened for test_copy.py to judge.

Usage: python copy_probe.py FOLDER_OF_THE_MODULE WORK.pickle REPORT.pickle
It needs only the standard library, so it also runs under sanitizers and on an emulated CPU.
"""

import array
import ctypes
import importlib.machinery
import importlib.util
import pickle
import sys
from pathlib import Path

libc = ctypes.CDLL(None)
libc.free.argtypes = [ctypes.c_void_p]
CANARY = b"\xa5"


class Memory:
    """A copy of `data` that starts `offset` bytes into a cache line.

    Canaries lie before it, and after it unless the sanitizer's own red zone does.
    """

    def __init__(self, data, offset):
        after = 0 if hasattr(libc, "__asan_init") else 64
        self.margins = CANARY * (64 + offset), CANARY * after
        whole = data.join(self.margins)
        self.base = ctypes.c_void_p()
        assert libc.posix_memalign(ctypes.byref(self.base), 64, ctypes.c_size_t(len(whole))) == 0
        self.whole = memoryview((ctypes.c_char * len(whole)).from_address(self.base.value)).cast(
            "B"
        )
        self.whole[:] = whole
        self.address = self.base.value + 64 + offset
        self.view = self.whole[64 + offset :][: len(data)]

    def take(self):
        data = bytes(self.view)
        assert self.whole == data.join(self.margins), "a canary was overwritten"
        libc.free(self.base)
        return data


def run_case(engine, case):
    def fresh():
        kv = Memory(case["kv"], case["offset"])
        objects = [
            [engine.Region(kv.address + start, *rest) for start, *rest in regions]
            for regions in case["objects"]
        ]
        return kv, engine.CopyPlan(objects, case["num_blocks"])

    blocks, tokens = case["blocks"], case["tokens"]
    report = {}
    for call in "gather", "scatter":
        kv, plan = fresh()
        buffers = [
            None if data is None else Memory(data, case["offset"]) for data in case["buffers"]
        ]
        views = [buffer and buffer.view for buffer in buffers]
        sums = getattr(plan, call)(blocks, tokens, views, case["seeds"])
        report[call] = sums, [buffer and buffer.take() for buffer in buffers], kv.take()

    kv, plan = fresh()
    report["sizes"] = [size for count in tokens for size in plan.sizes(count)]
    report["runs"] = [
        [(address - kv.address, size) for address, size in runs]
        for block, count in zip(blocks, tokens, strict=True)
        for runs in plan.runs(block, count)
    ]
    plan.zero(blocks)
    report["zero"] = kv.take()
    return report


def run_checksum(engine, data, offset, seed):
    memory = Memory(data, offset)
    result = engine.checksum(memory.view, seed)
    memory.take()
    return result


def attempt(engine, expression):
    """The expression's value or its error, and whether it left `plan`'s memory and `out` alone."""
    kv, out = Memory(b"k" * 64, 0), Memory(b"o" * 16, 0)
    region = engine.Region(kv.address, 64, 32, [(4, 8), (4, 1)], 0)
    victim = [1, 2, 3]

    class Shrinks:
        def __index__(self):
            victim.clear()
            return 7

    victim.insert(1, Shrinks())
    names = {"plan": engine.CopyPlan([[region]], 2), "out": out.view, "shrinking": victim}
    try:
        result = eval(expression, {**vars(engine), **names, "array": array.array})
    except (ValueError, TypeError) as error:
        result = f"{type(error).__name__}: {error}"
    return result, (kv.take(), out.take()) == (b"k" * 64, b"o" * 16)


def main(folder, work_path, report_path):
    spec = importlib.machinery.PathFinder.find_spec("_copy", [folder])
    engine = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(engine)
    work = pickle.loads(Path(work_path).read_bytes())
    report = {"default": engine.kernel(), "cases": {}, "checksums": {}}
    report["expressions"] = {text: attempt(engine, text) for text in work["expressions"]}
    for name in engine._kernels():
        engine._use_kernel(name)
        report["cases"][engine.kernel()] = [run_case(engine, case) for case in work["cases"]]
        report["checksums"][name] = [run_checksum(engine, *args) for args in work["checksums"]]
    Path(report_path).write_bytes(pickle.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
