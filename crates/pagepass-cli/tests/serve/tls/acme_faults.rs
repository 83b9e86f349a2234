//! ACME when the authority is busy, and when settings or the machine change.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use pagepass_testkit::{Daemon, is_root, need, skip};
use pagepass_tls::{Certificates, Client, Identity, Stream, Version};

use super::acme::Pebble;
use crate::support::{F, Server, Site};

/// Stands before pebble, notes each request, and answers 503 for certificates while told to.
#[derive(Default)]
struct Front {
    /// Each as its path and its payload.
    requests: Mutex<Vec<String>>,
    /// The fields of the 503.
    refusal: Mutex<Option<&'static str>>,
}

impl Front {
    fn start(pebble: &mut Pebble) -> Arc<Self> {
        let (front, listener) = (Arc::<Self>::default(), TcpListener::bind("127.0.0.1:0").unwrap());
        let behind = std::mem::replace(&mut pebble.api, listener.local_addr().unwrap().port());
        let pem = pebble.home.beside("pebble.pem");
        let own = Certificates::new(vec![Identity::load(pem.as_ref(), pem.as_ref()).unwrap()]);
        let tls = pagepass_tls::Server::new(own, &[], Version::Tls12).unwrap();
        let shared = Arc::clone(&front);
        thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let client = Stream::new(tls.accept().unwrap(), socket);
                let _ = client.and_then(|client| shared.answer(client, behind));
            }
        });
        front
    }

    fn answer(&self, client: Stream<TcpStream>, behind: u16) -> std::io::Result<()> {
        let (mut client, mut head, mut len) = (BufReader::new(client), String::new(), 0);
        for line in (&mut client).lines().map_while(Result::ok).take_while(|line| !line.is_empty())
        {
            len = line.strip_prefix("Content-Length: ").map_or(len, |len| len.parse().unwrap());
            head += &format!("{line}\r\n");
        }
        let mut body = vec![0; len];
        client.read_exact(&mut body)?;
        let signed: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
        let payload = BASE64_URL_SAFE_NO_PAD.decode(signed["payload"].as_str().unwrap_or_default());
        let path = head.split(' ').nth(1).unwrap_or_default();
        let mut answer = Vec::new();
        if let Some(fields) = self.refusal.lock().unwrap().filter(|_| path.starts_with("/certZ")) {
            write!(answer, "HTTP/1.1 503 Busy\r\n{fields}Content-Length: 0\r\n\r\n")?;
        } else {
            let socket = TcpStream::connect(("127.0.0.1", behind))?;
            let mut pebble = Stream::new(Client::unverified().connect("localhost")?, socket)?;
            pebble.write_all(&[head.as_bytes(), b"Connection: close\r\n\r\n", &body].concat())?;
            pebble.flush()?;
            let _ = pebble.read_to_end(&mut answer);
        }
        // Pebble refuses some nonces on purpose.
        if !answer.starts_with(b"HTTP/1.1 400") {
            let payload = String::from_utf8(payload.unwrap()).unwrap();
            self.requests.lock().unwrap().push(format!("{path} {payload}"));
        }
        client.get_mut().write_all(&answer).and_then(|()| client.get_mut().close())
    }

    fn count(&self, is_meant: impl Fn(&str) -> bool) -> usize {
        self.requests.lock().unwrap().iter().filter(|request| is_meant(request)).count()
    }
}

fn restart(pebble: &Pebble, server: Server, flags: &[&str]) -> Server {
    drop(server.daemon);
    pebble.serve(server.site, flags)
}

#[test]
fn one_order_outlives_refusals_and_restarts_and_so_does_retry_after() {
    need!("pebble", "curl");
    let mut pebble = Pebble::new();
    let trust = pebble.start(90 * 86_400);
    let front = Front::start(&mut pebble);
    *front.refusal.lock().unwrap() = Some("");
    let server = pebble.serve(Site::new(), &[]);
    server.daemon.line("status 503; next try in 15s");
    *front.refusal.lock().unwrap() = Some("Retry-After: 2\r\n");
    server.reload();
    server.daemon.nth_line(1, "status 503");
    let refused_at = std::time::Instant::now();

    *front.refusal.lock().unwrap() = None;
    let server = restart(&pebble, server, &[]);
    server.daemon.line("got a certificate");
    assert!(refused_at.elapsed().as_secs_f64() > 1.5);
    assert_eq!(trust.connect(&server).get("/F").unwrap(), F);
    for path in ["/order-plz", "/finalize-order"] {
        assert_eq!(front.count(|request| request.starts_with(path)), 1, "{path}");
    }
}

