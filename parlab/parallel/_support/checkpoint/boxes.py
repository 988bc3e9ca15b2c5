"""Writing and reading boxes of whole tensors. A box is a `ShardInfo`: an offset and a size in each dimension."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from parlab.parallel._support.shard import ShardInfo

# A path in the checkpoint, the box that this rank holds, and its values
Entry = tuple[str, ShardInfo, Tensor]


def _chunk(box: ShardInfo) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(box.offset), torch.Size(box.size))


class BoxWriter(dcp.DefaultSavePlanner):
    def __init__(self, entries: list[Entry]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self.entries = {
            MetadataIndex(path, box.offset): (box, tensor)
            for path, box, tensor in entries
            if tensor.numel() or box.size == box.whole
        }

    def create_local_plan(self) -> dcp.SavePlan:
        def item(index: MetadataIndex, box: ShardInfo, tensor: Tensor) -> WriteItem:
            data = TensorWriteData(_chunk(box), TensorProperties(tensor.dtype), torch.Size(box.whole))
            return WriteItem(index, WriteItemType.SHARD, tensor_data=data)

        self.plan = dcp.SavePlan([item(index, *entry) for index, entry in self.entries.items()])
        return self.plan

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        return self.entries[index][1]


class _Loader(dcp.DefaultLoadPlanner):
    def __init__(self, entries: list[Entry]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self.entries = {MetadataIndex(path, box.offset): (box, t) for path, box, t in entries if t.numel()}

    def create_local_plan(self) -> dcp.LoadPlan:
        assert self.metadata is not None
        stored: dict[str, Any] = self.metadata.state_dict_metadata
        items = []
        for index, (box, _) in self.entries.items():
            items += create_read_items_for_chunk_list(index.fqn, stored[index.fqn], [_chunk(box)])
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self.entries[index][1]


class BoxReader:
    """Each rank reads for itself."""

    def __init__(self, reader: dcp.FileSystemReader) -> None:
        self._reader, self._metadata = reader, reader.read_metadata()
        reader.set_up_storage_reader(self._metadata, is_coordinator=True)

    def read(self, entries: list[Entry]) -> None:
        planner = _Loader(entries)
        planner.set_up_planner({}, self._metadata)
        self._reader.read_data(planner.create_local_plan(), planner).wait()

    def new(self, path: str, box: ShardInfo) -> Tensor:
        stored: Any = self._metadata.state_dict_metadata[path]
        tensor = torch.zeros(box.size, dtype=stored.properties.dtype, device="cpu")
        self.read([(path, box, tensor)])
        return tensor
