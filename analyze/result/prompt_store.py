"""Prompts on disk. What they share, such as a system prompt, is stored once."""

import sqlite3
from array import array
from functools import lru_cache

import numpy as np

from tapreport.tap.format.types import Ints

_CHUNK_BYTES = 1024
_MOST_REMEMBERED = 8192  # chunks


class PromptStore:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        db.execute("CREATE TABLE prompt_chunks (id INTEGER PRIMARY KEY, data)")
        self._ids: dict[bytes, int] = {}
        self._chunk = lru_cache(_MOST_REMEMBERED // 8)(self._load_chunk)

    def add(self, tokens: list[int]) -> bytes:
        """What `get` takes: the tokens' type code, and the ids of their chunks."""
        try:
            packed = array("i", tokens)
        except OverflowError:
            packed = array("q", tokens)
        data = packed.tobytes()
        chunks = (data[start : start + _CHUNK_BYTES] for start in range(0, len(data), _CHUNK_BYTES))
        ids = [self._ids.get(chunk) or self._add_chunk(chunk) for chunk in chunks]
        return packed.typecode.encode() + array("q", ids).tobytes()

    def get(self, handle: bytes) -> Ints:
        data = b"".join(map(self._chunk, array("q", handle[1:])))
        return np.frombuffer(data, chr(handle[0])).astype(np.int64)

    def _add_chunk(self, chunk: bytes) -> int:
        if len(self._ids) >= _MOST_REMEMBERED:
            self._ids.clear()
        self._ids[chunk] = self._db.execute("INSERT INTO prompt_chunks (data) VALUES (?)", (chunk,)).lastrowid or 0
        return self._ids[chunk]

    def _load_chunk(self, number: int) -> bytes:
        return bytes(self._db.execute("SELECT data FROM prompt_chunks WHERE id = ?", (number,)).fetchone()[0])
