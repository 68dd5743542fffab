"""Reads a pickle as data. Nothing that it names is imported or called.

The standard unpickler with an allow-list would be shorter, but one damaged byte can make it allocate gigabytes, and a
deeply nested key ends the process.
"""

import pickle
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tapreport.analyze.result.errors import InputError
from tapreport.analyze.weights.findings import DamageError, corrupt

LARGEST_PICKLE = 1 << 30


@dataclass(eq=False, repr=False, slots=True)
class Inert:
    """Stands for a class or function, or for the result of calling one."""

    name: str
    args: Any = ()
    state: Any = None
    items: Any = None  # for subclasses of dict and list

    def field(self, name: str) -> Any:
        return self.state.get(name) if isinstance(self.state, dict) else None


PERSISTENT = "<persistent id>"
# The allow-list: calls that stand for plain containers.
_PLAIN: dict[str, Callable[[Any], Any]] = {
    "collections.OrderedDict": lambda args: {_key(key): value for key, value in args[0]} if args else {},
    "collections.defaultdict": lambda args: {},
    "torch.Size": lambda args: args[0] if isinstance(args[0], tuple) else tuple(args[0][:64]),
}
_SCALARS = (str, int, float, bytes, type(None), Inert)


def refuse_large(name: str, size: int) -> None:
    if size > LARGEST_PICKLE:
        raise InputError(f"{name} has a pickle of more than {LARGEST_PICKLE >> 20} MB")


def unpickle(data: bytes, file: str, start: int = 0) -> tuple[Any, int]:
    """The value, and the offset after it."""
    machine = _Machine(data, start)
    try:
        return machine.run(), machine.at
    except (LookupError, TypeError, ValueError, AttributeError, struct.error):
        if machine.at >= len(data):
            raise DamageError("truncated_shard", file, "has a pickle that is cut short") from None
        raise corrupt(file, f"has a pickle that cannot be read past byte {machine.at:,}") from None


def _key(key: Any) -> Any:
    """Hashing a nested tuple has no bound on time or stack."""
    flat = isinstance(key, _SCALARS) or (
        isinstance(key, tuple) and len(key) <= 64 and all(isinstance(part, _SCALARS) for part in key)
    )
    return key if flat else Inert("key")


def _call(function: Any, args: Any) -> Any:
    plain = _PLAIN.get(function.name)
    return plain(args) if plain else Inert(function.name, args)


def _text(raw: bytes) -> str:
    return raw.decode(errors="backslashreplace")


def _by_code(**table: Any) -> dict[int, Any]:
    return {getattr(pickle, name)[0]: value for name, value in table.items()}


_U8, _U16, _U32, _U64 = (struct.Struct(f"<{code}") for code in "BHIQ")
_NUMBERS = _by_code(BININT1=_U8, BININT2=_U16, BININT=struct.Struct("<i"), BINFLOAT=struct.Struct(">d"))
_GETS, _PUTS = _by_code(BINGET=_U8, LONG_BINGET=_U32), _by_code(BINPUT=_U8, LONG_BINPUT=_U32)
_SIZED = _by_code(
    SHORT_BINUNICODE=(_U8, _text),
    BINUNICODE=(_U32, _text),
    BINUNICODE8=(_U64, _text),
    SHORT_BINSTRING=(_U8, _text),
    BINSTRING=(_U32, _text),
    SHORT_BINBYTES=(_U8, bytes),
    BINBYTES=(_U32, bytes),
    BINBYTES8=(_U64, bytes),
    BYTEARRAY8=(_U64, bytes),
    LONG1=(_U8, lambda raw: int.from_bytes(raw, "little", signed=True)),
    LONG4=(_U32, lambda raw: Inert("int")),
)
# How many values each takes from the stack, or None for all since the mark, and what it leaves in their place.
_BUILDERS = _by_code(
    NONE=(0, lambda _: None),
    NEWTRUE=(0, lambda _: True),
    NEWFALSE=(0, lambda _: False),
    EMPTY_DICT=(0, dict),
    EMPTY_LIST=(0, list),
    EMPTY_SET=(0, list),
    EMPTY_TUPLE=(0, tuple),
    TUPLE1=(1, tuple),
    TUPLE2=(2, tuple),
    TUPLE3=(3, tuple),
    TUPLE=(None, tuple),
    FROZENSET=(None, tuple),
    BINPERSID=(1, lambda taken: Inert(PERSISTENT, taken[0])),
    STACK_GLOBAL=(2, lambda taken: Inert(".".join(taken))),
    REDUCE=(2, lambda taken: _call(*taken)),
    NEWOBJ=(2, lambda taken: _call(*taken)),
    NEWOBJ_EX=(3, lambda taken: _call(*taken[:2])),
)


