"""ACL graphs. A capture notes each operator with its tensors, and a replay runs those again.

As on an NPU, a replay runs none of the model's Python, so a hook in a layer is not called, and an
input that has moved is not seen.

Attention takes its lengths as Python lists, which change with every step. So the host captures it
as a task group behind an external event. For each step it starts the replay, gives the task its
new arguments, and records the event to let the replay go on.
"""

import collections
import contextlib
import dataclasses
import threading
from collections.abc import Callable

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from testkit.ascend.standins.absent import do_nothing, provide

counts = collections.Counter()  # of this process's "captures" and "replays"


class _ThreadState(threading.local):
    capturing = None  # a graph
    group_start = None  # where in its tasks the open task group begins
    updating = None  # the tasks of a group that have yet to get their new arguments


_thread = _ThreadState()


@dataclasses.dataclass
class _Task:
    function: Callable
    args: tuple
    kwargs: dict
    outputs: object  # those of the capture, which later tasks read

    def run(self):
        results = self.function(*self.args, **self.kwargs)
        for output, result in zip(tree_leaves(self.outputs), tree_leaves(results), strict=True):
            if isinstance(output, torch.Tensor) and output.data_ptr() != result.data_ptr():
                output.copy_(result)


def launch(function, *args, **kwargs):
    """Run a kernel. A graph takes it as one task, whatever operators its reference is made of."""
    if _thread.updating is not None:
        task = _thread.updating.pop(0)
        task.function, task.args, task.kwargs = function, args, kwargs
        return task.outputs
    graph = _thread.capturing
    if graph is None:
        return function(*args, **kwargs)
    _thread.capturing = None
    try:
        with _disable_current_modes():
            outputs = function(*args, **kwargs)
    finally:
        _thread.capturing = graph
    graph._queue.append(_Task(function, args, kwargs, outputs))
    return outputs


class _Recorder(TorchDispatchMode):
    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator.namespace not in ("aten", "prims", "c10d"):
            with self:  # a custom operator is Python, of which only the launches are captured
                return operator._op_dk(torch._C.DispatchKey.CPU, *args, **kwargs)
        if "empty" in operator.name():  # an allocation launches nothing
            return operator(*args, **kwargs)
        if operator.is_view:  # nor does a view, but `reshape` and `to` may turn out to be copies
            views = operator(*args, **kwargs)
            if all(
                view.untyped_storage() is args[0].untyped_storage() for view in tree_leaves(views)
            ):
                return views
        if operator.namespace == "c10d":
            return launch(_finish_collective, operator, *args, **kwargs)
        return launch(operator, *args, **kwargs)


def _finish_collective(operator, *args, **kwargs):
    """gloo works on a thread of its own, and the caller's wait is no operator."""
    results = operator(*args, **kwargs)
    work = results[-1] if isinstance(results, tuple) else results
    if work is not None:
        torch.distributed.Work.unbox(work).wait()
    return results


class NPUGraph:
    reset = do_nothing

    def capture_begin(self, pool=None, capture_error_mode="global"):
        self._queue = []  # tasks and external events
        self._left = collections.deque()  # of the queue, in the replay that is under way
        self._recorder = _Recorder()
        self._recorder.__enter__()
        _thread.capturing = self

    def capture_end(self):
        _thread.capturing = None
        self._recorder.__exit__(None, None, None)
        counts["captures"] += 1

    def replay(self):
        if self._left:
            raise RuntimeError("the last replay of this graph still waits for an event")
        counts["replays"] += 1
        self._left.extend(self._queue)
        self._go_on()

    def _go_on(self):
        with torch.inference_mode():
            while self._left:
                step = self._left[0]
                if isinstance(step, _Task):
                    step.run()
                elif step.is_recorded:
                    step.is_recorded = False
                else:
                    return
                self._left.popleft()


class ExternalEvent:
    is_recorded = False
    reset = do_nothing  # the host resets it right after each wait, which `_go_on` does

    def wait(self, _stream):
        self._graph = _thread.capturing
        self._graph._queue.append(self)

    def record(self, _stream):
        self.is_recorded = True
        self._graph._go_on()


@contextlib.contextmanager
def graph(npu_graph, pool=None, stream=None, capture_error_mode="global"):
    npu_graph.capture_begin(pool, capture_error_mode)
    try:
        yield
    finally:
        npu_graph.capture_end()


def graph_task_group_begin(_stream):
    _thread.group_start = len(_thread.capturing._queue)


def graph_task_group_end(_stream):
    return _thread.capturing._queue[_thread.group_start :]


def graph_task_update_begin(_stream, group):
    _thread.updating = list(group)


def graph_task_update_end(_stream):
    left, _thread.updating = _thread.updating, None
    if left:
        raise RuntimeError(f"an update left out {len(left)} tasks of its group")


def install():
    provide(
        "torch_npu.npu",
        NPUGraph=NPUGraph,
        ExternalEvent=ExternalEvent,
        graph=graph,
        graph_pool_handle=lambda: (0, 1),
        is_current_stream_capturing=lambda: _thread.capturing is not None,
        graph_task_group_begin=graph_task_group_begin,
        graph_task_group_end=graph_task_group_end,
        graph_task_update_begin=graph_task_update_begin,
        graph_task_update_end=graph_task_update_end,
    )
    provide(
        "torch_npu._C", _weak_ref_tensor=lambda tensor: tensor
    )  # the tasks keep it alive anyway
