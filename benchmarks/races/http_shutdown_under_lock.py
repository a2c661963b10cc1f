"""An HTTP server is shut down under a lock that its handler takes after it has replied."""

import http.client
import http.server
import sys
import threading

FIXED = "--fixed" in sys.argv
lock, served = threading.Lock(), []


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(204)
        self.end_headers()
        with lock:
            served.append(self.path)


server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
threading.Thread(target=server.serve_forever, name="http").start()
connection = http.client.HTTPConnection(*server.server_address)
connection.request("GET", "/")
connection.getresponse().read()
if FIXED:
    server.shutdown()
with lock:
    if not FIXED:
        server.shutdown()
    print(served)
