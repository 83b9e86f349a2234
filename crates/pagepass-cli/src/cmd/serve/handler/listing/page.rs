//! The listing as HTML. It is whole without its script, so mirroring tools can read it.

use std::io::Write;
use std::sync::LazyLock;
use std::time::{Duration, UNIX_EPOCH};

use aws_lc_rs::digest::{SHA256, digest};
use base64::Engine;

use super::push_url;
use crate::base::html::push_text;
use crate::base::units::Size;
use crate::cmd::serve::files::directory::Entry;

const STYLE: &str = include_str!("page.css");
const SCRIPT: &str = include_str!("page.js");

/// Lets the page run its own script and style, and nothing else.
pub static POLICY: LazyLock<String> = LazyLock::new(|| {
    let [style, script] = [STYLE, SCRIPT].map(|text| {
        base64::engine::general_purpose::STANDARD.encode(digest(&SHA256, text.as_bytes()))
    });
    format!(
        "default-src 'none'; connect-src 'self'; img-src data:; style-src 'sha256-{style}'; script-src 'sha256-{script}'"
    )
});

pub fn render(path: &[u8], entries: &[Entry], writable: bool) -> Vec<u8> {
    let mut out = Vec::with_capacity(STYLE.len() + SCRIPT.len() + 160 * entries.len());
    // Writing to a vector cannot fail.
    let _ = write_page(&mut out, path, entries, writable);
    out
}

fn write_page(
    out: &mut Vec<u8>,
    path: &[u8],
    entries: &[Entry],
    writable: bool,
) -> std::io::Result<()> {
    out.extend(b"<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n<title>Index of ");
    push_text(out, path);
    write!(out, "</title>\n<link rel=\"icon\" href=\"data:,\">\n<style>{STYLE}</style>\n<h1>")?;
    let folders: Vec<_> = path[..path.len() - 1].split(|&byte| byte == b'/').collect();
    for (depth, name) in folders.iter().enumerate() {
        let above = folders.len() - 1 - depth;
        write!(out, "<a href=\"{}\">", if above == 0 { "./".into() } else { "../".repeat(above) })?;
        push_text(out, name);
        out.extend(b"/</a>");
    }
    out.extend(b"</h1>\n<nav><input id=\"filter\" type=\"search\" placeholder=\"Filter\" aria-label=\"Filter by name\">");
    if writable {
        out.extend(
            b"<label class=\"button\">Upload<input id=\"choose\" type=\"file\" multiple></label>",
        );
    }
    // A form, since mirroring tools follow every link, and would fetch each file twice.
    out.extend(b"<form><button class=\"button\" name=\"tar\">Download all</button></form></nav>\n");
    if writable {
        out.extend(include_bytes!("upload.html"));
    }
    out.extend(b"<table>\n<thead><tr><th aria-sort=\"ascending\"><button>Name</button><th><button>Size</button><th><button>Modified</button></thead>\n<tbody>\n");
    entries.iter().try_for_each(|entry| write_row(out, entry))?;
    write!(out, "</tbody>\n</table>\n<p id=\"count\"></p>\n<script>{SCRIPT}</script>\n</html>\n")
}

fn write_row(out: &mut Vec<u8>, entry: &Entry) -> std::io::Result<()> {
    out.extend(b"<tr><td><a href=\"");
    push_url(out, entry);
    out.extend(b"\">");
    push_text(out, &entry.name);
    match entry.size {
        Some(size) => write!(out, "</a><td data-value=\"{size}\">{}", Size(size))?,
        None => out.extend(b"/</a><td>"),
    }
    // The format ends with the year 9999.
    match entry.modified.min(253_402_300_799) {
        0 => writeln!(out, "<td>"),
        seconds => {
            let date = httpdate::fmt_http_date(UNIX_EPOCH + Duration::from_secs(seconds));
            writeln!(
                out,
                "<td data-value=\"{seconds}\">{} <span>{} UTC</span>",
                &date[5..16],
                &date[17..22]
            )
        }
    }
}
