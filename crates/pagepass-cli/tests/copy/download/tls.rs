//! Certificates that people make by hand, and a server that asks to renegotiate.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Stdio};

use pagepass_testkit::{Daemon, need};

use crate::scene::Scene;

const KEY: &str = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key";

/// `openssl s_server`, and its output from the line after the port on.
struct Server(Child, std::io::Lines<BufReader<std::process::ChildStdout>>);

impl Server {
    fn start(scene: &Scene, flags: &str) -> (Self, String) {
        let mut command = scene.program("openssl");
        command
            .args(format!("s_server -accept 127.0.0.1:0 -cert cert -key key {flags}").split(' '));
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut child = command.spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let mut server = Self(child, lines);
        let port = server.line("ACCEPT").rsplit(':').next().unwrap().to_owned();
        (server, port)
    }

    fn line(&mut self, text: &str) -> String {
        self.1.by_ref().map_while(Result::ok).find(|line| line.contains(text)).unwrap()
    }

    fn type_in(&mut self, text: &str) {
        self.0.stdin.as_ref().unwrap().write_all(text.as_bytes()).unwrap();
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[test]
fn the_servers_own_certificate_may_have_only_a_common_name() {
    need!("openssl");
    for (make, is_for_localhost) in [
        (format!("req -x509 {KEY} -subj /O=x/CN=localhost"), true),
        (
            format!("req {KEY} -subj /CN=localhost > csr; openssl x509 -req -in csr -signkey key"),
            true,
        ),
        (format!("req -x509 {KEY} -subj /CN=other.test"), false),
        (
            format!("req -x509 {KEY} -subj /CN=localhost -addext subjectAltName=DNS:other.test"),
            false,
        ),
    ] {
        let scene = Scene::new();
        scene.sh(&format!("openssl {make} -out cert; echo hello > f"));
        for version in ["-tls1_2", "-tls1_3"] {
            let (_server, port) = Server::start(&scene, &format!("-WWW {version}"));
            let args = format!("--cacert cert https://localhost:{port}/f g");
            if is_for_localhost {
                scene.copy(&args);
                scene.sh("cmp f g; rm g");
            } else {
                scene.fails(&args, 1, "certificate");
            }
        }
    }
}

#[test]
fn a_hello_request_is_ignored() {
    need!("openssl");
    let scene = Scene::new();
    scene.sh(&format!("openssl req -x509 {KEY} -subj /CN=localhost -out cert"));
    let (mut server, port) = Server::start(&scene, "-tls1_2 -msg");
    let args = format!("--cacert cert --retries 0 https://localhost:{port}/f g");
    let mut copy = Daemon::start(&mut scene.command(&args));
    server.line("GET /f");
    server.type_in("r\n");
    server.line("HelloRequest");
    server.type_in("HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\nabc");
    assert_eq!((copy.wait().code(), scene.read("g")), (Some(0), b"abc".to_vec()));
}
