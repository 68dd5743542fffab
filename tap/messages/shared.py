"""The memory that the engine shares with the writer's process.

It is in anonymous files, which /dev/shm's size does not limit, and which vanish with the last process that has them.
"""

import mmap
import os
import struct
from collections.abc import Iterator
from typing import Self

import numpy as np

from .ring import Bytes

CAN_SHARE = hasattr(os, "memfd_create")
_LENGTH = struct.Struct("<Q")
_READ_BYTES = 1 << 20
_TRIM_BYTES = 1 << 22


class SharedRing:
    """A ring's bytes, after one word that says up to which offset the device's copies have arrived."""

    def __init__(self, fd: int, size: int) -> None:
        """An `fd` of -1 is memory for this process alone."""
        self.fd = fd
        self.memory: Bytes = np.frombuffer(mmap.mmap(fd, mmap.PAGESIZE + size), np.uint8)
        self.arrived, self.bytes = self.memory[:8].view(np.int64), self.memory[mmap.PAGESIZE :]

    @classmethod
    def create(cls, size: int, shared: bool) -> Self:
        if not shared:
            return cls(-1, size)
        os.ftruncate(fd := os.memfd_create("tapreport-ring"), mmap.PAGESIZE + size)
        return cls(fd, size)

    def close(self) -> None:
        """The memory stays for as long as an array refers to it."""
        if self.fd >= 0:
            os.close(self.fd)
        self.fd = -1


class MessageLog:
    """Messages of any size, which one process appends and another reads. What has been read takes no memory."""

    def __init__(self, fd: int | None = None) -> None:
        self.fd = os.memfd_create("tapreport-messages") if fd is None else fd
        self.offset = self._trimmed = 0

    def append(self, message: bytes) -> None:
        data, end = memoryview(_LENGTH.pack(len(message)) + message), self.offset
        while data:
            written = os.pwrite(self.fd, data, end)
            data, end = data[written:], end + written
        self.offset = end

    def read(self) -> Iterator[memoryview]:
        """The whole messages that are there now."""
        size = _READ_BYTES
        while len(data := memoryview(os.pread(self.fd, size, self.offset))) >= _LENGTH.size:
            start = 0
            while start + _LENGTH.size <= len(data):
                if (end := start + _LENGTH.size + _LENGTH.unpack_from(data, start)[0]) > len(data):
                    break
                self.offset += end - start
                yield data[start + _LENGTH.size : end]
                start = end
            self._trim()
            if len(data) < size:
                return
            size = _READ_BYTES if start else end

    def _trim(self) -> None:
        if (size := (self.offset - self._trimmed) // _TRIM_BYTES * _TRIM_BYTES) > 0:
            with mmap.mmap(self.fd, size, offset=self._trimmed) as read:
                read.madvise(mmap.MADV_REMOVE)
            self._trimmed += size
