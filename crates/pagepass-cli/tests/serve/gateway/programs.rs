//! Other people's servers and clients, through the gateway.

use std::process::Command;

use pagepass_testkit::{Daemon, assert_same, bytes, need, run, skip};

use super::upstream::*;
use crate::support::{Server, Site};
use crate::tls::secure;

/// Debian's, which has the packages of `.ci/packages/gateway.txt`.
const PYTHON: &str = "/usr/bin/python3";

macro_rules! need_module {
    ($name:literal) => {
        let import = Command::new(PYTHON).args(["-c", concat!("import ", $name)]).output();
        if !import.is_ok_and(|output| output.status.success()) {
            assert!(std::env::var_os("PAGEPASS_TEST_TOOLS").is_none(), "{} is missing", $name);
            skip!("Python has no {} (scripts/test installs it)", $name);
        }
    };
}

const WSGI: &str = r#"
import os, subprocess
def app(environ, start):
    body = environ["wsgi.input"].read()
    if not environ["PATH_INFO"].startswith("/git/"):
        start("200 OK", [("Scheme", environ["wsgi.url_scheme"])])
        return (body[at:at + 50000] for at in range(0, len(body), 50000))
    cgi = {key: value for key, value in environ.items() if isinstance(value, str)}
    cgi.update(os.environ, GIT_PROJECT_ROOT=".", GIT_HTTP_EXPORT_ALL="1", REMOTE_USER="a", CONTENT_LENGTH=str(len(body)))
    output = subprocess.run(["git", "http-backend"], input=body, env=cgi, capture_output=True).stdout
    head, body = output.split(b"\r\n\r\n", 1)
    fields = dict(line.split(": ", 1) for line in head.decode().split("\r\n"))
    start(fields.pop("Status", "200 OK"), list(fields.items()))
    return [body]
"#;

/// gunicorn with one synchronous worker, behind HTTPS.
fn gunicorn() -> (Server, Daemon) {
    let site = Site::new();
    site.write_beside("app.py", WSGI);
    let mut command = Command::new("gunicorn");
    command
        .args(["--bind", "127.0.0.1:0", "--timeout", "20", "app:app"])
        .current_dir(site.beside(""));
    let app = Daemon::start(&mut command);
    let proxy = format!("--proxy=/=http://{}", app.address("Listening at"));
    (secure(site, &[&proxy]), app)
}

fn stop(mut app: Daemon) {
    app.signal(pagepass_testkit::Signal::INT);
    app.wait();
}

fn shell(server: &Server, script: &str) -> Vec<u8> {
    let mut sh = Command::new("sh");
    sh.args(["-ec", script]).current_dir(server.beside("")).env("HOME", server.beside(""));
    sh.env("URL", format!("https://localhost:{}", server.address.port())).env("no_proxy", "*");
    run(sh.env("GIT_SSL_CAINFO", server.beside("site.pem")).env("CURL_CA_BUNDLE", "site.pem"))
        .stdout
}

#[test]
fn curl_posts_to_gunicorn_while_a_slow_client_holds_no_worker() {
    need!("gunicorn", "curl");
    let ((server, app), body) = (gunicorn(), bytes(1, 4_000_001));
    server.write_beside("body", &body);
    let mut slow = crate::tls::client::Trust::of(&server).connect(&server);
    slow.send("POST /a HTTP/1.1\r\nHost: a\r\nContent-Length: 100\r\n\r\nslow").unwrap();
    for flags in [
        "--http2 --data-binary @body",
        "--http1.1 --data-binary @body",
        "--http2 -T - <body",
        "--http1.1 -T - <body",
    ] {
        assert_same(&shell(&server, &format!("curl -qsSf -m 15 -D head $URL/a {flags}")), &body);
        shell(&server, "grep -qi '^scheme: https' head");
    }
    stop(app);
}

#[test]
fn git_pushes_and_clones() {
    need!("gunicorn", "git");
    let ((server, app), body) = (gunicorn(), bytes(2, 3 << 20));
    server.write_beside("work/data", &body);
    let script = "git init -q --bare -b main git/a.git; cd work; git init -q -b main; git add .
        git -c user.name=a -c user.email=a@test commit -qm a
        git -c http.version=HTTP/1.1 push -q $URL/git/a.git main
        git -c http.version=HTTP/2 clone -q $URL/git/a.git ../copy; cat ../copy/data";
    assert_same(&shell(&server, script), &body);
    stop(app);
}

/// Runs `script`, which prints its server's address, reads the gateway's, and then is its client.
fn converse(script: &str, scheme: &str, is_secure: bool) {
    use std::io::Write;
    let (reader, mut writer) = std::io::pipe().unwrap();
    let mut python =
        Daemon::start(Command::new(PYTHON).args(["-c", script]).env("no_proxy", "*").stdin(reader));
    let proxy = format!("--proxy=/={scheme}://{}", python.address("listening"));
    let server =
        if is_secure { secure(Site::new(), &[&proxy]) } else { Site::new().serve(&[&proxy]) };
    let cacert = if is_secure { server.beside("site.pem") } else { String::new() };
    writeln!(writer, "localhost:{},{cacert}", server.address.port()).unwrap();
    assert!(python.wait().success(), "{:#?}\n{:#?}", python.lines(), server.daemon.lines());
}

