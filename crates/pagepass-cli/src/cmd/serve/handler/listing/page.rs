//! The listing as HTML. It is whole without its script, so mirroring tools can read it.

use std::io::Write;
use std::sync::LazyLock;
use std::time::{Duration, UNIX_EPOCH};

use aws_lc_rs::digest::{SHA256, digest};
use base64::Engine;
use serde::Serialize;

use crate::base::html::push_text;
use crate::base::units::Size;
use crate::cmd::serve::files::directory::Named;

const STYLE: &str = include_str!("page.css");

/// What every page needs, each module after those that it imports.
const FOR_READERS: &[&str] = &[
    include_str!("script/dom.js"),
    include_str!("script/format.js"),
    include_str!("script/folder.js"),
    include_str!("script/dialog.js"),
    include_str!("script/server.js"),
    include_str!("script/table.js"),
    include_str!("script/download.js"),
    include_str!("script/reader.js"),
];
const FOR_WRITERS: &[&str] = &[
    include_str!("script/actions.js"),
    include_str!("script/transfer.js"),
    include_str!("script/queue.js"),
    include_str!("script/intake.js"),
    include_str!("script/writer.js"),
];

/// For a site without users or uploads, and for one with them.
static SCRIPTS: LazyLock<[String; 2]> =
    LazyLock::new(|| [joined(FOR_READERS), joined(&[FOR_READERS, FOR_WRITERS].concat())]);

/// Modules as one, so that the page is one request. They share a scope, so it needs no imports.
fn joined(modules: &[&str]) -> String {
    let lines = modules.iter().flat_map(|module| module.lines()).map(str::trim_start);
    let is_comment = |line: &str| {
        let is_cast = line.contains("*/ (");
        line.starts_with("//")
            || (["/**", "* ", "*/"].iter().any(|it| line.starts_with(it)) && !is_cast)
    };
    let code =
        lines.filter(|line| !(line.is_empty() || line.starts_with("import ") || is_comment(line)));
    code.flat_map(|line| [line, "\n"]).collect()
}

/// The rows that a browser shows while the rest arrive.
const FIRST_ROWS: usize = 100;
/// Makes plain text of the remaining rows, but only where scripts run. The script then builds the
/// few that are in view, while other clients still find them all.
const DEFER_ROWS: &str = r#"document.write('<script type="text/plain">')"#;

/// What the script needs to know. `script/folder.js` has the same type.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct State {
    pub user: Option<String>,
    /// The link that the page was reached by, as a query.
    pub query: String,
    /// Of the rows, for selections.
    pub version: String,
    /// `None` if no upload is taken.
    pub max_upload: Option<u64>,
    pub has_accounts: bool,
    pub has_session: bool,
    pub may_write: bool,
    pub may_share: bool,
    /// It only takes uploads.
    pub is_drop_box: bool,
}

/// Lets the page run its own script and style, and nothing else. One with buttons that change
/// things cannot be framed, so no other page can trick a click on them.
pub fn policy(state: &State) -> String {
    static POLICY: LazyLock<String> = LazyLock::new(|| {
        let [style, read, write, defer] =
            [STYLE, &SCRIPTS[0], &SCRIPTS[1], DEFER_ROWS].map(|text| {
                base64::engine::general_purpose::STANDARD.encode(digest(&SHA256, text.as_bytes()))
            });
        format!(
            "default-src 'none'; connect-src 'self'; img-src data:; style-src 'sha256-{style}'; script-src 'sha256-{read}' 'sha256-{write}' 'sha256-{defer}'"
        )
    });
    let acts = state.max_upload.is_some() || state.may_share;
    [POLICY.as_str(), if acts { "; frame-ancestors 'none'" } else { "" }].concat()
}

/// All that comes before the first of `count` rows. The folders that end within the first `scope`
/// bytes of `path` are out of reach.
pub fn head(path: &[u8], scope: usize, state: &State, count: usize) -> Vec<u8> {
    let mut out = Vec::new();
    for (index, piece) in include_str!("page.html").split('$').enumerate() {
        match piece {
            _ if index % 2 == 0 => out.extend(piece.as_bytes()),
            "path" => push_text(&mut out, path),
            "style" => out.extend(STYLE.as_bytes()),
            "script" => {
                let acts = state.has_accounts || state.max_upload.is_some();
                out.extend(SCRIPTS[usize::from(acts)].as_bytes());
            }
            "state" => push_text(&mut out, &serde_json::to_vec(state).expect("it is plain data")),
            "trail" => push_trail(&mut out, path, scope, &state.query),
            "listed" => out.extend(if state.is_drop_box { &b" hidden"[..] } else { b"" }),
            "fields" => {
                out.extend(if state.may_write {
                    &b"<input type=\"hidden\" name=\"list\">"[..]
                } else {
                    b""
                });
                let value = state.query.split_once('=').map(|(_, value)| value.as_bytes());
                if let Some(value) = value.and_then(pagepass_http::path::decode_value) {
                    out.extend(b"<input type=\"hidden\" name=\"link\" value=\"");
                    push_text(&mut out, &value);
                    out.extend(b"\">");
                }
            }
            "count" => {
                let plural = if count == 1 { "" } else { "s" };
                out.extend(format!("{} item{plural}", indicatif::HumanCount(count as u64)).bytes());
            }
            unknown => unreachable!("page.html asks for {unknown}"),
        }
    }
    out
}

fn push_trail(out: &mut Vec<u8>, path: &[u8], scope: usize, query: &str) {
    let (names, mut end): (Vec<_>, _) = (path.split_inclusive(|&byte| byte == b'/').collect(), 0);
    for (depth, name) in names.iter().enumerate() {
        end += name.len();
        let above = "../".repeat(names.len() - 1 - depth);
        if above.is_empty() {
            push_text(out, name);
        } else if end >= scope {
            out.extend(format!("<a href=\"{above}{query}\">").bytes());
            push_text(out, name);
            out.extend(b"</a>");
        }
    }
}

/// `script/folder.js` reads these back. Writing to a vector cannot fail.
pub fn push_row(out: &mut Vec<u8>, index: usize, (name, entry): Named<'_>, url: &[u8]) {
    if index == FIRST_ROWS {
        let _ = write!(out, "<script>{DEFER_ROWS}</script>");
    }
    out.extend([b"<tr><td><a href=\"", url, b"\">"].into_iter().flatten());
    push_text(out, name);
    let _ = match entry.size {
        Some(size) => write!(out, "</a><td data-value=\"{size}\">{}", Size(size)),
        None => write!(out, "/</a><td data-value=\"\">"),
    };
    // The format ends with the year 9999.
    let seconds = entry.modified.min(253_402_300_799);
    let _ = write!(out, "<td data-value=\"{seconds}\">");
    if seconds > 0 {
        let date = httpdate::fmt_http_date(UNIX_EPOCH + Duration::from_secs(seconds));
        let _ = write!(out, "{} <span>{} UTC</span>", &date[5..16], &date[17..22]);
    }
    out.push(b'\n');
}

pub fn push_end(out: &mut Vec<u8>, rows: usize) {
    if rows > FIRST_ROWS {
        out.extend(b"</script>");
    }
    out.extend(b"</tbody>\n</table>\n</main>\n</html>\n");
}
