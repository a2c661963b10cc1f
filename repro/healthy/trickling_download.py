"""A download is very slow, but bytes keep arriving."""

# repro expect: healthy

import socket
import threading
import time


def serve(connection):
    with connection:
        for _ in range(8):
            time.sleep(0.5)
            connection.send(b"x")


server = socket.create_server(("127.0.0.1", 0))
client = socket.create_connection(server.getsockname())
threading.Thread(target=serve, args=(server.accept()[0],)).start()
while client.recv(1024):
    pass
