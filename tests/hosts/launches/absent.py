"""Stand-ins for the NPU's driver, and for the connectors beside the pool."""

from unittest import mock

import torch
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import base

from testkit.npu import mock_npu
from vllm_kvpool import _acl, plugin


class Sibling(base.KVConnectorBase_V1, base.SupportsHMA):
    """Any connector beside the pool. It accepts every engine, and moves nothing."""

    def _nothing(self, *args, **kwargs):
        pass

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _nothing
    get_num_new_matched_tokens = update_state_after_alloc = build_connector_meta = _nothing
    request_finished_all_groups = _nothing


def siblings(launch):
    """A context in which every connector of the launch but the pool is a `Sibling`."""
    names = {each.get("kv_connector") for each in launch.connectors} - {*plugin.claimed_names()}
    known = names & KVConnectorFactory._registry.keys()  # the host reports any other name
    return mock.patch.dict(KVConnectorFactory._registry, dict.fromkeys(known, lambda: Sibling))


def install_driver():
    """The mock of ACL, under the product's real `NpuDevice`."""
    _acl.LIBRARIES = [mock_npu.library(old_cann=False)]
    npu = mock_npu.Npu(*_acl.LIBRARIES)
    torch.npu.current_device, torch.npu.set_device = npu.current_device, npu.set_device
    npu.set_device(mock_npu.INDEX)
