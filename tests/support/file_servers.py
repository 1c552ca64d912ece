"""Real file servers on loopback: OpenSSH, moto for S3, and HTTPS that can throttle and cut its replies. Also gpg."""

import getpass
import os
import socket
import ssl
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import trustme

from tests.support.helpers import wait_for
from tests.support.servers import PASSWORD, _program, free_port


@contextmanager
def _listening(command, port):
    def answers():
        assert server.poll() is None, f"{command[0]} has ended"
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            wait_for(answers)
            yield
        finally:
            server.terminate()


@dataclass
class Sshd:
    port: int
    folder: Path  # with the keys `host`, `user` and `stranger`. That of `user` has a passphrase.

    def fingerprint(self, key="host"):
        return subprocess.check_output(["ssh-keygen", "-lf", self.folder / f"{key}.pub"], text=True).split()[1]

    def url(self, path="", key="user", host_key="host", port=None):
        options = f"key_file={self.folder / key}" + (f"&host_key={self.fingerprint(host_key)}" if host_key else "")
        return f"sftp://{getpass.getuser()}:{PASSWORD}@127.0.0.1:{port or self.port}{path}?{options}"


@contextmanager
def sshd():
    program = _program("sshd", "openssh-server")
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)  # which it demands of root
    with tempfile.TemporaryDirectory(prefix="dwtools-server-") as name:
        folder = Path(name)
        for key, passphrase in (("host", ""), ("user", PASSWORD), ("stranger", "")):
            subprocess.run(["ssh-keygen", "-qt", "ed25519", "-a1", "-N", passphrase, "-f", folder / key], check=True)
        port = free_port()
        (folder / "config").write_text(
            f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\n"
            "PidFile none\nStrictModes no\nUsePAM no\nPasswordAuthentication no\nKbdInteractiveAuthentication no\n"
            "Subsystem sftp internal-sftp\nForceCommand internal-sftp\nAllowTcpForwarding no\n"
        )
        with _listening([program, "-De", "-f", folder / "config"], port):
            yield Sshd(port, folder)


@contextmanager
def moto():
    port = free_port()
    with _listening([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)], port):
        yield f"http://127.0.0.1:{port}"


@contextmanager
def cutting(port, after):
    """The port of a relay that drops each connection once the server has sent so many bytes."""

    def pump(source, sink, limit):
        with suppress(OSError):
            while limit > 0 and (block := source.recv(min(65536, limit))):
                sink.sendall(block)
                limit -= len(block)
        for each in (source, sink):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        source.close()

    def relay():
        with suppress(OSError):
            while client := listener.accept()[0]:
                server = socket.create_connection(("127.0.0.1", port))
                for ends in ((client, server, sys.maxsize), (server, client, after)):
                    threading.Thread(target=pump, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=relay, daemon=True).start()
        yield listener.getsockname()[1]
        listener.shutdown(socket.SHUT_RDWR)


class _Handler(SimpleHTTPRequestHandler):
    """Serves a folder. Each GET first takes the next of the server's `faults`, if there is one."""

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.server.requests.append((self.path, self.headers.get("Authorization")))
        fault = self.server.faults.pop(0) if self.server.faults else None
        page = self.server.pages(self.path)
        if fault is None and page is None:
            return super().do_GET()
        body = page or (b"" if isinstance(fault, tuple) else Path(self.translate_path(self.path)).read_bytes())
        status, headers = fault if isinstance(fault, tuple) else (200, {})
        self.send_response(status)
        for name, value in (headers | ({} if fault == "unsized" else {"Content-Length": len(body)})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[: body.find(b"\n", len(body) // 2) + 1] if fault in ("cut", "unsized") else body)

    def do_PUT(self):
        path = Path(self.translate_path(self.path))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(201)
        self.send_header("Content-Length", "0")
        self.end_headers()


@contextmanager
def web(folder):
    folder.mkdir()
    authority = trustme.CA()
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1", "localhost").configure_cert(context)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_Handler, directory=folder)) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        server.folder, server.faults, server.requests, server.pages = folder, [], [], lambda _: None
        server.ca_file = folder.with_name("ca.pem")
        server.url = f"https://127.0.0.1:{server.server_port}"
        authority.cert_pem.write_to_path(server.ca_file)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@contextmanager
def gpg():
    _program("gpg", "gnupg")
    with tempfile.TemporaryDirectory(prefix="gpg-") as home:
        Path(home, "gpg-agent.conf").write_text("default-cache-ttl 0\ns2k-count 65536\n")
        command = ["gpg", "--homedir", home, "--batch", "--pinentry-mode=loopback", "--passphrase", PASSWORD]
        subprocess.run([*command, "--quick-gen-key", "etl", "future-default"], check=True, capture_output=True)
        try:
            yield Path(home)
        finally:
            subprocess.run(["gpgconf", "--homedir", home, "--kill", "gpg-agent"], check=True)


def encrypt(content, *how):
    command = ["gpg", "--batch", "--disable-dirmngr", "--pinentry-mode=loopback", "--passphrase", PASSWORD]
    how = how or ("--encrypt", "--recipient", "etl")
    return subprocess.run([*command, *how], input=content, check=True, capture_output=True).stdout
