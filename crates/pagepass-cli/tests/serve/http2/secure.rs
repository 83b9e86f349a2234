//! HTTP/2 under TLS, in user space and in the kernel.

use std::fs;
use std::process::Command;

use pagepass_testkit::{assert_same, bytes, need, run, skip};
use pagepass_tls::{Identity, kernel_support};

use super::handler::{TOKEN, writable};
use crate::support::{Server, Site};

const LARGE: usize = 700_001;

pub fn secure(site: Site, flags: &[&str]) -> Server {
    let pem = site.write_beside("site.pem", Identity::self_signed_pem(&["localhost"]).unwrap());
    writable(site, &[&["--tls-cert", &pem, "--trust-uploads"], flags].concat())
}

pub fn url(server: &Server, path: &str) -> String {
    format!("https://localhost:{}{path}", server.address.port())
}

/// Returns the version of HTTP that was spoken.
fn curl(server: &Server, flags: &[&str]) -> String {
    let mut curl = Command::new("curl");
    curl.args(["-qsSf", "--noproxy", "*", "--cacert", &server.beside("site.pem")]);
    String::from_utf8(run(curl.args(["-w", "%{http_version} "]).args(flags)).stdout).unwrap()
}

/// Uploads a file, and downloads it five times: three at once, by TLS 1.2, and with a small window.
fn round_trip(server: &Server) {
    let (content, url) = (bytes(1, LARGE), url(server, "/large"));
    let source = server.write_beside("source", &content);
    assert_eq!(curl(server, &["-H", TOKEN, "-T", &source, "-o", "/dev/null", &url]), "2 ");

    let copies = ["a", "b", "c", "d"].map(|name| server.beside(name));
    let at_once = copies[..3].iter().flat_map(|copy| ["-o", copy, &url]);
    assert_eq!(curl(server, &at_once.chain(["--parallel"]).collect::<Vec<_>>()), "2 2 2 ");
    assert_eq!(curl(server, &["--tls-max", "1.2", "-o", &copies[3], &url]), "2 ");
    copies.iter().for_each(|copy| assert_same(&fs::read(copy).unwrap(), &content));
    let output = run(Command::new("nghttp").args(["--no-verify-peer", "-w13", &url]));
    assert_same(&output.stdout, &content);
}

#[test]
fn alpn_chooses_the_protocol() {
    need!("curl");
    let server = secure(Site::new(), &[]);
    for (flag, version) in [("--http2", "2"), ("--http1.1", "1.1"), ("--no-alpn", "1.1")] {
        assert_eq!(curl(&server, &[flag, &url(&server, "/F")]), format!("0123456789{version} "));
    }
}

#[test]
fn files_go_both_ways_in_user_space() {
    need!("curl", "nghttp");
    let server = secure(Site::new(), &[]);
    round_trip(&server);
    assert_eq!(server.sent_by("splice") + server.sent_by("sendfile"), 0);
}

#[test]
fn frames_go_by_sendfile_over_kernel_tls() {
    need!("curl", "nghttp");
    match kernel_support() {
        Ok(_) => {}
        Err(why) if std::env::var_os("PAGEPASS_TEST_GUEST").is_some() => panic!("{why}"),
        Err(why) => skip!("{why} (scripts/guest runs this)"),
    }
    let sessions = || {
        let counters = fs::read_to_string("/proc/net/tls_stat").unwrap();
        let count = counters.lines().find_map(|line| line.strip_prefix("TlsTxSw"));
        count.unwrap().trim().parse::<u64>().unwrap()
    };
    let (server, before) = (secure(Site::new(), &["--ktls", "--immutable"]), sessions());
    round_trip(&server);
    assert!(sessions() >= before + 4);
    assert_eq!(server.sent_by("sendfile"), 5 * LARGE as u64);
}
