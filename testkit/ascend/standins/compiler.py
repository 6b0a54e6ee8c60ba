"""npugraph_ex, the backend of torch.compile on an NPU.

Dynamo's tracing and vLLM's cutting of the graph into pieces are real. The host then asks this
backend to run each piece operator by operator, and that is all that the stand-in does.
With piecewise graphs, vllm-ascend 0.23 uses a backend of its own, which needs none.
"""

import types

from testkit.ascend.standins.absent import do_nothing, provide


def _compile(graph, _example_inputs):
    return graph.forward


def install():
    provide(
        "npugraph_ex",
        CompilerConfig=types.SimpleNamespace,
        get_npu_backend=lambda compiler_config: _compile,
    )
    provide("npugraph_ex.configs.compiler_config", _process_kwargs_options=do_nothing)
