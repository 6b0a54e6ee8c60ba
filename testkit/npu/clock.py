"""What the mock NPU's calls cost. On an NPU, `kvpool bench` prints the true constants.

None was measured here. They were fixed before any tuning, and no target is a reason to change one.
"""

from ctypes import Structure, c_bool, c_double


class Clock(Structure):
    _fields_ = (
        ("call_s", c_double),  # to queue one copy
        ("launch_s", c_double),  # to launch one operator
        ("wait_s", c_double),  # from the end of a stream's work until its thread goes on
        ("link_bytes_per_s", c_double),
        ("memory_bytes_per_s", c_double),  # of a copy or an operator within the device
        ("moves_nothing", c_bool),  # copies and operators take their modelled time, and no more
    )


# A call's time is derived from the published rate of short runs, and the link's rate is that of
# large copies. Those for A2 are in UCM's pull request 1009, which has 4 GB/s at 32 KiB. Those for
# A3 are in HIXL's benchmarks.
A2 = {"call_s": 8e-6, "link_bytes_per_s": 22e9}
A3 = {"call_s": 5.6e-6, "link_bytes_per_s": 54e9}
ASSUMED = {"launch_s": 20e-6, "wait_s": 10e-6, "memory_bytes_per_s": 500e9}
