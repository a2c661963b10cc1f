"""A server is stopped by a flag and by closing its socket, which does not end an accept() that has begun."""

import contextlib
import socket
import sys
import threading

FIXED = "--fixed" in sys.argv
listener = socket.create_server(("127.0.0.1", 0))
stopping = False


def serve():
    with contextlib.suppress(OSError):
        while not stopping:
            with listener.accept()[0] as connection:
                connection.sendall(b"ready")
                connection.recv(1)


server = threading.Thread(target=serve, name="server")
server.start()
with socket.create_connection(listener.getsockname()) as client:
    client.recv(5)
stopping = True
if FIXED:
    listener.shutdown(socket.SHUT_RDWR)
listener.close()
server.join()
