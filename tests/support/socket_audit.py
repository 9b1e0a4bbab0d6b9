"""Runs CLI commands with an audit hook that logs and blocks network calls: LOG_PATH COMMAND_LINE..."""

import shlex
import socket
import sys
from pathlib import Path

LOOKUP_EVENTS = {"socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr", "socket.getnameinfo"}
SOCKET_EVENTS = {"socket.connect", "socket.bind", "socket.sendto", "socket.sendmsg"}


def block_network_call(event, arguments):
    # Loader workers pass shared memory handles through Unix sockets, which are local.
    if event in LOOKUP_EVENTS or (event in SOCKET_EVENTS and arguments[0].family != socket.AF_UNIX):
        with Path(sys.argv[1]).open("a") as log_file:  # a library may catch the exception
            print(event, file=log_file)
        raise PermissionError(event)


if __name__ == "__main__":
    sys.addaudithook(block_network_call)  # forked workers inherit it
    from psyolo.cli.main import main

    for command_line in sys.argv[2:]:
        main(shlex.split(command_line))
