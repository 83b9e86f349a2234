use std::io::{self, Write};
use std::thread::scope;

use pagepass_tls::{ACME_PROTOCOL, Certificates, Client, Identity, Server, Version};

use crate::peer::sockets;

pub fn shake(server: &Server, client: &Client, name: &str) -> io::Result<()> {
    let (near, far) = sockets();
    scope(|scope| {
        scope.spawn(move || server.accept().unwrap().handshake(far).is_ok());
        client.connect(name)?.handshake(near)
    })
}

fn presents(server: &Server, name: &str, identity: &Identity) -> bool {
    shake(server, &Client::pinned(identity.fingerprint()), name).is_ok()
}

#[test]
fn an_exact_name_beats_a_wildcard_and_the_first_is_the_default() {
    let [first, wild, exact] = [&["first.test"], &["*.a.test"], &["WWW.a.test"]]
        .map(|names| Identity::self_signed(names).unwrap());
    let certificates = Certificates::new(vec![first.clone(), wild.clone(), exact.clone()]);
    let server = Server::new(certificates.clone(), &[], Version::Tls12).unwrap();
    assert!(presents(&server, "www.A.test", &exact));
    assert!(!presents(&server, "www.a.test", &wild));
    assert!(presents(&server, "x.a.test", &wild));
    for other in ["a.test", "x.y.a.test", "127.0.0.1"] {
        assert!(presents(&server, other, &first), "{other}");
    }

    certificates.replace(vec![wild.clone()]);
    assert!(presents(&server, "www.a.test", &wild));
    certificates.replace(Vec::new());
    assert!(shake(&server, &Client::unverified(), "www.a.test").is_err());
}

#[test]
fn a_challenge_is_shown_only_to_a_validator_and_only_while_it_lasts() {
    let identity = Identity::self_signed(&["a.test"]).unwrap();
    let certificates = Certificates::new(vec![identity.clone()]);
    let server = Server::new(certificates.clone(), &[ACME_PROTOCOL], Version::Tls12).unwrap();
    let validator = Client::unverified().with_protocols(&[ACME_PROTOCOL]);
    let refused = || shake(&server, &validator, "a.test").unwrap_err().to_string();
    assert!(refused().contains("AccessDenied"));
    certificates.begin_challenge("a.test", "token.thumbprint").unwrap();
    // Ordinary clients, like this one, cannot parse the challenge's critical extension.
    assert!(refused().contains("UnsupportedCriticalExtension"), "{}", refused());
    assert!(presents(&server, "a.test", &identity));
    certificates.end_challenge("a.test");
    assert!(refused().contains("AccessDenied"));
}

#[test]
fn a_client_checks_the_issuer_and_the_name() {
    let trusting = |pem: &str| {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(pem.as_bytes()).unwrap();
        Client::trusting(file.path()).unwrap()
    };
    let [pem, other] = [(); 2].map(|()| Identity::self_signed_pem(&["a.test", "::1"]).unwrap());
    let server = Server::private(Identity::from_pem(pem.as_bytes()).unwrap());
    shake(&server, &trusting(&pem), "a.test").unwrap();
    shake(&server, &trusting(&pem), "::1").unwrap();
    let wrong_name = shake(&server, &trusting(&pem), "b.test").unwrap_err().to_string();
    assert!(wrong_name.contains("not valid for name"), "{wrong_name}");
    assert!(shake(&server, &trusting(&other), "a.test").is_err());
}
