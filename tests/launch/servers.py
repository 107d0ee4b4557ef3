"""Small servers and processes for the probes to find and ask."""

import socketserver
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler

from tests.launch.helpers import write_program


@contextmanager
def serving(answer, uds=None, tls=None):
    """Serve `answer(request) -> (status, body)`, and yield the port or the socket's path."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, body = answer(self)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body.encode())

        do_POST = do_GET

        def log_message(self, *_):
            pass

    if uds:
        server = socketserver.UnixStreamServer(str(uds), Handler)
    else:
        server = socketserver.TCPServer(("127.0.0.1", 0), Handler)
    if tls:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
    with server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield uds or server.server_address[1]
        finally:
            server.shutdown()


def healthy(request):
    return (200 if request.path == "/health" else 404), ""


@contextmanager
def idle_vllm(folder, *arguments):
    """A process whose command line reads `vllm serve ...`."""
    program = write_program(folder / "vllm", "import sys; print(flush=True); sys.stdin.read()")
    command = [program, "serve", "m", *map(str, arguments)]
    with subprocess.Popen(command, cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as p:
        p.stdout.readline()
        yield p.pid
