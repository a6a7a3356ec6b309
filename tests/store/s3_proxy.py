"""Stands between a store and the real S3 server, and spoils chosen requests."""

import http.client
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

CONFLICT = b"<Error><Code>ConditionalRequestConflict</Code><Message>Try again</Message></Error>"


class S3Proxy(ThreadingHTTPServer):
    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = upstream.removeprefix("http://")
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.faults = {}
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def spoil(self, method, key, *faults):
        """The next such requests each meet a fault: "conflict", "request lost" or "reply lost"."""
        self.faults[method, key] = pending = list(faults)
        return pending

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        key = self.path.split("/", 3)[-1]  # after the bucket and the prefix
        pending = self.server.faults.get((self.command, key))
        fault = pending.pop(0) if pending else None
        status, headers, reply = 409, [("Content-Length", len(CONFLICT))], CONFLICT
        if fault in (None, "reply lost"):
            upstream = http.client.HTTPConnection(self.server.upstream)
            upstream.request(self.command, self.path, body, dict(self.headers))
            response = upstream.getresponse()
            status, headers, reply = response.status, response.getheaders(), response.read()
            upstream.close()
        if fault in ("request lost", "reply lost"):
            self.rfile.read()  # until the client gives up
            return
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("transfer-encoding", "connection"):
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(reply)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay
