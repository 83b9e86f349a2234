//! Which flags apply to which kind of copy. A flag that would have no effect is refused.

use pagepass::Method;

use super::Args;
use super::typed::Attribute;
use crate::base::failure::Failure;
use crate::fs::transfer::operands::Kind::{self, Download, Local, Remote};
use crate::fs::transfer::options::When;

const FILES: &[Kind] = &[Local, Remote];

/// The flags that only some kinds take: the field, its spelling, and those kinds.
const LIMITED: &[(&str, &str, &[Kind])] = &[
    ("dereference", "-L", FILES),
    ("no_dereference", "-P", FILES),
    ("follow_operands", "-H", FILES),
    ("one_file_system", "-x", FILES),
    ("exclude", "--exclude", FILES),
    ("direct", "--direct", FILES),
    ("allow_changing", "--allow-changing", FILES),
    ("rsh", "-e", &[Remote]),
    ("remote_path", "--remote-path", &[Remote]),
    ("plain", "--plain", &[Remote]),
    ("ktls", "--ktls", &[Remote]),
    ("rdma", "--rdma", &[Remote]),
    ("port", "--port", &[Remote]),
    ("ssh_only", "--ssh-only", &[Remote]),
    ("retries", "--retries", &[Remote, Download]),
    ("stall_timeout", "--stall-timeout", &[Remote, Download]),
    ("checksum", "--checksum", &[Download]),
    ("header", "--header", &[Download]),
    ("cacert", "--cacert", &[Download]),
];

impl Args {
    pub fn check_kind(&self, kind: Kind) -> Result<(), Failure> {
        use Attribute::{Links, Mode, Ownership, Xattr};
        let method = self.method.map(|method| format!("--method {method}")).unwrap_or_default();
        let method_kinds: &[Kind] = match self.method {
            Some(Method::Reflink | Method::CopyFileRange) => &[Local],
            Some(Method::Sendfile | Method::Mmap) => FILES,
            _ => &[Local, Remote, Download],
        };
        // Of a file's attributes, a web server tells only its date.
        let is_untold = |name| [Mode, Ownership, Links, Xattr].contains(name);
        let by_value: [(bool, &str, &[Kind]); 4] = [
            (self.reflink == When::Always, "--reflink=always", &[Local]),
            (self.sparse == When::Always, "--sparse=always", FILES),
            (self.preserve.iter().any(is_untold), "--preserve, except for timestamps,", FILES),
            (true, &method, method_kinds),
        ];
        let by_name = LIMITED.iter().map(|&(id, flag, kinds)| (self.typed.has(id), flag, kinds));
        let mut flags = by_name.chain(by_value);
        match flags.find(|(is_given, _, kinds)| *is_given && !kinds.contains(&kind)) {
            None => Ok(()),
            Some((_, flag, kinds)) => {
                let kinds: Vec<_> = kinds.iter().copied().map(describe).collect();
                let message = format!("{flag} does not apply to {}", describe(kind));
                Err(Failure::usage(message).remedy(format!("it is for {}", kinds.join(" or "))))
            }
        }
    }
}

fn describe(kind: Kind) -> &'static str {
    match kind {
        Local => "a local copy",
        Remote => "a copy with HOST:PATH",
        Download => "an http(s):// source",
    }
}