def _set_items(target: Any, taken: list[Any]) -> None:
    if isinstance(target, Inert):
        target = target.items = target.items or {}
    target.update(zip(map(_key, taken[::2]), taken[1::2], strict=True))


def _append(target: Any, taken: list[Any]) -> None:
    if isinstance(target, Inert):
        target = target.items = target.items or []
    target.extend(taken)


def _build(target: Any, taken: list[Any]) -> None:
    if isinstance(target, Inert):
        target.state = taken[0]


# These change the value that lies under what they take.
_EDITORS = _by_code(
    SETITEM=(2, _set_items),
    SETITEMS=(None, _set_items),
    APPEND=(1, _append),
    APPENDS=(None, _append),
    ADDITEMS=(None, _append),
    BUILD=(1, _build),
)
_MEMOIZE, _MARK, _STOP = pickle.MEMOIZE[0], pickle.MARK[0], pickle.STOP[0]


class _Machine:
    """Protocols 2 to 5."""

    def __init__(self, data: bytes, start: int) -> None:
        self.data, self.at = data, start
        self.stack: list[Any] = []
        self.marks: list[int] = []

    def run(self) -> Any:
        data, stack = self.data, self.stack
        memo: dict[int, Any] = {}
        while True:
            code = data[self.at]
            self.at += 1
            if code == _MEMOIZE:
                memo[len(memo)] = stack[-1]
            elif code in _BUILDERS:
                count, build = _BUILDERS[code]
                stack.append(build(self._take(count)))
            elif code in _GETS:
                stack.append(memo[self._number(_GETS[code])])
            elif code in _NUMBERS:
                stack.append(self._number(_NUMBERS[code]))
            elif code in _PUTS:
                memo[self._number(_PUTS[code])] = stack[-1]
            elif code in _EDITORS:
                count, edit = _EDITORS[code]
                taken = self._take(count)
                edit(stack[-1], taken)
            elif code == _MARK:
                self.marks.append(len(stack))
            elif code in _SIZED:
                length, convert = _SIZED[code]
                size = self._number(length)
                self.at += size
                stack.append(convert(data[self.at - size : self.at]))
            elif code == _STOP:
                return stack.pop()
            else:
                self._rare(bytes([code]))

    def _rare(self, code: bytes) -> None:
        if code == pickle.GLOBAL:
            self.stack.append(Inert(f"{self._line()}.{self._line()}"))
        elif code in (pickle.PROTO, pickle.FRAME):
            self.at += 1 if code == pickle.PROTO else 8
        elif code in (pickle.POP, pickle.POP_MARK):
            self._take(1 if code == pickle.POP else None)
        else:
            raise ValueError(code)

    def _take(self, count: int | None) -> list[Any]:
        start = self.marks.pop() if count is None else len(self.stack) - count
        if start < 0:
            raise IndexError(start)
        taken = self.stack[start:]
        del self.stack[start:]
        return taken

    def _number(self, form: struct.Struct) -> Any:
        self.at += form.size
        return form.unpack_from(self.data, self.at - form.size)[0]

    def _line(self) -> str:
        start, self.at = self.at, self.data.find(b"\n", self.at) + 1 or len(self.data)
        return _text(self.data[start : self.at - 1])
