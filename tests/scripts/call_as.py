"""Has a process make one system call, as an attacker who controlled it would, and prints the outcome.

usage: call_as.py PID NAME ARGUMENT...    An argument is a number or a path. For x86-64.
"""

import ctypes
import errno
import os
import sys

CALLS = {"open": 2, "execve": 59, "kill": 62, "unlink": 87, "ptrace": 101, "setuid": 105}
STEP, GET_REGISTERS, SET_REGISTERS, DETACH, SEIZE, INTERRUPT = 9, 12, 13, 17, 0x4206, 0x4207
# Indices in the kernel's `user_regs_struct`.
RAX, RDX, RSI, RDI, ORIG_RAX, RIP, RSP = 10, 12, 13, 14, 15, 16, 19
SYSCALL_LENGTH = 2
Registers = ctypes.c_long * 27

pid, name, *arguments = int(sys.argv[1]), *sys.argv[2:]
libc = ctypes.CDLL(None, use_errno=True)


def trace(request: int, registers: Registers | None = None) -> None:
    if libc.ptrace(request, pid, None, registers) != 0:
        raise OSError(ctypes.get_errno(), f"ptrace request {request}")


def stop_in_a_system_call() -> Registers:
    while True:
        trace(SEIZE)
        trace(INTERRUPT)
        os.waitpid(pid, 0)
        trace(GET_REGISTERS, registers := Registers())
        if registers[ORIG_RAX] >= 0:
            return registers
        trace(DETACH)


saved = stop_in_a_system_call()
call = Registers(*saved)
call[RAX], call[ORIG_RAX], call[RIP] = CALLS[name], -1, saved[RIP] - SYSCALL_LENGTH
for register, argument in zip((RDI, RSI, RDX), [*arguments, "0", "0"], strict=False):
    if argument.isdigit():
        call[register] = int(argument)
    else:
        call[register] = saved[RSP] - 4096
        with open(f"/proc/{pid}/mem", "r+b", buffering=0) as memory:
            os.pwrite(memory.fileno(), os.fsencode(argument) + b"\0", call[register])
trace(SET_REGISTERS, call)
trace(STEP)
os.waitpid(pid, 0)
trace(GET_REGISTERS, call)
trace(SET_REGISTERS, saved)
trace(DETACH)
print("ok" if call[RAX] >= 0 else errno.errorcode[-call[RAX]], end="")