#[test]
fn websockets_talk_through_a_tunnel() {
    need_module!("websockets");
    let script = r#"
import asyncio, os, ssl, sys, websockets
async def echo(socket):
    async for message in socket:
        await socket.send(message)
async def main():
    async with websockets.serve(echo, "127.0.0.1", 0, max_size=None, subprotocols=["chat"]) as server:
        print("listening 127.0.0.1:%d" % server.sockets[0].getsockname()[1], file=sys.stderr)
        address, cacert = input().split(",")
        url, context = ("wss", ssl.create_default_context(cafile=cacert)) if cacert else ("ws", None)
        async with websockets.connect(f"{url}://{address}/a", ssl=context, max_size=None, subprotocols=["chat"]) as socket:
            assert socket.subprotocol == "chat"
            for message in ["hello", os.urandom(3 << 20), "", os.urandom(20000)]:
                await socket.send(message)
                assert await socket.recv() == message
            await (await socket.ping())
        assert socket.close_code == 1000
asyncio.run(main())
"#;
    [false, true].into_iter().for_each(|is_secure| converse(script, "http", is_secure));
}

#[test]
fn grpc_calls_of_every_kind_keep_their_streams_trailers_and_cancels() {
    need_module!("grpc");
    let script = r#"
import grpc, os, queue, sys, threading
from concurrent.futures import ThreadPoolExecutor
cancelled = threading.Event()
def unary(request, context):
    context.set_trailing_metadata([("seen", dict(context.invocation_metadata()).get("own", ""))])
    if request == b"fail":
        context.abort(grpc.StatusCode.NOT_FOUND, "no such thing")
    return request
def endless(request, context):
    context.add_callback(cancelled.set)
    yield b"first"
    cancelled.wait()
server = grpc.server(ThreadPoolExecutor(40))
server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("t", {
    "Unary": grpc.unary_unary_rpc_method_handler(unary),
    "Sum": grpc.stream_unary_rpc_method_handler(lambda parts, _: b"%d" % sum(map(len, parts))),
    "Chat": grpc.stream_stream_rpc_method_handler(lambda parts, _: parts),
    "Endless": grpc.unary_stream_rpc_method_handler(endless),
})])
print("listening 127.0.0.1:%d" % server.add_insecure_port("127.0.0.1:0"), file=sys.stderr)
server.start()
address, cacert = input().split(",")
trust = cacert and grpc.ssl_channel_credentials(open(cacert, "rb").read())
channel = grpc.secure_channel(address, trust) if trust else grpc.insecure_channel(address)
call = channel.unary_unary("/t/Unary")
for body in [b"", b"small", os.urandom(3 << 20)] * 2:
    reply, details = call.with_call(body, metadata=[("own", "mine")], timeout=30)
    assert reply == body and dict(details.trailing_metadata())["seen"] == "mine"
many = [(body, call.future(body, timeout=30)) for body in map(os.urandom, [100000] * 30)]
assert all(future.result() == body for body, future in many)
failed = call.future(b"fail")
assert (failed.code(), failed.details()) == (grpc.StatusCode.NOT_FOUND, "no such thing")
assert channel.unary_unary("/t/None").future(b"").code() == grpc.StatusCode.UNIMPLEMENTED
assert channel.stream_unary("/t/Sum")(iter([bytes(1 << 20)] * 20), timeout=30) == b"20971520"
said = queue.Queue()
chat = channel.stream_stream("/t/Chat")(iter(said.get, None), timeout=30)
for body in [b"a", os.urandom(200000), b"c"] * 10:
    said.put(body)
    assert next(chat) == body
said.put(None)
assert list(chat) == [] and chat.code() == grpc.StatusCode.OK
stream = channel.unary_stream("/t/Endless")(b"")
assert next(stream) == b"first" and stream.cancel() and cancelled.wait(30)
server.stop(0).wait()
assert call.future(b"", timeout=30).code() == grpc.StatusCode.UNAVAILABLE
"#;
    [false, true].into_iter().for_each(|is_secure| converse(script, "grpc", is_secure));
}

#[test]
fn the_httpwg_suite_passes_in_full_through_the_gateway() {
    need!("httpwg");
    let upstream = Upstream::named("hello");
    let site = Site::new();
    let mut command = site.command(&["--listen", "0", "--proxy", &upstream.to_string()]);
    crate::http2::programs::passes_httpwg(&site.start(&mut command));
}

#[test]
fn h2load_loses_no_request_to_an_upstream_of_either_version() {
    need!("h2load");
    let site = Site::new();
    site.write("large", bytes(1, 100_000));
    let inner = site.serve(&[]);
    for (scheme, flag) in [("http", "-m16"), ("h2c", "-m16"), ("h2c", "--h1")] {
        let proxy = format!("--proxy=/api={scheme}://{}/", inner.address);
        let server = Site::new().serve(&[&proxy, "--workers", "2"]);
        let mut h2load = Command::new("h2load");
        h2load.args(["-n600", "-c4", flag, &server.url("/api/F"), &server.url("/api/large")]);
        let report = String::from_utf8(run(&mut h2load).stdout).unwrap();
        assert!(report.contains(" 600 2xx") && report.contains("(30003000) data"), "{report}");
    }
}
