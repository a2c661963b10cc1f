"""A server sits idle, because nobody has called yet."""

# repro expect: healthy

import signal
import socketserver
import sys

signal.signal(signal.SIGALRM, lambda *_: sys.exit())
signal.alarm(4)
socketserver.TCPServer(("127.0.0.1", 0), socketserver.BaseRequestHandler).serve_forever()
