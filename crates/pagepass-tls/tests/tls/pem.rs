//! Files as OpenSSL makes them, and as people then save them.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use pagepass_testkit::{need, run};
use pagepass_tls::{Certificates, Client, Identity, Server, Version};
use tempfile::TempDir;

use crate::certificates::shake;

struct Folder(TempDir);

impl Folder {
    /// With `ec.key`, and `ec.crt` for a.test.
    fn new() -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        folder.openssl("ecparam -name prime256v1 -genkey -out ec.key");
        folder.certify("ec");
        folder
    }

    fn openssl(&self, words: &str) {
        run(Command::new("openssl").args(words.split(' ')).current_dir(&self.0));
    }

    fn certify(&self, name: &str) {
        let subject = "-subj /CN=a.test -addext subjectAltName=DNS:a.test";
        self.openssl(&format!("req -x509 -days 30 -key {name}.key {subject} -out {name}.crt"));
    }

    fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(name)
    }

    fn text(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    fn load(&self, chain: &str, key: &str) -> Result<Identity, String> {
        Identity::load(&self.path(chain), &self.path(key)).map_err(|error| error.to_string())
    }

    fn shake(&self, identity: Identity, trusted: &str) -> std::io::Result<()> {
        let server = Server::new(Certificates::new(vec![identity]), &[], Version::Tls12).unwrap();
        shake(&server, &Client::trusting(&self.path(trusted)).unwrap(), "a.test")
    }
}

#[test]
fn every_form_of_key_loads_and_signs() {
    need!("openssl");
    let folder = Folder::new();
    folder.openssl("genrsa -traditional -out rsa.key 2048");
    folder.openssl("genpkey -algorithm ed25519 -out ed.key");
    folder.openssl("ecparam -name secp384r1 -genkey -noout -out p384.key");
    assert!(folder.text("rsa.key").contains("RSA PRIVATE KEY"));
    assert!(folder.text("ec.key").contains("EC PARAMETERS"));
    for name in ["rsa", "ed", "p384", "ec"] {
        folder.certify(name);
        folder.openssl(&format!("pkcs8 -topk8 -nocrypt -in {name}.key -out pkcs8.key"));
        folder.openssl(&format!("pkey -in {name}.key -outform der -out der.key"));
        folder.openssl(&format!("x509 -in {name}.crt -outform der -out der.crt"));
        let (chain, key) = (format!("{name}.crt"), format!("{name}.key"));
        for (chain, key) in [(&*chain, &*key), (&chain, "pkcs8.key"), ("der.crt", "der.key")] {
            let identity = folder.load(chain, key).unwrap();
            let valid = identity.validity();
            assert_eq!(valid.end - Duration::from_secs(30 * 86_400), valid.start);
            assert_eq!(identity.names(), ["a.test"]);
            folder.shake(identity, chain).unwrap();
        }
    }
}

#[test]
fn one_file_loads_however_it_was_saved() {
    need!("openssl");
    let folder = Folder::new();
    let (chain, key) = (folder.text("ec.crt"), folder.text("ec.key"));
    let clean = format!("{chain}{key}");
    let utf16 = |text: &str| text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    let forms = [
        clean.replace('\n', "\r\n").into_bytes(),
        clean.replace('\n', "\r").into_bytes(),
        clean.replace('\n', " \n    ").into_bytes(),
        clean.replace('\n', " ").into_bytes(),
        clean.replace('\n', "\\n").into_bytes(),
        format!("\u{feff}{clean}").into_bytes(),
        format!("{}{}", key.trim_end(), chain.trim_end()).into_bytes(),
        format!("Bag Attributes\n    friendlyName: é\n{chain}\n# the key\n{key}").into_bytes(),
        utf16(&format!("\u{feff}{clean}")),
    ];
    let expected = folder.load("ec.crt", "ec.key").unwrap().fingerprint();
    for (index, form) in forms.iter().enumerate() {
        fs::write(folder.path("both"), form).unwrap();
        assert_eq!(folder.load("both", "both").unwrap().fingerprint(), expected, "form {index}");
    }
}

#[test]
fn a_chain_is_sent_whole_even_if_its_leaf_is_last() {
    need!("openssl");
    let folder = Folder::new();
    let new = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";
    folder.openssl(&format!("{new} -subj /CN=root -keyout root.key -out root.crt"));
    let issued = |by| format!("-CA {by}.crt -CAkey {by}.key");
    folder.openssl(&format!("{new} -subj /CN=mid {} -keyout mid.key -out mid.crt", issued("root")));
    let leaf = "-subj /CN=leaf -addext subjectAltName=DNS:a.test -addext basicConstraints=CA:FALSE";
    folder.openssl(&format!("{new} {leaf} {} -keyout leaf.key -out leaf.crt", issued("mid")));
    fs::write(folder.path("chain"), folder.text("mid.crt") + &folder.text("leaf.crt")).unwrap();
    folder.shake(folder.load("chain", "leaf.key").unwrap(), "root.crt").unwrap();
    assert!(folder.shake(folder.load("leaf.crt", "leaf.key").unwrap(), "root.crt").is_err());
}

#[test]
fn each_mistake_is_named() {
    need!("openssl");
    let folder = Folder::new();
    folder.openssl("ecparam -name prime256v1 -genkey -out other.key");
    folder.openssl("genrsa -out weak.key 1024");
    folder.openssl("pkey -in ec.key -aes128 -passout pass:word -out locked.key");
    folder.openssl("ec -in ec.key -aes128 -passout pass:word -out locked-old.key");
    folder.openssl("req -new -key ec.key -subj /CN=a.test -out request");
    folder.openssl("pkcs12 -export -in ec.crt -inkey ec.key -passout pass: -out site.p12");
    fs::write(folder.path("cut"), &folder.text("ec.crt")[..200]).unwrap();
    fs::write(folder.path("damaged"), folder.text("ec.crt").replace("\nMII", "\nM*I")).unwrap();
    fs::write(folder.path("empty"), "").unwrap();
    let wide: Vec<_> = folder.text("ec.crt").bytes().flat_map(|byte| [byte, 0]).collect();
    fs::write(folder.path("wide"), wide).unwrap();
    for (chain, key, expected) in [
        ("ec.crt", "other.key", "other.key does not match the certificate in"),
        ("ec.key", "ec.crt", "ec.key has no certificate, only a private key"),
        ("ec.crt", "ec.crt", "ec.crt has no private key, only certificates"),
        ("ec.crt", "weak.key", "RSA of 2048"),
        ("ec.crt", "locked.key", "passphrase"),
        ("ec.crt", "locked-old.key", "passphrase"),
        ("request", "ec.key", "only a section marked CERTIFICATE REQUEST"),
        ("site.p12", "site.p12", "openssl pkcs12"),
        ("cut", "ec.key", "cut short"),
        ("damaged", "ec.key", "not valid base64"),
        ("empty", "ec.key", "no line starts with"),
        ("wide", "ec.key", "save it as UTF-8"),
        ("missing", "ec.key", "missing: no such file or directory"),
        ("/dev/zero", "ec.key", "over 8 MiB"),
    ] {
        let error = folder.load(chain, key).unwrap_err();
        assert!(error.contains(expected), "{chain}, {key}: {error}");
    }
}
