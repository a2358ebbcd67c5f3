"""Opens a file or connects through io_uring, which passes no system call that a probe could watch.

usage: uring.py inline|async|sqpoll open PATH | connect PORT
"""

import ctypes
import mmap
import os
import socket
import struct
import sys

SYS_SETUP, SYS_ENTER = 425, 426
SETUP_SQPOLL, SQE_ASYNC = 2, 16
ENTER_WAIT_AND_WAKE = 3
OP_CONNECT, OP_OPENAT = 16, 18
AT_FDCWD = -100
SQES_OFFSET = 0x10000000


def submit(manner: str, opcode: int, fd: int, offset: int, data: bytes) -> int:
    libc = ctypes.CDLL(None, use_errno=True)
    params = ctypes.create_string_buffer(120)
    struct.pack_into("I", params, 8, SETUP_SQPOLL if manner == "sqpoll" else 0)
    ring = libc.syscall(SYS_SETUP, 1, params)
    (tail,) = struct.unpack_from("I", params, 44)
    (completions,) = struct.unpack_from("I", params, 100)
    rings = mmap.mmap(ring, 4096)
    entries = mmap.mmap(ring, 64, offset=SQES_OFFSET)

    buffer = ctypes.create_string_buffer(data)
    flags = SQE_ASYNC if manner == "async" else 0
    struct.pack_into("BBHiQQ", entries, 0, opcode, flags, 0, fd, offset, ctypes.addressof(buffer))
    struct.pack_into("I", rings, tail, 1)
    libc.syscall(SYS_ENTER, ring, 1, 1, ENTER_WAIT_AND_WAKE, None, ctypes.c_size_t(0))
    return int(struct.unpack_from("i", rings, completions + 8)[0])


def main(manner: str, action: str, target: str) -> None:
    if action == "open":
        result = submit(manner, OP_OPENAT, AT_FDCWD, 0, target.encode())
    else:
        with socket.socket() as stream:
            port = int(target).to_bytes(2, "big")
            address = struct.pack("H2s4s8x", socket.AF_INET, port, socket.inet_aton("127.0.0.1"))
            result = submit(manner, OP_CONNECT, stream.fileno(), len(address), address)
    if result < 0:
        sys.exit(os.strerror(-result))


main(*sys.argv[1:])
