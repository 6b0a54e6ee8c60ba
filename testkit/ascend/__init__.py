"""Engines that run vllm-ascend's own platform, scheduler, worker and model runner on a CPU.

Only what lies below the host's Python is replaced: `standins` has the driver and torch_npu, and
`kernels` has a torch reference for each kernel. Start with `engine.py`.

It is not an NPU. Work is done as soon as it is queued, so a missing fence goes unseen. Tensors say
that they are on the CPU. The byte order of a cache is that of the references.
"""
