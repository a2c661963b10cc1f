"""A download has no timeout, and the server never answers."""

# repro expect: stalled socket-silent
# repro says: 127.0.0.1

import http.client
import socket

server = socket.create_server(("127.0.0.1", 0))
connection = http.client.HTTPConnection(*server.getsockname())
connection.request("GET", "/shard-7")
connection.getresponse()  # blamed
