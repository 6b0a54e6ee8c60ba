"""The copy engine against torch indexing and a CRC written from the definition.

Most tests judge three builds, each on every kernel that it can run: the installed module and, in
the soak, one with ASan and UBSan and one for aarch64, which runs in an aarch64 Python under qemu.
"""

import functools
import math
import os
import pickle
import platform
import random
import struct
import subprocess
import sys
from pathlib import Path

import nanobind
import numpy
import pytest
import torch

from vllm_kvpool import _copy

ROOT = Path(__file__).parents[3]
ARM_PYTHON = Path(sys.prefix, "aarch64/python")


def shift_byte(crc):
    for _ in range(8):
        crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc


TABLE = [shift_byte(byte) for byte in range(256)]


def crc32c(data, seed=0):
    crc = seed ^ 0xFFFFFFFF
    for byte in data:
        crc = TABLE[(crc ^ byte) & 0xFF] ^ crc >> 8
    return crc ^ 0xFFFFFFFF


def random_tensor(rng, start, num_blocks, width):
    """A tensor at byte `start`, cut into `width` lists of regions. Also gives where it ends."""
    run = rng.choice([1, 2, 7, 32, 64, 64, 128, 192, 256, 256, 300, 1024, 8192, 8256, 17001, 70001])
    counts = []
    for _ in range(rng.randint(0, 5)):
        count = rng.choice([1, 2, 3, 5, 40])
        counts.append(count if math.prod(counts) * count * max(run, 16) <= 24000 else 1)
    counts.append(run)

    # Axes lie in memory in any order, and the objects' shares are one more axis among them.
    outer = [*range(len(counts) - 1), "share"]
    if rng.random() < 0.5:
        rng.shuffle(outer)
    strides, span = {len(counts) - 1: 1}, run
    for axis in reversed(outer):
        strides[axis] = span + rng.choice([0, 0, 0, 0, 3, 64])
        span = strides[axis] * (width if axis == "share" else counts[axis])
    axes = [(count, strides[axis]) for axis, count in enumerate(counts)]
    size = (num_blocks - 1) * span + sum((count - 1) * stride for count, stride in axes) + 1

    token_axis, first_token = rng.randrange(-1, len(axes)), rng.choice([0, 0, 0, 2])
    # Half of the tensors come as two regions that meet, so that regions can be joined.
    count, stride = axes[0]
    split = rng.choice([0, count // 2])
    shares = []
    for share in range(width):
        shares.append([])
        for low, high in (0, split), (split, count):
            if high > low:
                shares[-1].append(
                    (
                        start + share * strides["share"] + low * stride,
                        size - low * stride,
                        span,
                        [(high - low, stride), *axes[1:]],
                        token_axis,
                        first_token + (low if token_axis == 0 else 0),
                    )
                )
    return shares, start + (width - 1) * strides["share"] + size


def indices(regions, block, tokens):
    """By torch indexing: where an object's bytes are, and where those past `tokens` are."""
    kept, rest = [], [torch.arange(0)]
    for start, size, block_stride, axes, token_axis, first_token in regions:
        counts, strides = zip(*axes, strict=True)
        view = torch.arange(start, start + size).as_strided(counts, strides, block * block_stride)
        if token_axis >= 0:
            before = (slice(None),) * token_axis
            rest.append(view[(*before, slice(max(0, tokens - first_token), None))].flatten())
            view = view[(*before, slice(max(0, tokens - first_token)))]
        kept.append(view.flatten())
    return torch.cat(kept), torch.cat(rest)


def random_case(seed):
    """Work for the probe, and the report that it should give."""
    rng = random.Random(seed)
    num_blocks, width = rng.randint(1, 3), rng.randint(1, 3)
    objects, end = [[] for _ in range(width)], 0
    for _ in range(rng.randint(1, 3)):
        shares, end = random_tensor(rng, end + -end % rng.choice([1, 64, 64]), num_blocks, width)
        for regions, share in zip(objects, shares, strict=True):
            regions += share
    blocks = rng.sample(range(num_blocks), rng.randint(1, num_blocks))
    tokens = [rng.choice([0, 1, 2, 3, 4, 33, 260, 9000, 2**40, 2**40, 2**40]) for _ in blocks]
    data = rng.randbytes(end)
    kv = torch.frombuffer(bytearray(data), dtype=torch.uint8)

    scattered, zeroed = kv.clone(), kv.clone()
    buffers, gathered, seeds, sizes, runs = [], [], [], [], []
    for block, count in zip(blocks, tokens, strict=True):
        for regions in objects:
            kept, rest = indices(regions, block, count)
            sizes.append(len(kept))
            starts = torch.diff(kept, prepend=torch.tensor([-2])).ne(1).nonzero().flatten()
            lengths = torch.diff(starts, append=torch.tensor([len(kept)]))
            runs.append(list(zip(kept[starts].tolist(), lengths.tolist(), strict=True)))
            seeds.append(rng.choice([0, rng.getrandbits(32)]))
            zeroed[kept] = zeroed[rest] = 0
            if rng.random() < 0.15:
                buffers.append(None)
                gathered.append(None)
                continue
            buffers.append(rng.randbytes(len(kept)))
            gathered.append(kv[kept].numpy().tobytes())
            scattered[kept] = torch.tensor(numpy.frombuffer(buffers[-1], numpy.uint8))
            scattered[rest] = 0

    def sums(values):
        return [crc32c(value or b"", seed) for value, seed in zip(values, seeds, strict=True)]

    work = {
        "kv": data,
        "offset": rng.choice([0, 0, 0, 1, 16]),
        "objects": objects,
        "num_blocks": num_blocks,
        "blocks": blocks,
        "tokens": tokens,
        "buffers": buffers,
        "seeds": seeds,
    }
    return work, {
        "gather": (sums(gathered), gathered, data),
        "scatter": (sums(buffers), buffers, scattered.numpy().tobytes()),
        "zero": zeroed.numpy().tobytes(),
        "sizes": sizes,
        "runs": runs,
    }


@functools.cache
def cases():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # On a busy machine, threads make small operations many times slower.
    try:
        return [random_case(seed) for seed in range(250)]
    finally:
        torch.set_num_threads(threads)


@functools.cache
def checksums():
    rng = random.Random(0)
    lengths = [*range(1100), 8191, 8192, 100_003]
    return [(rng.randbytes(length), rng.randrange(64), rng.getrandbits(32)) for length in lengths]


# `plan` has 2 blocks of one object, which at 4 tokens is as large as `out`.
REFUSED = {
    "Region(0, 8, 8, [])": "1 to 6 axes, not 0",
    "Region(0, 8, 8, [(1, 1)] * 7)": "1 to 6 axes, not 7",
    "Region(0, 8, 8, [(2, 2)])": "last axis must have stride 1",
    "Region(0, 8, 8, [(0, 1)])": "at least 1",
    "Region(0, 8, 8, [(9, 1)])": "spans 9 bytes of a region of 8",
    "Region(0, 8, 8, [(2, 5), (4, 1)])": "spans 9 bytes of a region of 8",
    "Region(0, 8, 8, [(2, -4), (4, 1)])": "stride -4 is out of range",
    "Region(0, 8, -8, [(8, 1)])": "block_stride -8 is out of range",
    "Region(0, 8, 8, [(8, 1)], 1)": "token_axis 1",
    "Region(0, 8, 8, [(8, 1)], -2)": "token_axis -2",
    "Region(0, 8, 8, [(8, 1)], 2**32)": "token_axis 4294967296 is out of range",
    "Region(0, 8, 8, [(8, 1)], 0, 2**64 - 1)": "64 bits",
    "Region(2**64, 8, 8, [(8, 1)])": "address 18446744073709551616 is out of range",
    "Region(2**64 - 4, 8, 8, [(8, 1)])": "64 bits",
    "Region(0, 8, 8, [(2**32 + 1, 2**32), (1, 1)])": "64 bits",
    "Region(0, 8, 8, [(2, 2**63), (2, 2**63), (1, 1)])": "64 bits",
    "Region(0, 8, 8, [(2**32, 0), (2**32, 0), (1, 1)])": "64 bits",
    "CopyPlan([[Region(0, 8, 8, [(2**63, 0), (1, 1)])] * 2], 1)": "64 bits",
    "CopyPlan([[Region(0, 15, 8, [(8, 1)])]], 2)": "too small for 2 blocks",
    "CopyPlan([[Region(0, 8, 2**63, [(8, 1)])]], 3)": "too small for 3 blocks",
    "plan.sizes(-1)": "tokens -1 is out of range",
    "plan.runs(2, 4)": "block 2 is not among the 2 blocks",
    "plan.zero([0, 2])": "block 2 is not among the 2 blocks",
    "plan.gather([0], [4], [out.toreadonly()], [0])": "writable",
    "checksum(out[::2])": "contiguous",
    "checksum(b'', 2**32)": "seed 4294967296 is out of range",
    "_use_kernel('abacus')": "no kernel named abacus",
} | {
    f"plan.{call}({arguments})": message
    for call in ("gather", "scatter")
    for arguments, message in {
        "[0, 2], [4, 4], [out, out], [0, 0]": "block 2 is not among the 2 blocks",
        "[-1], [4], [out], [0]": "block -1 is out of range",
        "[0, 1], [4, 4], [out, out[1:]], [0, 0]": "buffer 1 has 15 bytes, and its object has 16",
        "[0], [3], [out], [0]": "buffer 0 has 16 bytes, and its object has 12",
        "[0], [2], [out[::2]], [0]": "contiguous",
        "[0], [], [out], [0]": "0 token counts",
        "[0, 1], [4, 4], [out], [0]": "1 buffers",
        "[0], [4], [out], []": "one seed",
    }.items()
}

TOKENS = [0, 1, 255, 2**15, 2**30 - 1, 2**30, 2**31, 2**32 - 1, 2**32 + 5, -1, -(2**40) - 3]
PACKED = {
    "pack_tokens([])": [],
    "pack_tokens(array('q'))": [],
    f"pack_tokens({[*TOKENS, 2**70 + 9]})": [*TOKENS, 9],
    f"pack_tokens({tuple(TOKENS)})": TOKENS,
    f"pack_tokens(array('q', {TOKENS}))": TOKENS,
    f"pack_tokens(memoryview(array('q', {TOKENS}))[::-2])": TOKENS[::-2],
    "pack_tokens(array('i', [3, -2]))": [3, -2],
    "pack_tokens(array('h', [3, -2]))": [3, -2],
    "pack_tokens(memoryview(bytes(range(9)))[1:].cast('I'))": [0x04030201, 0x08070605],
    "pack_tokens(range(300))": range(300),
    "pack_tokens(shrinking)": [1, 7, 2, 3],
}
NOT_INTEGERS = [
    "pack_tokens([1, 2.0])",
    "pack_tokens(array('f', [1]))",
    "pack_tokens(5)",
    "plan.zero([0.0])",
    "plan.gather([0], [4], ['text'], [0])",
]


def run(*command, **env):
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def compile_into(folder, python, *settings, target="_copy"):
    run(
        *("cmake", "-S", ROOT, "-B", folder, "-DKVPOOL_WERROR=1"),
        *(f"-DPython_EXECUTABLE={python}", f"-Dnanobind_DIR={nanobind.cmake_dir()}", *settings),
    )
    run("cmake", "--build", folder, "--target", target, "--parallel", "2")


BUILDS = ["installed", *(pytest.param(b, marks=pytest.mark.soak) for b in ("sanitized", "aarch64"))]


@pytest.fixture(scope="module", params=BUILDS)
def report(request, tmp_path_factory):
    scratch = folder = tmp_path_factory.mktemp(request.param)
    python, env = sys.executable, {}
    if request.param == "installed":
        folder = Path(_copy.__file__).parent
    elif request.param == "sanitized":
        flags = "-g1 -fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS"
        compile_into(folder, python, "-DCMAKE_CXX_COMPILER=g++", f"-DCMAKE_CXX_FLAGS={flags}")
        # ASan must find the C++ runtime at start-up to intercept exceptions.
        preload = [run("g++", f"-print-file-name={name}.so") for name in ("libasan", "libstdc++")]
        env = {
            "LD_PRELOAD": " ".join(preload),
            "ASAN_OPTIONS": "detect_leaks=0",
            "PYTHONMALLOC": "malloc",
        }
    else:
        python = ARM_PYTHON
        assert python.exists(), "run scripts/setup.sh soak"
        compile_into(
            folder,
            python,
            *("-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64"),
            *("-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++", "-DCMAKE_BUILD_TYPE=Release"),
            f"-DPython_INCLUDE_DIR={next(python.parent.glob('usr/include/python3*'))}",
            "-DCMAKE_CROSSCOMPILING_EMULATOR=env",  # `python` starts qemu itself.
            target="all",  # Most Ascend hosts are aarch64, so every module must compile there.
        )
    work = {
        "cases": [case for case, _ in cases()],
        "checksums": checksums(),
        "expressions": [*REFUSED, *PACKED, *NOT_INTEGERS],
    }
    files = scratch / "work.pickle", scratch / "report.pickle"
    files[0].write_bytes(pickle.dumps(work))
    run(python, Path(__file__).with_name("copy_probe.py"), folder, *files, **env)
    result = pickle.loads(files[1].read_bytes())
    for file in files:
        file.unlink()
    return result | {"machine": "aarch64" if python == ARM_PYTHON else platform.machine()}


def test_the_reference_crc_gives_the_published_check_values():
    assert crc32c(b"123456789") == 0xE3069283
    assert crc32c(bytes(32)) == 0x8A9136AA


def test_the_fastest_kernel_that_the_cpu_has_is_chosen(report):
    if report["machine"] == "aarch64":
        expected = ["pmull", "portable"]
    else:
        flags = set(Path("/proc/cpuinfo").read_text().split())
        needs = {
            "avx512": {"avx512f", "vpclmulqdq"},
            "avx2": {"avx2", "vpclmulqdq"},
            "pclmul": {"sse4_2", "pclmulqdq"},
        }
        expected = [*(name for name in needs if needs[name] <= flags), "portable"]
    assert list(report["cases"]) == expected
    assert report["default"] == expected[0]


@pytest.mark.parametrize("call", ["gather", "scatter", "zero", "sizes", "runs"])
def test_every_kernel_agrees_with_torch_indexing(report, call):
    wrong = [
        (kernel, seed)
        for kernel, results in report["cases"].items()
        for seed, (result, (_, expected)) in enumerate(zip(results, cases(), strict=True))
        if result[call] != expected[call]
    ]
    assert not wrong


def test_every_kernel_gives_crc32c_at_any_length_alignment_and_seed(report):
    expected = [crc32c(data, seed) for data, _, seed in checksums()]
    assert report["checksums"] == dict.fromkeys(report["cases"], expected)


def test_bad_bounds_are_named_and_refused_before_any_byte_moves(report):
    for expression, message in REFUSED.items():
        result, untouched = report["expressions"][expression]
        assert result.startswith("ValueError") and message in result, expression
        assert untouched, expression


def test_what_is_not_an_integer_or_a_buffer_is_a_type_error(report):
    for expression in NOT_INTEGERS:
        assert report["expressions"][expression][0].startswith("TypeError"), expression


def test_tokens_pack_alike_from_any_sequence(report):
    for expression, tokens in PACKED.items():
        expected = b"".join(struct.pack("<I", token % 2**32) for token in tokens)
        assert report["expressions"][expression][0] == expected, expression


@pytest.mark.soak
@pytest.mark.parametrize(("cpu", "kernel"), [("Westmere", "pclmul"), ("core2duo", "portable")])
def test_an_older_x86_cpu_runs_none_of_the_newer_instructions(cpu, kernel):
    script = (
        "from vllm_kvpool import _copy; import ctypes\n"
        "kv, out = ctypes.create_string_buffer(b'kv' * 512), memoryview(bytearray(1024))\n"
        "plan = _copy.CopyPlan([[_copy.Region(ctypes.addressof(kv), 1024, 0, [(1024, 1)])]], 1)\n"
        "print(_copy.kernel(), *plan.gather([0], [1], [out], [0]))"
    )
    printed = run("qemu-x86_64", "-cpu", cpu, sys.executable, "-c", script)
    assert printed == f"{kernel} {crc32c(b'kv' * 512)}"
