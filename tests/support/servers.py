"""S3 servers on loopback, and a proxy that breaks the traffic to one."""

import contextlib
import functools
import http.client
import socket
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@functools.cache
def client(url):
    import boto3
    from botocore.config import Config

    config = Config(request_checksum_calculation="when_required", retries={"total_max_attempts": 2})
    return boto3.Session().client("s3", endpoint_url=url, config=config)


@contextlib.contextmanager
def _serving(command, port):
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    url = f"http://127.0.0.1:{port}"
    try:
        deadline = time.monotonic() + 90
        while True:
            try:
                client(url).create_bucket(Bucket="ready")
                client(url).put_object(Bucket="ready", Key="ready", Body=b"ready")
                break
            except Exception:
                if time.monotonic() > deadline or process.poll() is not None:
                    raise
                time.sleep(0.3)
        yield url
    finally:
        process.kill()
        process.wait()


def moto():
    (port,) = free_ports(1)
    return _serving([sys.executable, "-P", Path(__file__).with_name("moto_s3.py"), str(port)], port)


def seaweed(folder):
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = free_ports(len(names))
    command = ["weed", "server", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={folder}", "-s3", "-volume.max=256"]
    command += ["-master.volumeSizeLimitMB=256", "-master.telemetry=false", "-s3.port.iceberg=0"]
    return _serving(command + [f"-{name}={port}" for name, port in zip(names, ports, strict=True)], ports[0])


@contextlib.contextmanager
def http_server(handler):
    server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
    server.handle_error = lambda *_: None
    threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.05}, daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()
        server.server_close()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __getattr__(self, name):
        if name.startswith("do_"):
            return self.serve
        raise AttributeError(name)

    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


@dataclass
class Request:
    method: str
    path: str
    headers: dict
    body: bytes = b""  # Kept only if it has a Content-MD5 to be checked against.


class Proxy:
    """`rule(request)` gives None to pass a request on, a fault's name, an S3 error as (status, code), or a body."""

    def __init__(self, upstream, delay=0.0):
        self.upstream, self.delay = upstream.removeprefix("http://"), delay
        self.rule = lambda request: None
        self.requests = []
        self.etag = None  # If set, the ETags of parts and objects start with it.

    def __enter__(self):
        proxy = self

        class Forward(Handler):
            def serve(self):
                proxy.forward(self)

        self._server = http_server(Forward)
        self.url = self._server.__enter__()
        return self

    def __exit__(self, *error):
        self._server.__exit__(*error)

    def forward(self, handler):
        request = Request(handler.command, handler.path, {k.lower(): v for k, v in handler.headers.items()})
        self.requests.append(request)
        fault, size = self.rule(request), int(request.headers.get("content-length", 0))
        body = handler.rfile.read(size // 2 if fault == "cut upload" else size)
        request.body = body if "content-md5" in request.headers else b""
        if self.etag and request.method == "POST" and body:
            body = body.replace(self.etag.encode(), b"")
            request.headers["content-length"] = str(len(body))
        time.sleep(self.delay)
        if isinstance(fault, bytes):
            handler.answer(200, fault)
            return
        if fault in ("cut upload", "stall"):
            time.sleep(30 if fault == "stall" else 0)
            handler.close_connection = True
            return
        if isinstance(fault, tuple):
            message = f"<Error><Code>{fault[1]}</Code><Message>{request.headers.get('authorization')}</Message></Error>"
            handler.answer(fault[0], message.encode())
            return
        with contextlib.closing(http.client.HTTPConnection(self.upstream)) as upstream:
            upstream.request(
                request.method, request.path, body, {k: v for k, v in request.headers.items() if k != "expect"}
            )
            answer = upstream.getresponse()
            data = answer.read()
        kept = {
            k: v
            for k, v in answer.getheaders()
            if k.lower() not in ("connection", "transfer-encoding", "date", "server")
        }
        if self.etag:
            kept |= {k: f'"{self.etag}{v[1:]}' for k, v in kept.items() if k.lower() == "etag"}
        handler.close_connection = fault is not None
        if fault != "lose answer":
            handler.answer(answer.status, data[: len(data) // 2] if fault == "cut download" else data, kept)
