"""The innermost native frames of another process's thread, on x86-64.

py-spy takes a second to read the symbols of torch's CUDA build. This takes milliseconds, as it reads only the unwind
tables of the few frames that are asked for, and holds the thread only while it copies its registers and stack.
"""

import bisect
import contextlib
import ctypes
import functools
import io
import os
import platform
import struct
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from elftools.dwarf.callframe import CallFrameInfo
from elftools.dwarf.structs import DWARFStructs
from elftools.elf.elffile import ELFFile

STACK_BYTES, MOST_FRAMES = 256 << 10, 64
STOPPING_S = 0.1  # a thread that is deep in a driver may not stop at all

_GETREGS, _DETACH, _SEIZE, _INTERRUPT = 12, 17, 0x4206, 0x4207
_ANY_THREAD = 0x40000000  # __WALL
_SP, _PC = 7, 16  # DWARF's numbers
_PLACES = {
    3: 5,
    6: 4,
    _SP: 19,
    12: 3,
    13: 2,
    14: 1,
    15: 0,
    _PC: 16,
}  # of those that calls preserve, in user_regs_struct
_ARGUMENTS_SIZE = 0x2E  # an instruction that only exceptions need, and that pyelftools refuses
_SORTED_TABLE = b"\x01\x1b\x03\x3b"  # the one layout of .eh_frame_hdr that linkers write


class Library:
    def __init__(self, path: str) -> None:
        self.path, self.name = path, os.path.basename(path)

    @functools.cached_property
    def _elf(self) -> ELFFile:
        return ELFFile(open(self.path, "rb"))  # it is read piece by piece, for as long as devcheck runs

    @functools.cached_property
    def _tables(self) -> tuple[int, Any, CallFrameInfo]:
        index, entries = (self._elf.get_section_by_name(name) for name in (".eh_frame_hdr", ".eh_frame"))
        if index is None or entries is None or not index.data().startswith(_SORTED_TABLE):
            raise LookupError(f"{self.name} has no unwind table")
        structs = DWARFStructs(little_endian=True, dwarf_format=32, address_size=8)
        info = CallFrameInfo(io.BytesIO(entries.data()), entries["sh_size"], entries["sh_addr"], structs, True)
        return index["sh_addr"], memoryview(index.data()[12:]).cast("i"), info

    def rules_at(self, address: int) -> dict[Any, Any]:
        """How to find the caller's registers."""
        base, pairs, info = self._tables
        at = bisect.bisect_right(pairs[::2], address - base) - 1
        entry: Any = info._parse_entry_at(base + pairs[2 * at + 1] - info.address)
        if not 0 <= address - entry["initial_location"] < entry["address_range"]:
            raise LookupError(f"{self.name} has no unwind entry for {address:#x}")
        entry.instructions = [each for each in entry.instructions if each.opcode != _ARGUMENTS_SIZE]
        return [row for row in entry.get_decoded().table if row["pc"] <= address][-1]

    @functools.cache  # noqa: B019  # libraries are kept anyway
    def extent(self, function: str) -> range:
        """The addresses of an exported function."""
        tables: Any = self._elf.get_section_by_name(".gnu.hash") or self._elf.get_section_by_name(".hash")
        symbol = tables and tables.get_symbol(function)
        return range(symbol["st_value"], symbol["st_value"] + symbol["st_size"]) if symbol else range(0)


class NativeFrame(NamedTuple):
    library: Library
    address: int  # within it


_library = functools.cache(Library)


def frames(pid: int, thread: int) -> Iterator[NativeFrame]:
    """Innermost first, as far as they can be told. Raises OSError if the thread cannot be read."""
    if platform.machine() != "x86_64":
        raise OSError(f"it does not know {platform.machine()}")
    with ThreadPoolExecutor(1) as tracer:  # the kernel lets go of a thread, stopped or not, when its tracer ends
        registers, stack = tracer.submit(_copy, pid, thread).result()
    return _unwind(registers, stack, _mappings(pid))


def _copy(pid: int, thread: int) -> tuple[dict[int, int], bytes]:
    _ptrace(_SEIZE, thread)
    _ptrace(_INTERRUPT, thread)
    deadline = time.monotonic() + STOPPING_S
    while not (stop := os.waitid(os.P_PID, thread, os.WSTOPPED | os.WNOHANG | os.WNOWAIT | _ANY_THREAD)):
        if time.monotonic() > deadline:
            raise TimeoutError("the thread did not stop")
        time.sleep(0.0002)
    try:
        saved = (ctypes.c_ulong * 27)()
        _ptrace(_GETREGS, thread, ctypes.addressof(saved))
        registers = {number: saved[place] for number, place in _PLACES.items()}
        with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
            return registers, os.pread(memory.fileno(), STACK_BYTES, registers[_SP])
    finally:
        _ptrace(_DETACH, thread, 0 if stop.si_status >> 8 else stop.si_status)  # a signal came first: pass it on


def _ptrace(request: int, thread: int, data: int = 0) -> None:
    if ctypes.CDLL(None, use_errno=True).ptrace(request, thread, None, ctypes.c_void_p(data)) == -1:
        raise OSError(ctypes.get_errno(), f"ptrace: {os.strerror(ctypes.get_errno())}")


def _mappings(pid: int) -> list[tuple[range, int, str]]:
    """The executable ones, each with the address that its file is loaded at."""
    bases: dict[str, int] = {}
    found = []
    for line in Path(f"/proc/{pid}/maps").read_text(errors="surrogateescape").splitlines():
        span, permissions, offset, *_, path = line.split(maxsplit=5)
        if path.startswith("/"):
            start, end = (int(part, 16) for part in span.split("-"))
            bases.update({} if int(offset, 16) else {path: start})
            if "x" in permissions and path in bases:
                found.append((range(start, end), bases[path], path))
    return found


def _unwind(registers: dict[int, int], stack: bytes, mappings: list[tuple[range, int, str]]) -> Iterator[NativeFrame]:
    top = registers[_SP]
    with contextlib.suppress(Exception):  # such as a frame that has no table, or an instruction that the parser lacks
        for depth in range(MOST_FRAMES):
            address = registers[_PC] - bool(depth)  # a return address may be just past its function
            base, path = next((base, path) for span, base, path in mappings if address in span)
            yield NativeFrame(_library(path), address - base)
            rules = _library(path).rules_at(address - base)
            frame_address = registers[rules["cfa"].reg] + rules["cfa"].offset
            registers = {**registers, _SP: frame_address}
            for number in _PLACES.keys() & rules.keys():
                # An epilogue has restored some registers already, and their places are then below the stack's top.
                if rules[number].type == "OFFSET" and (at := frame_address + rules[number].arg - top) >= 0:
                    (registers[number],) = struct.unpack_from("<Q", stack, at)
                elif rules[number].type not in ("OFFSET", "SAME_VALUE"):
                    registers.pop(number, None)
