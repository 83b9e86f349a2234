//! Directories: the page, the JSON, and the tar stream.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::process::Command;

use pagepass_testkit::{assert_same, bytes, need, run};
use serde_json::{Value, json};

use crate::support::{Browser, Server, Site};

const NAMES: [&[u8]; 7] = [b"a", b"a?x", b"my:file", b"<b>", b"\"&amp;", b"#%41 ", b"\xff"];

fn awkward() -> Server {
    let site = Site::new();
    NAMES
        .into_iter()
        .for_each(|name| site.write(std::path::Path::new("d").join(OsStr::from_bytes(name)), name));
    site.write("d/.hidden", "");
    symlink(site.write_beside("secret", ""), site.path("d/outside")).unwrap();
    site.serve(&[])
}

#[test]
fn each_json_entry_fetches_its_own_file() {
    let server = awkward();
    let reply = server.get("/d/", &["Accept: application/json"]);
    assert_eq!(reply.body, server.get("/d/?json", &[]).body);
    let listing: Value = serde_json::from_slice(&reply.body).unwrap();
    let entries = listing["entries"].as_array().unwrap();
    assert_eq!(entries.len(), NAMES.len());
    for entry in entries {
        let content = server.get(&format!("/d/{}", entry["url"].as_str().unwrap()), &[]);
        assert_eq!(
            (&entry["name"], &entry["size"], &entry["type"]),
            (&content.text().into(), &content.body.len().into(), &"file".into())
        );
    }
    assert_eq!(server.site.serve(&["--listing=false"]).get("/d/?tar", &[]).status, 404);
}

#[test]
fn a_folder_unpacks_to_what_gets_would_give() {
    need!("tar");
    let (site, large, long) =
        (Site::new(), bytes(1, (5 << 20) + 1), format!("d/{}/é", "n".repeat(200)));
    (0..100).for_each(|n| site.write(format!("d/many/{n}"), bytes(n, n as usize * 16)));
    [&long, "d/.hidden", "d/private/secret"].into_iter().for_each(|name| site.write(name, "x"));
    site.write("d/large", &large);
    pagepass_testkit::age(&site.path("d/large"));
    fs::create_dir(site.path("d/empty")).unwrap();
    symlink(".", site.path("d/many/loop")).unwrap();
    symlink(site.write_beside("secret", ""), site.path("d/outside")).unwrap();
    let config =
        site.write_beside("c.toml", "[[serve.site]]\npath = '/d/private'\ndeny = '0.0.0.0/0'");
    let server = site.serve(&["--config", &config]);
    assert_eq!(server.get("/d/private/secret", &[]).status, 403);

    let reply = server.get("/d/?tar", &[]);
    assert_eq!(reply.field("content-disposition"), Some("attachment; filename=\"d.tar\""));
    assert_eq!(server.sent_by("sendfile"), large.len() as u64 - (256 << 10) - 1);
    assert_same(&server.connect().send("GET /d/?tar HTTP/1.0\r\n\r\n").reply().body, &reply.body);
    run(Command::new("tar").args([
        "-xf",
        &server.write_beside("d.tar", reply.body),
        "-C",
        &server.beside(""),
    ]));
    let differences = Command::new("diff")
        .args(["-r", "--no-dereference", "root/d", "d"])
        .current_dir(server.beside(""))
        .env("LC_ALL", "C")
        .output()
        .unwrap();
    let expected = ["root/d: .hidden", "root/d/many: loop", "root/d: outside", "root/d: private"]
        .map(|line| format!("Only in {line}\n"));
    assert_eq!(String::from_utf8_lossy(&differences.stdout), expected.concat());
}

#[test]
fn in_a_browser_names_stay_text_and_the_page_sorts_filters_and_fits_a_phone() {
    need!("chromedriver");
    let (server, browser) = (awkward(), Browser::start(&[]));
    let shown =
        || browser.run("return [...document.querySelectorAll('tbody a')].map(a => a.textContent)");
    browser.open(&server.url("/d/"));
    let fetched = browser.run("return Promise.all([...document.querySelectorAll('tbody a')].map(async a => (await fetch(a.href)).text()))");
    assert_eq!((fetched.as_array().unwrap().len(), &fetched), (NAMES.len(), &shown()));

    let long = "long".repeat(50);
    for (name, size) in [("v10", 1), ("v9", 3000), ("sub/x", 0), (&long, 20)] {
        server.write(format!("e/{name}"), vec![0; size]);
    }
    let phone = json!({"width": 360, "height": 700, "deviceScaleFactor": 2, "mobile": true});
    browser.devtools("Emulation.setDeviceMetricsOverride", phone);
    browser.open(&server.url("/e/"));
    assert_eq!(browser.run("return document.documentElement.scrollWidth"), 360);
    assert_eq!(shown(), json!(["sub/", long, "v9", "v10"]));
    browser.click("th:nth-child(2) button");
    assert_eq!(shown(), json!(["sub/", "v10", long, "v9"]));
    browser.click("th:nth-child(2) button");
    browser.type_into("#filter", "V");
    assert_eq!(shown(), json!(["v9", "v10"]));
}
