"""vLLM's own offloading on a machine with no GPU: its scheduler and its policies, with torch in place of CUDA's copies.

Pass `"spec_module_path": "cpu_offloading"` and `"spec_name": "Spec"` or `"Tiering"`.
"""

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.offloading import worker
from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult
from vllm.v1.kv_offload.cpu.shared_offload_region import SharedOffloadRegion
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec
from vllm.v1.kv_offload.tiering import spec

worker.resolve_device_pointers = lambda blocks, _: blocks  # vLLM 0.36 would hand out addresses.


class Copier(OffloadingWorker):
    """For chunks of one block. Each copy ends before its call returns."""

    def __init__(self, caches, make_pool):
        self._groups, self._ended = caches.group_data_refs, []
        self._pairs = [(each.tensor, make_pool(each.tensor.shape[1])) for each in caches.tensors]

    def _places(self, engine, pool):
        blocks, chunks = (
            torch.tensor(each.block_ids.tolist()).long().split(list(engine.group_sizes)) for each in (engine, pool)
        )
        for group, own_blocks, own_chunks in zip(self._groups, blocks, chunks, strict=True):
            for index in {each.tensor_idx for each in group}:
                yield *self._pairs[index], own_blocks, own_chunks

    def submit_store(self, job, source, target):
        for tensor, pool, blocks, chunks in self._places(source, target):
            pool[chunks] = tensor[blocks].view(pool.dtype)
        return self._end(job)

    def submit_load(self, job, source, target, **_):
        for tensor, pool, blocks, chunks in self._places(target, source):
            tensor[blocks] = pool[chunks].view(tensor.dtype)
        return self._end(job)

    def _end(self, job):
        self._ended.append(TransferResult(job, True))
        return True

    def get_finished(self):
        ended, self._ended = self._ended, []
        return ended

    def wait(self, jobs):
        pass

    make_compute_wait = wait


class Spec(CPUOffloadingSpec):
    def get_worker(self, caches):
        self._worker = self._worker or Copier(caches, lambda size: torch.empty(self.num_chunks, size, dtype=torch.int8))
        return self._worker


class Tiering(spec.TieringOffloadingSpec):
    def get_worker(self, caches):
        if not self._worker:
            segments = {"num_segments": spec.REGION_SEGMENTS} if hasattr(spec, "REGION_SEGMENTS") else {}
            self._region = SharedOffloadRegion(
                engine_id=self.config.engine_id,
                num_chunks=self.num_chunks,
                rank=0 if self.replicated_layout else self.config.parallel.rank,
                kv_bytes_per_chunk=self.kv_bytes_per_chunk,
                cpu_page_size=self.cpu_page_size_per_worker,
                **segments,
            )
            self._worker = Copier(caches, self._region.create_next_worker_view)
            self._worker.shutdown = self._region.cleanup
        return self._worker
