//! Against pebble, Let's Encrypt's test authority, which really connects to validate.

use std::fs;
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use pagepass_testkit::{Daemon, eventually, free_address, is_root, need, run};
use serde_json::json;

use super::certify;
use super::client::Trust;
use crate::support::{F, Server, Site};

pub struct Pebble {
    /// Holds its files.
    pub home: Site,
    /// Its own two, and the two on which it validates.
    pub api: u16,
    management: u16,
    https: u16,
    http: u16,
    daemon: Option<Daemon>,
}

impl Pebble {
    pub fn new() -> Self {
        let [api, management, https, http] = [(); 4].map(|()| free_address().port());
        let home = Site::new();
        certify(&home, "pebble", &["localhost", "authority.test"]);
        Self { home, api, management, https, http, daemon: None }
    }

    /// Starts it, to issue certificates that last this many seconds. Returns trust in its root.
    pub fn start(&mut self, validity: u32) -> Trust {
        let pem = self.home.beside("pebble.pem");
        let config = json!({ "pebble": {
            "listenAddress": format!("127.0.0.1:{}", self.api),
            "managementListenAddress": format!("127.0.0.1:{}", self.management),
            "certificate": pem, "privateKey": pem,
            "tlsPort": self.https, "httpPort": self.http,
            "certificateValidityPeriod": validity,
        }});
        let mut command = Command::new("pebble");
        command.args(["-strict", "-config", &self.home.write_beside("config", config.to_string())]);
        let settings = [("VA_NOSLEEP", "1"), ("WFE_NONCEREJECT", "20"), ("AUTHZREUSE", "50")];
        command.env_clear().envs(settings.map(|(name, value)| (format!("PEBBLE_{name}"), value)));
        self.daemon = Some(Daemon::start(command.stdout(Stdio::null())));
        let listens = |port| TcpStream::connect(("127.0.0.1", port)).is_ok();
        eventually("pebble listens", || listens(self.api) && listens(self.management));

        let (url, root) = (
            format!("https://localhost:{}/roots/0", self.management),
            self.home.beside("root.pem"),
        );
        run(Command::new("curl").args([
            "-qsSf",
            "--noproxy",
            "*",
            "--cacert",
            &pem,
            "-o",
            &root,
            &url,
        ]));
        Trust::new(&[&root])
    }

    /// `serve`, which knows pebble by this name.
    pub fn command(&self, site: &Site, name: &str) -> Command {
        let mut command = site.command(&["root", "--acme=LocalHost.", "--acme-state=state"]);
        command.arg(format!("--acme-directory=https://{name}:{}/dir", self.api));
        command.arg(format!("--acme-cacert={}", self.home.beside("pebble.pem")));
        command.args([format!("--listen={}", self.https), format!("--listen-http={}", self.http)]);
        command
    }

    pub fn serve(&self, site: Site, flags: &[&str]) -> Server {
        let mut command = self.command(&site, "localhost");
        site.start(command.args(flags))
    }

    pub fn stored(&self, site: &Site, name: &str) -> PathBuf {
        site.beside(&format!("state/v1/localhost-{}-dir/{name}", self.api)).into()
    }
}

#[test]
fn each_challenge_earns_a_certificate_that_a_restart_reuses() {
    need!("pebble", "curl");
    let mut pebble = Pebble::new();
    let trust = pebble.start(90 * 86_400);
    let earn = |challenge| {
        let server = pebble.serve(Site::new(), &[challenge, "--acme-email=admin@example.com"]);
        let outcome = server.daemon.line("certificate for localhost");
        assert!(outcome.contains("got a certificate"), "{outcome}");
        assert_eq!(trust.connect(&server).get("/F").unwrap(), F);
        server.site
    };
    earn("--acme-challenge=http-01");
    let site = earn("--acme-challenge=tls-alpn-01");
    for name in ["account.der", "certificate.pem"] {
        assert_eq!(
            fs::metadata(pebble.stored(&site, name)).unwrap().permissions().mode() & 0o777,
            0o600
        );
    }

    pebble.daemon = None;
    let server = pebble.serve(site, &[]);
    assert_eq!(trust.connect(&server).get("/F").unwrap(), F);
    assert!(server.reload().ends_with("reloaded"));
    assert!(!server.daemon.lines().concat().contains("no new certificate"));
}

#[test]
fn a_confined_server_renews_its_certificate_while_its_connections_go_on() {
    need!("pebble", "curl");
    let mut pebble = Pebble::new();
    pebble.start(4);
    let site = Site::new();
    fs::set_permissions(site.beside(""), PermissionsExt::from_mode(0o755)).unwrap();
    let flags: &[_] = if is_root() { &["--sandbox", "--user=nobody"] } else { &["--sandbox"] };
    let server = pebble.serve(site, flags);
    server.daemon.line("confined");
    server.daemon.line("got a certificate");
    let stored = || fs::read(pebble.stored(&server, "certificate.pem")).unwrap();
    // Pinned, since on a busy machine it may expire before the handshake.
    let connect = |pem: &[u8]| {
        let pinned = pagepass_tls::Client::pinned(
            pagepass_tls::Identity::from_pem(pem).unwrap().fingerprint(),
        );
        pagepass_tls::Stream::new(pinned.connect("localhost")?, server.connect().0.into_inner())
    };
    let (mut first, mut lasting) = (Vec::new(), None);
    eventually("the stored one is in use", || {
        first = stored();
        lasting = connect(&first).ok();
        lasting.is_some()
    });
    eventually("a new one is in use", || stored() != first && connect(&stored()).is_ok());

    let (mut lasting, mut answer) = (lasting.unwrap(), Vec::new());
    std::io::Write::write_all(&mut lasting, b"GET /F HTTP/1.0\r\n\r\n").unwrap();
    std::io::Read::read_to_end(&mut lasting, &mut answer).unwrap();
    assert!(answer.ends_with(F));
}

#[test]
fn failures_are_explained_and_a_reload_tries_again() {
    need!("pebble", "curl");
    let mut pebble = Pebble::new();
    let (right, wrong) = (pebble.https, pebble.http);
    let server = pebble.serve(Site::new(), &[]);
    assert!(
        server.daemon.line("no new certificate").contains("connection refused; next try in 15s")
    );

    // It validates on the port that speaks plain HTTP.
    pebble.https = wrong;
    pebble.start(86_400);
    server.reload();
    assert!(server.daemon.line("was not validated").contains("port 443 of it must lead here"));

    (pebble.daemon, pebble.https) = (None, right);
    let trust = pebble.start(86_400);
    server.reload();
    server.daemon.line("got a certificate");
    assert_eq!(trust.connect(&server).get("/F").unwrap(), F);
}
