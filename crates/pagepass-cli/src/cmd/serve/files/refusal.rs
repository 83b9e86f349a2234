//! Telling the operator why a file that is there was not served.

use rustix::io::Errno;

use crate::cmd::serve::site::Site;
use crate::daemon::log::errors;

pub fn report_refusal(errno: Errno, site: &Site, path: &[u8]) {
    let why = match errno {
        Errno::ACCESS | Errno::PERM => "a file may not be read (give the server's user the right)",
        Errno::XDEV => {
            "a symlink leads out of the root (see follow-symlinks), or to a stricter site"
        }
        Errno::LOOP => "symlinks lead in a circle",
        Errno::NXIO | Errno::NODEV => "a name is not that of a regular file",
        _ => return,
    };
    errors::report("file", format_args!("site {}: {why}", site.name), |line| {
        _ = line.text("path", path)
    });
}
