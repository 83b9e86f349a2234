//! Chromium over HTTP/2.

use std::fs;
use std::process::Command;

use pagepass_testkit::{bytes, eventually, need, run};
use serde_json::json;

use super::secure::{secure, url};
use crate::support::{Browser, Site};

#[test]
fn a_page_loads_200_assets_on_one_connection() {
    need!("chromedriver");
    let (site, mut page) = (Site::new(), String::from("<!doctype html><script>sum = 0</script>"));
    for number in 0..100 {
        // From a few bytes to several frames. The effect comes last, so it needs the whole file.
        let filler = "x".repeat(number * number * 10);
        site.write(format!("{number}.js"), format!("/*{filler}*/ sum += {number}"));
        let svg = format!("<svg xmlns='http://www.w3.org/2000/svg' width='{number}' height='1'/>");
        site.write(format!("{number}.svg"), format!("<!--{filler}-->{svg}"));
        page += &format!("<script defer src={number}.js></script><img src={number}.svg>");
    }
    site.write("index.html", page);
    let (server, browser) = (secure(site, &[]), Browser::start(&[]));
    browser.open(&url(&server, "/"));
    let seen = browser.run(
        "const assets = performance.getEntriesByType('resource').filter(a => /js$|svg$/.test(a.name));
         return [
             assets.filter(asset => asset.nextHopProtocol == 'h2').length,
             assets.filter(asset => asset.connectEnd > asset.connectStart).length,
             sum,
             [...document.images].reduce((sum, image) => sum + image.naturalWidth, 0),
         ]",
    );
    assert_eq!(seen, json!([200, 0, 4950, 4950]));
}

/// A video of 200 seconds whose top half has the brightness of its second. The rest is noise, which
/// makes it large.
fn write_video(site: &Site) {
    const PIXELS: usize = 256 * 256;
    let frame = |second: u8| {
        let (top, colour) = (vec![16 + second; PIXELS / 2], vec![128; PIXELS / 2]);
        [b"FRAME\n".to_vec(), top, bytes(second.into(), PIXELS / 2), colour].concat()
    };
    let frames: Vec<u8> = (0..200).flat_map(frame).collect();
    let raw = site.write_beside(
        "raw.y4m",
        [&b"YUV4MPEG2 W256 H256 F1:1 Ip C420jpeg\n"[..], &frames].concat(),
    );
    let flags = "--quiet --codec=vp8 --rt --cpu-used=16 --max-q=0 --min-q=0 --kf-max-dist=2 -o";
    run(Command::new("vpxenc").args(flags.split(' ')).arg(site.path("video.webm")).arg(raw));
}

#[test]
fn seeking_in_a_video_fetches_ranges() {
    need!("chromedriver", "vpxenc");
    let site = Site::new();
    write_video(&site);
    site.write("index.html", "<!doctype html><video></video><canvas></canvas>");
    let log = site.beside("log");
    // Slow enough that the browser cannot have the whole file by the time it seeks.
    let server = secure(site, &["--rate-limit", "1MiB", "--access-log", &log]);
    let browser = Browser::start(&[]);
    for second in [180, 100, 140] {
        // A new page and a new URL, so that nothing is buffered from the last seek.
        browser.open(&url(&server, "/"));
        let brightness = browser.run(&format!(
            "const video = document.querySelector('video');
             const canvas = document.querySelector('canvas').getContext('2d');
             return new Promise(resolve => {{
                 video.onseeked = () => {{
                     canvas.drawImage(video, 0, 0);
                     resolve(canvas.getImageData(50, 50, 1, 1).data[1]);
                 }};
                 video.src = 'video.webm?{second}';
                 video.currentTime = {second}.5;
             }})"
        ));
        let shown = brightness.as_f64().unwrap() * 219.0 / 255.0;
        assert!((shown - f64::from(second)).abs() < 3.0, "second {shown} for {second}");
    }
    drop(browser);
    for second in [180, 100, 140] {
        let line = format!("video.webm?{second} HTTP/2.0\" 206");
        let ranges = || fs::read_to_string(&log).unwrap().matches(&line).count();
        eventually("a range is logged for the start, and one for the seek", || ranges() >= 2);
    }
}
