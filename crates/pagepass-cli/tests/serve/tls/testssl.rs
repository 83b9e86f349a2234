use std::fs;
use std::process::Command;

use pagepass_testkit::need;
use serde_json::Value;

use super::openssl;
use crate::support::Site;

#[test]
#[ignore = "takes minutes; docs/tls.md has the command"]
fn testssl_finds_nothing_of_medium_severity_or_above() {
    need!("testssl", "openssl");
    // A chain as an authority would issue it, since testssl.sh grades the certificate too.
    let site = Site::new();
    openssl(
        &site,
        "req -x509 -nodes -newkey rsa:2048 -days 999 -subj /CN=root -keyout ca.key -out ca.crt",
    );
    for (name, key) in [("ec", "ec -pkeyopt ec_paramgen_curve:P-256"), ("rsa", "rsa:2048")] {
        let words = format!(
            "req -x509 -nodes -newkey {key} -days 90 -CA ca.crt -CAkey ca.key -subj /CN=localhost
            -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:FALSE
            -addext crlDistributionPoints=URI:http://localhost/crl -keyout {name}.pem -out {name}.pem"
        );
        openssl(&site, &words);
    }
    let server = site.serve(&["--tls-cert=ec.pem", "--tls-cert=rsa.pem"]);
    let (report, root) = (server.beside("report.json"), server.beside("ca.crt"));
    let mut testssl = Command::new("testssl");
    testssl.args(["--quiet", "--color=0", "--warnings=batch", "--nodns=none", "--ip=127.0.0.1"]);
    testssl.args(["--add-ca", &root, "--jsonfile", &report]);
    let output = testssl.arg(format!("localhost:{}", server.address.port())).output().unwrap();
    println!("{}", String::from_utf8_lossy(&output.stdout));

    let findings: Vec<Value> = serde_json::from_slice(&fs::read(report).unwrap()).unwrap();
    for ran in ["TLS1_2", "TLS1_3", "heartbleed", "ROBOT", "RC4"] {
        assert!(
            findings.iter().any(|found| found["id"] == ran && found["severity"] == "OK"),
            "{ran}"
        );
    }
    let is_serious = |found: &&Value| {
        ["MEDIUM", "HIGH", "CRITICAL", "FATAL"].iter().any(|level| found["severity"] == *level)
    };
    assert_eq!(findings.iter().filter(is_serious).collect::<Vec<_>>(), Vec::<&Value>::new());
}
