use std::fs;
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use pagepass_testkit::{eventually, need, run};
use pagepass_tls::Identity;

use super::client::Trust;
use super::{certify, curl, openssl, refusal, secure};
use crate::support::{F, Site};

#[test]
fn the_server_name_chooses_among_the_certificates_of_a_config_file() {
    let site = Site::new();
    let files = [certify(&site, "etc/a", &["a.test"]), certify(&site, "etc/b", &["*.b.test"])];
    let config = "\u{feff}[Serve]\r\nroot = '../root'\r\nlisten = 0\r\n\
        TLS_Cert = ['a.pem', 'b.pem']\r\ntls-min-version = 1.3\r\n";
    let config = site.write_beside("etc/pagepass.toml", config);
    let mut command = site.command(&["--config", &config]);
    let server = site.start(&mut command);
    for (file, name) in files.iter().zip(["a.test", "www.b.test"]) {
        let mut client = Trust::new(&[file]).over(server.connect().0.into_inner(), name);
        assert_eq!(client.get("/F").unwrap(), F);
    }
}

#[test]
fn a_client_that_has_only_rsa_gets_the_second_certificate_of_its_name() {
    need!("curl", "openssl");
    let site = Site::new();
    openssl(&site, "genrsa -traditional -out rsa.key 2048");
    let subject = "-subj /CN=localhost -addext subjectAltName=DNS:localhost";
    openssl(&site, &format!("req -x509 -key rsa.key {subject} -out rsa.crt"));
    let server = secure(site, &["--tls-key=site.pem", "--tls-cert=rsa.crt", "--tls-key=rsa.key"]);
    assert_eq!(run(&mut curl(&server, "/F")).stdout, F);
    let only_rsa = ["--tls-max", "1.2", "--ciphers", "aRSA", "--cacert", &server.beside("rsa.crt")];
    assert_eq!(run(curl(&server, "/F").args(only_rsa)).stdout, F);
}

#[test]
fn a_reload_under_load_swaps_the_certificate_and_loses_no_request() {
    let server = secure(Site::new(), &["--workers", "2"]);
    let (current, next) = (server.beside("site.pem"), certify(&server, "next", &["localhost"]));
    // Self-signed certificates of one subject cannot share a trust store, so try each in turn.
    let trusts = [Trust::new(&[&current]), Trust::new(&[&next])];
    let texts = [&current, &next].map(|path| fs::read(path).unwrap());
    let (stop, served) = (AtomicBool::new(false), AtomicUsize::new(0));
    let mut lasting = trusts[0].connect(&server);
    lasting.get("/F").unwrap();
    std::thread::scope(|scope| {
        let load = scope.spawn(|| {
            let anyone = pagepass_tls::Client::unverified();
            while !stop.load(Relaxed) {
                assert_eq!(lasting.get("/F").unwrap(), F);
                let socket = server.connect().0.into_inner();
                anyone.connect("localhost").unwrap().handshake(socket).unwrap();
                served.fetch_add(1, Relaxed);
            }
        });
        for round in 1..=9 {
            let before = served.load(Relaxed);
            fs::write(&current, &texts[round % 2]).unwrap();
            server.reload();
            eventually("more is served", || served.load(Relaxed) > before || load.is_finished());
        }
        stop.store(true, Relaxed);
    });
    assert_eq!(trusts[1].connect(&server).get("/F").unwrap(), F);
    let old = server.write_beside("old.pem", &texts[0]);
    assert!(Trust::new(&[&old]).connect(&server).get("/F").is_err());
}

#[test]
fn a_key_that_does_not_match_is_named_and_a_reload_keeps_the_old_one() {
    let site = Site::new();
    let key = certify(&site, "key", &["localhost"]);
    certify(&site, "site", &["localhost"]);
    let flags = ["--tls-cert=site.pem", "--tls-key=key.pem"];
    let (code, stderr) = refusal(&site, &flags);
    let expected = "the key in key.pem does not match the certificate in site.pem";
    assert!(code == Some(1) && stderr.contains(expected), "{stderr}");

    fs::copy(site.beside("site.pem"), key).unwrap();
    let server = site.serve(&flags);
    let trust = Trust::of(&server);
    certify(&server, "site", &["localhost"]);
    assert!(server.reload().contains(expected));
    assert_eq!(trust.connect(&server).get("/F").unwrap(), F);
}

#[test]
fn a_self_signed_certificate_is_announced_and_outlasts_a_reload() {
    need!("openssl");
    let server = Site::new().serve(&["--tls-self-signed"]);
    let announced = server.daemon.line("SHA-256");
    server.reload();
    let mut show = Command::new("openssl");
    let shown = run(show.args(["s_client", "-connect", &server.address.to_string()])).stdout;
    let saved = server.write_beside("site.pem", shown);
    let printed = run(Command::new("openssl").args([
        "x509",
        "-noout",
        "-sha256",
        "-fingerprint",
        "-in",
        &saved,
    ]));
    let printed = String::from_utf8(printed.stdout).unwrap();
    assert!(
        announced.ends_with(printed.trim().split_once('=').unwrap().1),
        "{announced} {printed}"
    );
    for name in ["localhost", "127.0.0.1"] {
        assert_eq!(
            Trust::of(&server).over(server.connect().0.into_inner(), name).get("/F").unwrap(),
            F
        );
    }
}

#[test]
fn an_expired_certificate_is_warned_of() {
    need!("openssl");
    let site = Site::new();
    site.write_beside("key.pem", Identity::self_signed_pem(&["localhost"]).unwrap());
    openssl(&site, "x509 -in key.pem -signkey key.pem -days -1 -out old.pem");
    let (code, stderr) = refusal(&site, &["--tls-cert=old.pem", "--tls-key=key.pem"]);
    assert!(code == Some(0) && stderr.contains("old.pem expired on"), "{stderr}");
}

#[test]
fn settings_that_cannot_work_say_what_is_missing() {
    let site = Site::new();
    // Checking contacts nobody; the directory is a closed local port all the same.
    let directory = "--acme-directory=https://127.0.0.1:1/dir";
    for (flags, expected) in [
        (&["--tls-key=k"][..], "in pairs"),
        (&["--tls-cert=a", "--tls-cert=b", "--tls-key=k"], "in pairs"),
        (&["--listen-http=0"], "needs a certificate"),
        (&["--ktls"], "needs a certificate"),
        (&["--tls-self-signed", "--tls-min-version=1.1"], "use 1.2 or 1.3"),
        (&[directory], "add acme"),
        (&[directory, "--acme=*.a.test"], "a wildcard needs DNS"),
        (&[directory, "--acme=https://a.test"], "DNS names"),
        (&[directory, "--acme=127.0.0.1"], "DNS names"),
        (&[directory, "--acme=a.test", "--acme-challenge=HTTP-01"], "add listen-http"),
        (&["--acme=a.test", "--acme-directory=http://127.0.0.1:1/"], "not an https URL"),
    ] {
        let (code, stderr) = refusal(&site, flags);
        assert!(code == Some(2) && stderr.contains(expected), "{flags:?}: {stderr}");
    }
}

#[test]
fn a_version_1_certificate_is_served() {
    need!("curl", "openssl");
    let site = Site::new();
    openssl(&site, "req -new -newkey rsa:2048 -nodes -subj /CN=localhost -keyout key -out request");
    openssl(&site, "x509 -req -in request -signkey key -out site.pem");
    let server = site.serve(&["--tls-cert=site.pem", "--tls-key=key"]);
    assert_eq!(run(&mut curl(&server, "/F")).stdout, F);
}
