"""A seekable file object that reads an S3 object with range requests."""

import io
import os
from collections import OrderedDict
from typing import Any

from raypipe.errors import StorageError
from raypipe.storage import s3

MIN_BLOCK_BYTES = 2**16
MAX_BLOCK_BYTES = 2**24
MAX_CACHED_BLOCKS = 3
MAX_GAP_BYTES = 2**20  # downloading this many unused bytes takes about as long as another S3 request


class ObjectReader(io.BufferedIOBase):
    """A seekable view of one version of an S3 object, identified by `etag`.

    The block size doubles, up to `MAX_BLOCK_BYTES`, while reads move forward in steps below `MAX_GAP_BYTES`.
    """

    def __init__(self, uri: str) -> None:
        self.name = uri
        self.size, self.etag = s3.get_size_and_etag(uri)
        self._offset = 0
        self._blocks: OrderedDict[int, bytes] = OrderedDict()  # by offset, least recently used first

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        base_offsets = {os.SEEK_SET: 0, os.SEEK_CUR: self._offset, os.SEEK_END: self.size}
        self._offset = base_offsets[whence] + offset
        return self._offset

    def read(self, size: int | None = -1) -> bytes:
        remaining_bytes = max(0, self.size - self._offset)
        buffer = bytearray(remaining_bytes if size is None or size < 0 else min(size, remaining_bytes))
        self.readinto(buffer)
        return bytes(buffer)

    def readinto(self, buffer: Any) -> int:
        output = memoryview(buffer).cast("B")
        byte_count = max(0, min(len(output), self.size - self._offset))
        copied_bytes = 0
        while copied_bytes < byte_count:
            remaining_bytes = byte_count - copied_bytes
            block = self._get_block(self._offset, remaining_bytes)[:remaining_bytes]
            output[copied_bytes : copied_bytes + len(block)] = block
            copied_bytes += len(block)
            self._offset += len(block)
        return byte_count

    def _get_block(self, offset: int, byte_count: int) -> memoryview:
        """Return the cached bytes that start at `offset`, or else download at least `byte_count` bytes."""
        block_size = MIN_BLOCK_BYTES
        for block_offset, block in self._blocks.items():
            gap_bytes = offset - (block_offset + len(block))
            if block_offset <= offset and gap_bytes < 0:
                self._blocks.move_to_end(block_offset)
                return memoryview(block)[offset - block_offset :]
            if 0 <= gap_bytes < MAX_GAP_BYTES:
                block_size = max(block_size, min(2 * len(block), MAX_BLOCK_BYTES))
        end_offset = min(self.size, offset + max(byte_count, block_size))
        block, etag = s3.get_object(self.name, Range=f"bytes={offset}-{end_offset - 1}")
        if etag.strip('"') != self.etag:
            raise StorageError(f"{self.name} changed while it was being read. Repeat the command.")
        self._blocks[offset] = block
        if len(self._blocks) > MAX_CACHED_BLOCKS:
            self._blocks.popitem(last=False)
        return memoryview(block)
