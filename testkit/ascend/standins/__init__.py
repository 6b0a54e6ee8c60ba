"""What torch_npu, CANN and triton-ascend are to vllm-ascend, on a CPU. `install.py` lists it."""
