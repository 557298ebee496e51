"""Run under `unshare -rn`: checks that loopback is the only network, and starts a command."""

import fcntl
import os
import socket
import struct
import sys

SIOCSIFFLAGS, IFF_UP = 0x8914, 1

assert [name for _, name in socket.if_nameindex()] == ["lo"], "not a namespace of its own"
with socket.socket() as handle:
    fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
os.execvp(sys.argv[1], sys.argv[1:])
