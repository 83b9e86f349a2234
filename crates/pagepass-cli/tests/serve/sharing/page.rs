//! The page in Chromium: large folders, the keyboard, and what writers do on it.

use std::fs;
use std::os::unix::fs::symlink;

use pagepass_testkit::{eventually, need};
use serde_json::json;

use super::{shared, zipped};
use crate::support::{Browser, Site};
use crate::uploads::names;

const ENTER: &str = "\u{e007}";
const DOWN: &str = "\u{e015}";

pub fn sign_in(browser: &Browser, user: &str, password: &str) {
    browser.wait_for("document.querySelector('dialog[open] [name=password]')");
    browser.run(&format!("document.querySelector('[name=username]').value = '{user}'"));
    browser.type_into("[name=password]", &format!("{password}\n"));
}

fn select(browser: &Browser, name: &str) {
    let selector = format!("[aria-label=\"Select {name}\"]");
    browser.wait_for(&format!(
        "!document.querySelector('dialog') && document.querySelector('{selector}')"
    ));
    browser.click(&selector);
}

#[test]
fn a_large_folder_is_filtered_sorted_and_selected_without_building_its_rows() {
    need!("chromedriver", "python3");
    let site = Site::new();
    (0..3100).for_each(|n| site.write(format!("d/photo-{n}.jpg"), vec![0; n % 50]));
    site.write("d/zE\u{301}te\u{301} <&>.txt", [0; 99]);
    let (server, browser) =
        (site.serve(&[]), Browser::start(&["--disable-features=BackForwardCache"]));
    let first = "document.querySelector('tbody a').textContent";
    let seen = || browser.run(&format!("return [count.textContent, {first}, filter.value]"));
    browser.open(&server.url("/d/"));
    assert_eq!(seen(), json!(["3,101 items", "photo-0.jpg", ""]));
    let built = "document.querySelector('tbody').rows.length";
    let at_first = browser.run(&format!("scrollTo(0, 1e6); return {built}")).as_u64().unwrap();
    assert!(at_first < 200);
    browser.wait_for(&format!("{built} > {at_first}"));

    browser.press(&format!("/zÉTÉ{ENTER}"));
    let filtered = json!(["1 of 3,101 items", "zE\u{301}te\u{301} <&>.txt", "zÉTÉ"]);
    assert_eq!(seen(), filtered);
    browser.open(&server.url("/"));
    browser.call("/back", json!({}));
    assert_eq!(seen(), filtered);

    browser.run("filter.value = ''");
    browser.type_into("#filter", "7");
    (0..2).for_each(|_| browser.click("th:nth-child(2) button"));
    assert_eq!(seen(), json!(["832 of 3,101 items", "photo-2799.jpg", "7"]));
    browser.devtools(
        "Browser.setDownloadBehavior",
        json!({"behavior": "allow", "downloadPath": server.beside("")}),
    );
    let download = || {
        browser.click("#get-zip");
        eventually("it is saved", || {
            fs::metadata(server.beside("d.zip")).is_ok_and(|it| it.len() > 0)
        });
        let names = zipped(&server.beside("d.zip"));
        fs::remove_file(server.beside("d.zip")).unwrap();
        names
    };
    browser.press(&format!("/{DOWN} {DOWN}{DOWN} "));
    assert_eq!(download(), ["d/photo-1799.jpg", "d/photo-2799.jpg"]);
    browser.click("#all");
    let many = download();
    assert!(many.len() == 832 && many.iter().all(|name| name.contains('7')));

    browser.devtools("Emulation.setScriptExecutionDisabled", json!({"value": true}));
    browser.open(&server.url("/d/?again"));
    assert_eq!(browser.run(&format!("return {built}")), 3101);
}

#[test]
fn a_writer_signs_in_once_and_makes_renames_shares_and_deletes() {
    need!("chromedriver");
    let site = Site::new();
    ["tree/deep/x", "tree/index.html", "kept/x", "H"]
        .into_iter()
        .for_each(|name| site.write(name, "x"));
    symlink("../kept", site.path("tree/link")).unwrap();
    let (server, browser) = (shared(site, &["--readers", "/?=users"]), Browser::start(&[]));
    browser.open(&server.url("/kept/"));
    browser.click("#sign-in");
    sign_in(&browser, "ann", "wrong");
    browser.wait_for("document.querySelector('dialog').innerText.includes('is wrong')");
    sign_in(&browser, "ann", "ann");
    browser.wait_for("user.textContent == 'ann'");
    browser.open(&server.url("/tree/"));
    assert_eq!(browser.run("return count.textContent"), "3 items");

    browser.open(&server.url("/"));
    browser.click("#new-folder");
    browser.press(&format!("né #1{ENTER}"));
    browser.wait_for("count.textContent == '5 items'");
    select(&browser, "F");
    browser.click("#share");
    browser.click("dialog .main");
    browser.wait_for("document.querySelector('dialog input[readonly]')");
    let link = browser.run("return document.querySelector('dialog input').value");
    let link = link.as_str().unwrap().strip_prefix(&server.url("")).unwrap();
    assert_eq!(server.get(link, &["Host: 127.0.0.1"]).status, 200);
    browser.click("dialog [type=button]");
    browser.click("#rename");
    browser.press(&format!("H{ENTER}"));
    browser.wait_for("document.querySelector('dialog').innerText.includes('taken')");
    browser.press(&format!("G{ENTER}"));
    select(&browser, "G");
    select(&browser, "tree/");
    browser.click("#delete");
    browser.click("dialog .main");
    browser.wait_for("count.textContent == '3 items'");
    assert_eq!(
        [names(&server, ""), names(&server, "kept")],
        [vec!["H", "kept", "né #1"], vec!["x"]]
    );

    // What was uploaded cannot use the session.
    server.write("page.svg", "<svg xmlns='http://www.w3.org/2000/svg'/>");
    server.write("page.html", "<p>");
    for page in ["/page.svg", "/page.html"] {
        browser.open(&server.url(page));
        browser.run(
            "const attempt = (url, method, mode) => fetch(url, {method, mode, credentials: 'include'}).catch(() => {});
             return Promise.all([attempt('/kept/x', 'DELETE', 'cors'), attempt('/?sign-out', 'POST', 'no-cors')])",
        );
    }
    assert_eq!(names(&server, "kept"), ["x"]);

    browser.open(&server.url("/"));
    browser.click("#sign-out");
    browser.wait_for("document.getElementById('sign-in')?.hidden === false");

    // The browser's own password is forgotten too.
    browser.open(&server.url("/?list").replace("//", "//bob:bob@"));
    browser.open(&server.url("/"));
    browser.click("#sign-out");
    browser.wait_for("document.getElementById('sign-in')?.hidden === false");
}
