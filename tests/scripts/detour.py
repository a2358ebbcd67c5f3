"""Asks the kernel for things that Rust's safe libraries do not offer.

usage: detour.py route-socket | route-datagram PORT | filtered PROGRAM ARGUMENT...
"""

import ctypes
import os
import socket
import struct
import sys

LOOSE_SOURCE_ROUTE = bytes([1, 131, 7, 4]) + socket.inet_aton("127.0.0.9")
PR_SET_SECCOMP, MODE_FILTER = 22, 2
ALLOW_EVERYTHING = struct.pack("HBBI", 6, 0, 0, 0x7FFF0000)


def main(action: str, *arguments: str) -> None:
    with socket.socket(type=socket.SOCK_DGRAM) as sender:
        if action == "route-socket":
            sender.setsockopt(socket.SOL_IP, socket.IP_OPTIONS, LOOSE_SOURCE_ROUTE)
        elif action == "route-datagram":
            controls = [(socket.SOL_IP, socket.IP_TTL, struct.pack("i", 9))]
            peer = ("127.0.0.1", int(arguments[0]))
            sender.sendmsg([b"x"], controls, 0, peer)
            print("a harmless control message passed", file=sys.stderr)
            controls.append((socket.SOL_IP, socket.IP_RETOPTS, LOOSE_SOURCE_ROUTE))
            sender.sendmsg([b"x"], controls, 0, peer)
    if action == "filtered":
        code = ctypes.create_string_buffer(ALLOW_EVERYTHING)
        program = struct.pack("HP", 1, ctypes.addressof(code))
        if ctypes.CDLL(None).prctl(PR_SET_SECCOMP, MODE_FILTER, program) != 0:
            sys.exit("the filter was refused")
        os.execv(arguments[0], arguments)


main(*sys.argv[1:])
