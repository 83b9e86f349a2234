//! The PROXY protocol, and routing by TLS server name.

use std::io::Write;
use std::net::SocketAddr;
use std::thread::sleep;
use std::time::Duration;

use pagepass_http::preamble::proxy::{self, Addresses};

use crate::harness::*;

const PAUSE: Duration = Duration::from_millis(10);

/// A real client's first flight.
fn client_hello(name: &str) -> Vec<u8> {
    let roots = rustls::RootCertStore::empty();
    let provider = rustls::crypto::aws_lc_rs::default_provider().into();
    let builder =
        rustls::ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let config = builder.unwrap().with_root_certificates(roots).with_no_client_auth();
    let name = name.to_owned().try_into().unwrap();
    let mut hello = Vec::new();
    rustls::ClientConnection::new(config.into(), name).unwrap().write_tls(&mut hello).unwrap();
    hello
}

fn v2(source: &str, destination: &str) -> Vec<u8> {
    let (source, destination) = (source.parse().unwrap(), destination.parse().unwrap());
    let mut header = Vec::new();
    proxy::write_v2(&mut header, Some(Addresses { source, destination }));
    header
}

#[test]
fn the_backend_is_told_who_the_client_is() {
    let backend = Backend::new();
    let relay = Relay::start(&format!("--to {backend} --send-proxy v1"));
    let (mut client, server) = relay.pair(&backend);
    let ports = [client.local_addr().unwrap(), relay.address()].map(|end: SocketAddr| end.port());
    expect(
        &server,
        format!("PROXY TCP4 127.0.0.1 127.0.0.1 {} {}\r\n", ports[0], ports[1]).as_bytes(),
    );
    client.write_all(b"data").unwrap();
    expect(&server, b"data");
    drop((client, server));
    assert_eq!(relay.logged("closed_by")["from_client"], 4);
}

#[test]
fn a_header_cut_at_each_offset_is_accepted_and_passed_on() {
    let backend = Backend::new();
    let relay = Relay::start(&format!("--to {backend} --accept-proxy 127.0.0.0/8 --send-proxy 2"));
    let passed_on = [&v2("192.0.2.7:1000", "192.0.2.8:443")[..], b"payload"].concat();
    for sent in [&passed_on[..], b"PROXY TCP4 192.0.2.7 192.0.2.8 1000 443\r\npayload"] {
        for cut in 0..sent.len() {
            let mut client = relay.connect();
            client.write_all(&sent[..cut]).unwrap();
            sleep(PAUSE);
            client.write_all(&sent[cut..]).unwrap();
            expect(backend.accept(), &passed_on);
        }
    }
    assert_eq!(relay.logged("closed_by")["client"], "192.0.2.7:1000");
}

#[test]
fn only_a_listed_address_with_a_good_header_gets_through() {
    let backend = Backend::new();
    let relay =
        Relay::start(&format!("--to {backend} --accept-proxy 127.0.0.2 --preamble-timeout 1s"));
    assert_turned_away(relay.address());
    relay.logged("untrusted-proxy");
    for (sent, reason) in
        [("GET / HTTP/1.1\r\n", "bad-proxy-header"), ("PROXY ", "preamble-timeout")]
    {
        let mut client = connect_from(2, relay.address(), |_| {}).unwrap();
        client.write_all(sent.as_bytes()).unwrap();
        assert_reset(client);
        relay.logged(reason);
    }
    assert_eq!(relay.metric("backend_connections_total"), 0);
}

#[test]
fn server_names_choose_the_backend() {
    let [exact, wild, other] = ['e', 'w', 'o'].map(|name| Backend::new().named(name));
    let relay =
        Relay::start(&format!("--sni DB.example={exact} --sni *.example={wild} --to {other}"));
    for (sent, name) in [
        (client_hello("db.example"), 'e'),
        (client_hello("a.b.example"), 'w'),
        (client_hello("example"), 'o'),
        (client_hello("127.0.0.1"), 'o'),
        (b"GET / HTTP/1.1\r\n".to_vec(), 'o'),
    ] {
        let mut client = relay.connect();
        client.write_all(&sent).unwrap();
        assert_eq!(name_of(&client), name);
        expect(client, &sent);
    }
}

#[test]
fn a_hello_split_over_records_and_packets_follows_a_proxy_header() {
    let backend = Backend::echo();
    let relay = Relay::start(&format!("--sni db.example={backend} --accept-proxy 127.0.0.1"));
    let header = v2("[2001:db8::1]:1", "[2001:db8::2]:2");
    let record = |part: &[u8]| [&[22, 3, 1, 0, part.len() as u8], part].concat();
    let hello: Vec<_> = client_hello("db.example")[5..].chunks(37).flat_map(record).collect();
    let mut client = relay.connect();
    for packet in [&header[..], &hello].concat().chunks(61) {
        client.write_all(packet).unwrap();
        sleep(PAUSE);
    }
    expect(client, &hello);
    assert_eq!(relay.logged("closed_by")["server_name"], "db.example");

    let mut stranger = relay.connect();
    stranger.write_all(&[header, client_hello("other.example")].concat()).unwrap();
    assert_reset(stranger);
    assert_eq!(relay.logged("no-route")["server_name"], "other.example");
}
