//! Sites whose folders touch: symlinks between them, and uploads that others serve.

use std::os::unix::fs::symlink;

use pagepass_testkit::{eventually, need};
use serde_json::json;

use crate::support::{Browser, Site};
use crate::uploads::{BEARER, TOKEN, put, writable};

#[test]
fn a_symlink_does_not_carry_a_file_past_the_rules_of_its_site() {
    for (rule, inside, flags) in [
        ("token-file = 'token'", "root/closed", &[][..]),
        ("deny = '127.0.0.0/8'", "root/closed", &[]),
        ("token-file = 'token'", "elsewhere", &["--follow-symlinks"]),
    ] {
        let site = Site::new();
        site.write_beside("token", TOKEN);
        let secret = site.write_beside(&format!("{inside}/secret"), "the secret");
        site.write("pub/own", "own");
        symlink(&secret, site.path("pub/absolute")).unwrap();
        symlink(format!("../../{inside}"), site.path("pub/folder")).unwrap();
        symlink("../closed/secret", site.path("pub/relative")).unwrap();
        symlink("../F", site.path("pub/harmless")).unwrap();
        let config = site.write_beside(
            "c.toml",
            format!("[[serve.site]]\npath = '/closed'\nroot = '{inside}'\n{rule}"),
        );
        let server = site.serve(&[&["--config", &config], flags].concat());
        for _ in 0..3 {
            for path in [
                "/pub/absolute",
                "/pub/relative",
                "/pub/folder/secret",
                "/pub/folder/",
                "/pub/folder/?tar",
            ] {
                assert_eq!(server.get(path, &[]).status, 404, "{path} under {rule}");
            }
            assert_eq!(server.get("/pub/harmless", &[]).status, 200);
        }
        for path in ["/pub/?tar", "/?tar", "/pub/?json"] {
            let text = server.get(path, &[]).text();
            assert!(
                text.contains("harmless") && !text.contains("secret") && !text.contains("absolute"),
                "{path}"
            );
        }
    }
}

#[test]
fn a_symlink_leads_into_a_site_with_the_same_rules_but_no_write_follows_it() {
    let site = Site::new();
    site.write("kept/f", "kept");
    symlink("kept", site.path("link")).unwrap();
    let config = site
        .write_beside("c.toml", "[[serve.site]]\npath = '/kept'\nupload = false\nprivate = false");
    let server = writable(site, &["--config", &config]);
    assert_eq!(server.get("/link/f", &[]).text(), "kept");
    assert_eq!(put(&server, "/link/f", &[], b"lost").status, 403);
    assert_eq!(server.connect().ask("DELETE", "/link/f", &[BEARER], b"").status, 403);
    assert_eq!(server.get("/kept/f", &[]).text(), "kept");
}

#[test]
fn an_upload_is_confined_by_whichever_site_serves_it() {
    let site = Site::new();
    site.write_beside("token", TOKEN);
    ["drop/a.html", "drop/a.svg", "drop/a.pdf", "own.html"]
        .into_iter()
        .for_each(|name| site.write(name, "x"));
    symlink("drop/a.html", site.path("link.html")).unwrap();
    let config =
        "[[serve.site]]\npath = '/in'\nroot = 'root/drop'\nupload = true\ntoken-file = 'token'";
    let config = site.write_beside("c.toml", config);
    let server =
        site.serve(&["--config", &config, "--header", "Content-Security-Policy: img-src *"]);
    let is_confined =
        |server: &crate::support::Server, path| {
            server.get(path, &[]).fields.iter().any(|(name, value)| {
                name == "content-security-policy" && value.starts_with("sandbox")
            })
        };
    for path in ["/in/a.html", "/in/a.svg", "/drop/a.html", "/link.html"] {
        assert!(is_confined(&server, path), "{path}");
    }
    assert!(!is_confined(&server, "/own.html") && !is_confined(&server, "/in/a.pdf"));
    assert!(!is_confined(&writable(server.site, &["--trust-uploads"]), "/own.html"));
}

#[test]
fn in_a_browser_an_uploaded_page_has_none_of_the_sites_rights() {
    need!("chromedriver");
    let attempts = "return Promise.all([
        () => fetch('/F').then(reply => reply.text()),
        () => localStorage.length,
        () => navigator.serviceWorker.register('/worker.js'),
    ].map(async attempt => { try { await attempt(); return true } catch { return false } }))";
    let browser = Browser::start(&[]);
    for (flags, allowed) in [(&["--trust-uploads"][..], true), (&[], false)] {
        let server = writable(Site::new(), flags);
        put(&server, "/worker.js", &[], b"0");
        put(&server, "/page.html", &[], b"<script>document.title = 'ran'</script>");
        browser.open(&server.url("/page.html"));
        eventually("its own script runs", || browser.run("return document.title") == "ran");
        assert_eq!(browser.run(attempts), json!([allowed, allowed, allowed]));
    }
}