#[test]
fn a_changed_email_reaches_the_account_without_a_new_certificate() {
    need!("pebble", "curl");
    let mut pebble = Pebble::new();
    pebble.start(90 * 86_400);
    let front = Front::start(&mut pebble);
    let server = pebble.serve(Site::new(), &["--acme-email=old@example.com"]);
    server.daemon.line("contact is now old@example.com");
    let server = restart(&pebble, server, &["--acme-email=new@example.com"]);
    server.daemon.line("contact is now new@example.com");
    let is_update =
        |it: &str| it.starts_with("/my-account/") && it.contains("mailto:new@example.com");
    assert_eq!((front.count(is_update), front.count(|it| it.starts_with("/order-plz"))), (1, 1));
}

#[test]
fn the_state_that_version_0_1_0_wrote_is_used_as_it_is() {
    let (pebble, site) = (Pebble::new(), Site::new());
    let old = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/serve/tls/version-0.1.0");
    fs::create_dir_all(pebble.stored(&site, "")).unwrap();
    let names = ["account.der", "certificate.pem"];
    names.iter().for_each(|name| _ = fs::copy(old.join(name), pebble.stored(&site, name)).unwrap());
    let server = pebble.serve(site, &[]);
    let stored = Identity::from_pem(&fs::read(old.join("certificate.pem")).unwrap()).unwrap();
    let session = Client::pinned(stored.fingerprint()).connect("localhost").unwrap();
    Stream::new(session, server.connect().0.into_inner()).unwrap();
    assert!(server.reload().ends_with("reloaded"));
    assert!(!server.daemon.lines().concat().contains("no new certificate"));
    for name in names {
        assert_eq!(
            fs::read(pebble.stored(&server, name)).unwrap(),
            fs::read(old.join(name)).unwrap()
        );
    }
}

/// A name server on a loopback address of its own. It knows every name as 127.0.0.1, or none.
fn name_server(knows: bool, is_over: Arc<AtomicBool>) -> Option<String> {
    let ip = format!("127.53.{}.{}", fastrand::u8(..), fastrand::u8(1..255));
    let socket = UdpSocket::bind((&*ip, 53)).ok()?;
    socket.set_read_timeout(Some(std::time::Duration::from_millis(100))).unwrap();
    thread::spawn(move || {
        while !is_over.load(Relaxed) {
            let mut query = [0; 512];
            let Ok((len, client)) = socket.recv_from(&mut query) else { continue };
            let (mut answer, is_found) = (query[..len].to_vec(), knows && query[len - 3] == 1);
            (answer[2], answer[3], answer[7]) =
                (0x81, if knows { 0x80 } else { 0x83 }, is_found.into());
            if is_found {
                answer.extend(b"\xc0\x0c\0\x01\0\x01\0\0\0\0\0\x04\x7f\0\0\x01");
            }
            socket.send_to(&answer, client).unwrap();
        }
    });
    Some(format!("nameserver {ip}\n"))
}

#[test]
fn a_confined_server_finds_its_authority_after_resolv_conf_is_replaced() {
    need!("pebble", "curl", "unshare");
    let is_over = Arc::new(AtomicBool::new(false));
    let servers = [false, true].map(|knows| name_server(knows, Arc::clone(&is_over)));
    let can_mount = Command::new("unshare").args(["-m", "true"]).status().unwrap().success();
    let ([Some(ignorant), Some(knowing)], true) = (servers, is_root() && can_mount) else {
        skip!("it takes root to replace /etc and to listen on port 53");
    };
    let (mut pebble, site) = (Pebble::new(), Site::new());
    pebble.start(86_400);
    site.write_beside("etc/nsswitch.conf", "hosts: dns\n");
    site.write_beside("etc/resolv.conf", ignorant);
    let mut plain = pebble.command(&site, "authority.test");
    let mut command = Command::new("unshare");
    command.args(["-m", "sh", "-c", r#"mount --bind etc /etc && exec "$@""#, "sh"]);
    command.arg(plain.arg("--sandbox").get_program()).args(plain.get_args());
    command.env("no_proxy", "*").current_dir(site.beside(""));
    let daemon = Daemon::start(&mut command);
    assert!(!daemon.line("confined").contains("/etc"));
    daemon.line("authority.test does not resolve");
    fs::rename(site.write_beside("etc/new", knowing), site.beside("etc/resolv.conf")).unwrap();
    daemon.signal(pagepass_testkit::Signal::HUP);
    daemon.line("got a certificate");
    is_over.store(true, Relaxed);
}
