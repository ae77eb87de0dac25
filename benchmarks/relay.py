"""A relay in front of an HTTP server on loopback, which delays each request and counts the answers' bytes.

Unlike the tests' proxy it passes an answer on as it comes, so a reader that streams a whole file is not held back.
"""

import contextlib
import socket
import socketserver
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field


@dataclass
class Relay:
    """A running one."""

    url: str = ""  # Where it listens.
    sizes: list[int] = field(default_factory=list)  # Of the pieces of the answers so far.


@contextlib.contextmanager
def relay_to(url: str, delay: float) -> Iterator[Relay]:
    relay = Relay()

    def pump(source: socket.socket, target: socket.socket, is_request: bool) -> None:
        buffer = memoryview(bytearray(1 << 20))
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError):
            while size := source.recv_into(buffer):
                if not is_request:
                    relay.sizes.append(size)
                elif bytes(buffer[:4]) in (b"GET ", b"HEAD"):
                    time.sleep(delay)
                target.sendall(buffer[:size])
            target.shutdown(socket.SHUT_WR)

    class Handler(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))) as upstream:
                threading.Thread(target=pump, args=(self.request, upstream, True), daemon=True).start()
                pump(upstream, self.request, False)

    class Server(socketserver.ThreadingTCPServer):
        daemon_threads, request_queue_size = True, 256

    with Server(("127.0.0.1", 0), Handler) as server:
        relay.url = f"http://127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield relay
        finally:
            server.shutdown()
