"""An HTTP server on loopback, on which a service's real client meets the faults that a test chooses."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def respond(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if answer := self.server.answer(self):
            status, body = answer[0], (answer[1] if isinstance(answer[1], str) else json.dumps(answer[1])).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)
        else:
            self.rfile.read()
            self.server.hung_up.set()

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = respond

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def mock_server(answer=lambda _: None):
    """`server.answer` gives a request's status and body, or None to say nothing until the client has `hung_up`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.answer, server.hung_up, server.handle_error = answer, threading.Event(), lambda *_: None
        server.address = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
