//! `pagepass sign`: making links that `serve` honours until they expire.

use std::path::PathBuf;

use fluent_uri::Uri;
use pagepass_http::path;

use crate::base::failure::{Failure, print};
use crate::base::machine::unix_time;
use crate::base::units::Time;
use crate::net::link::{Keys, Right, Terms};

#[derive(clap::Args)]
pub struct Args {
    /// The address of a file, or with a final / of a folder and all below it
    #[arg(value_name = "URL", required = true)]
    urls: Vec<String>,
    /// The file that the server has as --link-key-file
    #[arg(long, value_name = "FILE", visible_alias = "key-file")]
    link_key_file: PathBuf,
    /// How long the link works
    #[arg(long, value_name = "TIME", default_value = "7d")]
    expires: Time,
    /// Make a link that stores the file, or adds files to the folder, and reads nothing
    #[arg(long)]
    upload: bool,
    /// Limit the link to this user's rights, and name the user in the access log
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
}

pub fn run(args: Args) -> Result<(), Failure> {
    let by = args.user.as_deref().unwrap_or_default();
    if by.contains(char::is_control) {
        return Err(Failure::usage("a user's name has no control characters"));
    } else if args.expires.0.as_secs() == 0 {
        return Err(
            Failure::usage("the link would have expired").remedy("give --expires 1s or more")
        );
    }
    let keys = Keys::read(&args.link_key_file)?;
    let right = if args.upload { Right::Write } else { Right::Read };
    let (expires, mut lines) = (unix_time() + args.expires.0.as_secs(), Vec::new());
    for url in &args.urls {
        let (start, host, decoded) =
            split(url).map_err(|why| Failure::usage(format_args!("cannot sign {url:?}: {why}")))?;
        lines.extend(start.as_bytes());
        path::encode(&decoded, &mut lines);
        lines.extend(keys.sign(
            &Terms::new(right, expires, &decoded, by),
            host.as_bytes(),
            &decoded,
        ));
        lines.push(b'\n');
    }
    print(lines)
}

/// What comes before the path, the host, and the decoded path. People type spaces and accents as
/// they are, so only the start is held to the grammar.
fn split(url: &str) -> Result<(&str, &str, Vec<u8>), &'static str> {
    const WHOLE: &str = "write the whole address, like https://example.org/report.pdf";
    let after_scheme = url.find("://").ok_or(WHOLE)? + 3;
    let (start, rest) =
        url.split_at(url[after_scheme..].find('/').map_or(url.len(), |at| after_scheme + at));
    if url.contains(['?', '#']) {
        return Err("leave out the query, and write a ? or # in a name as %3F or %23");
    }
    let parsed = Uri::parse(start).map_err(|_| WHOLE)?;
    let is_http =
        ["http", "https"].iter().any(|it| parsed.scheme().as_str().eq_ignore_ascii_case(it));
    let authority =
        parsed.authority().filter(|it| is_http && !it.host().is_empty()).ok_or(WHOLE)?;
    if authority.has_userinfo() {
        return Err("leave out the user and the password, which the link would give away");
    }
    let mut decoded = Vec::new();
    path::decode(rest.as_bytes(), &mut decoded).map_err(path::BadPath::why)?;
    Ok((start, authority.host().trim_end_matches('.'), decoded))
}
