"""A KV connector that loads as NIXL does: while its request waits, and in no order with the compute stream."""

from dataclasses import dataclass

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata


@dataclass
class Loads(KVConnectorMetadata):
    blocks: dict


class AsyncLoader(KVConnectorBase_V1):
    """The test writes the blocks, at the moment of its choice."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.waiting, self.done, self.seen = {}, set(), set()

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        is_remote = request.request_id.startswith("remote") and request.request_id not in self.seen
        return (32, True) if is_remote else (0, False)

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if num_external_tokens:
            self.seen.add(request.request_id)
            self.waiting[request.request_id] = blocks.get_block_ids()[0]

    def build_connector_meta(self, scheduler_output):
        loads, self.waiting = Loads(self.waiting), {}
        return loads

    def start_load_kv(self, forward_context, **kwargs):
        self.done.update(self._get_connector_metadata().blocks)

    def get_finished(self, finished_req_ids):
        done, self.done = self.done, set()
        return None, done

    def wait_for_layer_load(self, layer_name): ...

    def save_kv_layer(self, *args, **kwargs): ...

    def wait_for_save(self): ...
