"""How each static file server is started: one worker, tuned, with no log."""

import contextlib
import os
import subprocess
from collections.abc import Iterator

from rig import WORK, free_port, running, written
from workload import ROOT

PEERS = ["nginx", "lighttpd", "h2o"]
CERTIFICATE, KEY = WORK / "tls.crt", WORK / "tls.key"


def make_certificate() -> None:
    request = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256"
    subject = "-subj /CN=localhost -addext subjectAltName=DNS:localhost"
    files = ["-keyout", str(KEY), "-out", str(CERTIFICATE)]
    subprocess.run([*request.split(), *subject.split(), *files], check=True, capture_output=True)


def nginx(port: int, settings: str) -> list[str]:
    kinds = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
    temporary = " ".join(f"{kind}_temp_path {WORK}/nginx-{kind};" for kind in kinds)
    text = f"""
        daemon off; worker_processes 1; worker_rlimit_nofile 19000; pid {WORK}/{port}.pid;
        {"user root;" if os.geteuid() == 0 else ""}
        events {{ worker_connections 18000; }}
        http {{ access_log off; sendfile on; tcp_nopush on; keepalive_requests 1000000000;
                {temporary}
                server {{ listen 127.0.0.1:{port} backlog=4096; root {ROOT}; {settings} }} }}"""
    return ["nginx", "-e", "stderr", "-c", written(f"nginx-{port}.conf", text)]


def lighttpd(port: int, tls: bool = False, files: int = 1) -> list[str]:
    text = f"""
        server.document-root = "{ROOT}"
        server.bind = "127.0.0.1"
        server.port = {port}
        server.max-fds = 19000
        server.max-keep-alive-requests = 65535
        server.max-keep-alive-idle = 75
        server.stat-cache-engine = "{"inotify" if files <= 12_000 else "disable"}"
        mimetype.assign = (".bin" => "application/octet-stream")\n"""
    secure = f"""
        server.modules = ("mod_openssl")
        ssl.engine = "enable"
        ssl.read-ahead = "enable"
        ssl.pemfile = "{CERTIFICATE}"
        ssl.privkey = "{KEY}"
        ssl.openssl.ssl-conf-cmd = ("NumTickets" => "1")\n"""
    return ["lighttpd", "-D", "-f", written("lighttpd.conf", text + secure * tls)]


def h2o(port: int, tls: bool = False) -> list[str]:
    secure = f""", "ssl": {{ "certificate-file": "{CERTIFICATE}", "key-file": "{KEY}",
                            "neverbleed": "OFF", "ocsp-update-interval": 0 }}"""
    text = f"""{{ "user": "nobody", "num-threads": 1, "max-connections": 18000,
        "listen": {{ "host": "127.0.0.1", "port": {port} {secure * tls} }},
        "hosts": {{ "localhost": {{ "paths": {{ "/": {{ "file.dir": "{ROOT}" }} }} }} }} }}"""
    return ["h2o", "-c", written("h2o.conf", text)]


def command(name: str, ours: str, port: int, files: int) -> list[str]:
    """A name that is not a peer's is `pagepass` or the path of another build, and then flags."""
    if name == "nginx":
        # Its cache only costs when the files do not fit.
        cache = "open_file_cache max=12000; open_file_cache_valid 60s;"
        return nginx(port, cache if files <= 12_000 else "")
    if name == "lighttpd":
        return lighttpd(port, files=files)
    if name == "h2o":
        return h2o(port)
    program, *flags = name.split()
    ours = ours if program == "pagepass" else program
    return [ours, "serve", str(ROOT), "--listen", f"127.0.0.1:{port}", "--workers", "1", *flags]


@contextlib.contextmanager
def serving(name: str, ours: str, files: int = 1) -> Iterator[tuple[int, int]]:
    """Runs a server until the block ends; yields its pid and port."""
    port = free_port()
    with running(command(name, ours, port, files), port) as pid:
        yield pid, port
