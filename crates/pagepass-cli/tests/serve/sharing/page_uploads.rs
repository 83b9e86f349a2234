//! Uploading from the page, in Chromium.

use std::fs;

use pagepass_testkit::{assert_same, bytes, eventually, need};
use serde_json::json;

use super::page::sign_in;
use super::{shared, sign};
use crate::support::{Browser, Site};
use crate::uploads::{names, received_by};

fn drop_files(browser: &Browser, files: &[String]) {
    for kind in ["dragEnter", "dragOver", "drop"] {
        let data = json!({"items": [], "files": files, "dragOperationsMask": 1});
        browser.devtools(
            "Input.dispatchDragEvent",
            json!({"type": kind, "x": 200, "y": 200, "data": data}),
        );
    }
}

fn wait_for_summary(browser: &Browser, text: &str) {
    browser.wait_for(&format!("summary.textContent == '{text}'"));
}

fn answer(browser: &Browser, selector: &str) {
    browser.wait_for("document.querySelector('dialog[open]')");
    browser.click(&format!("dialog {selector}"));
}

#[test]
fn a_dropped_folder_is_sent_with_one_sign_in_and_one_question() {
    need!("chromedriver");
    let (server, browser) = (shared(Site::new(), &["--max-upload", "1K"]), Browser::start(&[]));
    (0..12).for_each(|n| _ = server.write_beside(&format!("folder/deep/né #{n}.txt"), "first"));
    fs::create_dir(server.beside("folder/empty")).unwrap();
    browser.open(&server.url("/"));
    drop_files(&browser, &[server.beside("folder")]);
    answer(&browser, "[type=button]");
    wait_for_summary(&browser, "0 of 13 uploaded, 13 cancelled");
    browser.click("#retry");
    sign_in(&browser, "ann", "ann");
    wait_for_summary(&browser, "13 of 13 uploaded");
    browser.wait_for("count.textContent == '2 items'");
    assert_eq!(names(&server, "folder"), ["deep", "empty"]);

    browser.click("#clear");
    (0..12).for_each(|n| _ = server.write_beside(&format!("folder/deep/né #{n}.txt"), "second"));
    drop_files(
        &browser,
        &[
            server.beside("folder"),
            server.write_beside("large", [0; 2048]),
            server.write_beside(".env", ""),
        ],
    );
    answer(&browser, "[type=checkbox]");
    answer(&browser, "[value=Replace]");
    wait_for_summary(&browser, "13 of 15 uploaded, 2 failed");
    assert!(
        (0..12).all(
            |n| fs::read(server.path(format!("folder/deep/né #{n}.txt"))).unwrap() == b"second"
        )
    );
    assert_eq!(
        browser.run(
            "return [...document.querySelectorAll('li.failed span')].map(it => it.textContent)"
        ),
        json!([
            "Failed: Too large: it has 2 KiB, and the limit is 1 KiB.",
            "Failed: Names that start with a dot are not accepted here."
        ])
    );

    // A link shows nothing and replaces nothing.
    let link = sign(&server, &server.url("/folder/deep/"), &["--upload"]);
    browser.open(&server.url(&format!("/folder/deep/{link}")));
    browser.type_into("#choose", &server.write_beside("né #1.txt", "third"));
    wait_for_summary(&browser, "1 of 1 uploaded");
    assert_eq!(fs::read(server.path("folder/deep/né #1 (2).txt")).unwrap(), b"third");
}

#[test]
fn a_cut_upload_resumes_and_asks_if_another_writer_came_between() {
    need!("chromedriver");
    let (server, browser, content) =
        (shared(Site::new(), &[]), Browser::start(&[]), bytes(3, 4 << 20));
    let received = || received_by(&server, "splice") + received_by(&server, "read-write");
    let link_speed = |speed: i32| {
        let conditions = json!({"offline": false, "latency": 0, "downloadThroughput": -1, "uploadThroughput": speed});
        browser.devtools("Network.emulateNetworkConditions", conditions);
    };
    browser.open(&server.url("/"));
    browser.devtools("Network.enable", json!({}));
    link_speed(300_000);
    // The connection is cut, as far as the page can tell.
    browser.run(
        "const send = XMLHttpRequest.prototype.send;
         window.sizes = [];
         XMLHttpRequest.prototype.send = function (body) {
             if (sizes.push(body.size) == 1) window.cut = () => this.abort();
             send.call(this, body);
         }",
    );
    browser.type_into("#choose", &server.write_beside("f", &content));
    sign_in(&browser, "ann", "ann");
    eventually("a part has arrived", || received() > 500_000);
    browser.wait_for("/\\/s · .* left/.test(totals.textContent)");
    let leaves = "return dispatchEvent(new Event('beforeunload', {cancelable: true}))";
    assert_eq!(browser.run(leaves), false);
    server.write("f", "theirs");
    browser.run("cut()");
    link_speed(-1);
    answer(&browser, "[value=Replace]");
    wait_for_summary(&browser, "1 of 1 uploaded");
    assert_same(&fs::read(server.path("f")).unwrap(), &content);
    assert!(browser.run("return sizes.at(-1)").as_u64().unwrap() < content.len() as u64 - 500_000);
    assert_eq!(
        (browser.run(leaves), names(&server, "")),
        (json!(true), vec!["F".into(), "f".into()])
    );
}
