"""Ask a running server whether it is healthy, wherever its arguments made it listen."""

import http.client
import socket
import ssl

from patcher.errors import UserError
from patcher.serve.launch.arguments import Arguments, read_arguments
from patcher.serve.launch.flags import find_flags, without
from patcher.serve.launch.process import ServerProcess

_LOOPBACK = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}
_DEFAULT_PORTS = {"--port": 8000, "--data-parallel-supervisor-port": 9256}


class Unhealthy(UserError):
    exit_code = 1  # Docker reserves 2.


def probe(server: ServerProcess, timeout: float) -> str:
    """Say what was found healthy, or raise Unhealthy."""
    try:
        arguments = _arguments_in_force(server)
        if arguments.uses("--headless"):
            return "running headless, with no API to ask"
        address = _address(arguments, server)
    except (UserError, ValueError) as error:
        raise Unhealthy(f"cannot tell where the server listens: {error}") from None
    where = address if isinstance(address, str) else f"{address[0]} port {address[1]}"
    try:
        with _connect(address, timeout) as connection:
            # Neither gRPC nor a server that demands a client certificate would answer a GET.
            if arguments.uses("--grpc") or arguments.value("--ssl-cert-reqs") == "2":
                return f"{where} accepts connections"
            status = _health_status(connection, tls=bool(arguments.uses("--ssl-certfile")))
    except (OSError, http.client.HTTPException) as error:
        raise Unhealthy(f"no answer from {where}: {error}") from None
    if status != http.client.OK:
        raise Unhealthy(f"/health on {where} answered {status}")
    return f"/health on {where} answered {status}"


def _arguments_in_force(server: ServerProcess) -> Arguments:
    # vLLM ignores `--config=file`, so a port in that file is not in force.
    ignored = [f for f in find_flags(server.words) if f.name == "--config" and len(f.span) == 1]
    return read_arguments(without(server.words, ignored), server.directory)


def _address(arguments: Arguments, server: ServerProcess) -> str | tuple[str, int]:
    if path := arguments.value("--uds"):
        return str(server.directory / path)
    supervised = arguments.uses("--data-parallel-multi-port-external-lb")
    port_flag = "--data-parallel-supervisor-port" if supervised else "--port"
    host = arguments.value("--host") or ""
    return _LOOPBACK.get(host, host), int(arguments.value(port_flag) or _DEFAULT_PORTS[port_flag])


def _connect(address: str | tuple[str, int], timeout: float) -> socket.socket:
    """A direct connection, whatever the proxy variables say."""
    if not isinstance(address, str):
        return socket.create_connection(address, timeout)
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(timeout)
    try:
        connection.connect(address)
    except OSError:
        connection.close()
        raise
    return connection


def _health_status(connection: socket.socket, tls: bool) -> int:
    if tls:
        # The certificate names the public host, not loopback, and nothing secret is sent.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
        connection = context.wrap_socket(connection)
    client = http.client.HTTPConnection("localhost")
    client.sock = connection
    with connection:
        client.request("GET", "/health")
        with client.getresponse() as response:
            return response.status
