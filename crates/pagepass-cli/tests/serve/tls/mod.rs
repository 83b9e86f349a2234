//! HTTPS.

mod acme;
mod acme_faults;
mod certificates;
pub mod client;
mod kernel;
mod nfs;
mod redirect;
mod serving;
mod testssl;

use std::process::Command;

use pagepass_testkit::run;
use pagepass_tls::Identity;

use crate::support::{Server, Site};

/// Writes `NAME.pem` beside the root, with a new certificate for `names` and its key.
pub fn certify(site: &Site, name: &str, names: &[&str]) -> String {
    site.write_beside(&format!("{name}.pem"), Identity::self_signed_pem(names).unwrap())
}

/// Serves `site` over HTTPS, as localhost, with `site.pem`.
pub fn secure(site: Site, flags: &[&str]) -> Server {
    certify(&site, "site", &["localhost"]);
    site.serve(&[&["--tls-cert", "site.pem"], flags].concat())
}

/// curl for a path on the server, trusting `site.pem`.
fn curl(server: &Server, path: &str) -> Command {
    let mut curl = Command::new("curl");
    curl.args([
        "-qsSf",
        "--fail-early",
        "--noproxy",
        "*",
        "--http1.1",
        "--cacert",
        &server.beside("site.pem"),
    ]);
    curl.arg(format!("https://localhost:{}{path}", server.address.port()));
    curl
}

/// Runs OpenSSL beside the root.
fn openssl(site: &Site, words: &str) {
    run(Command::new("openssl").args(words.split_whitespace()).current_dir(site.beside("")));
}

/// The exit code and stderr of a server that does not start.
fn refusal(site: &Site, flags: &[&str]) -> (Option<i32>, String) {
    let output = site.command(&[&["root", "--check"], flags].concat()).output().unwrap();
    (output.status.code(), String::from_utf8(output.stderr).unwrap())
}
