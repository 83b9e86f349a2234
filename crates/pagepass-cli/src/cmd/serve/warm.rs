//! `--warm`: loading chosen files into the page cache.

use std::io;

use pagepass::internal::page_cache;

use super::files::directory::Walk;
use super::root::Patience;
use super::settings::Settings;
use super::site::Site;
use crate::base::failure::{Failure, say};
use crate::base::units::Size;

/// Blocks until the files are loaded. One that cannot be is named, and the rest go on.
pub fn run(settings: &Settings) {
    let (mut files, mut bytes) = (0, 0);
    for site in settings.sites.iter() {
        let warmed = each_match(site, settings, |walk, path, size| {
            let opened = walk.root.open(site.inside(path), Patience::Wait).map_err(io::Error::from);
            match opened.and_then(|(file, _)| page_cache::load(file, 0, size)) {
                Ok(()) => (files, bytes) = (files + 1, bytes + size),
                Err(error) => say(Failure::cannot(
                    format_args!("warm {}", String::from_utf8_lossy(path)),
                    error,
                )),
            }
        });
        if let Err(errno) = warmed {
            say(Failure::cannot(
                format_args!("search {} for files to warm", site.root.path.display()),
                errno,
            ));
        }
    }
    match files {
        0 => say("warmed no file (a glob matches URL paths, as in '*.bin' or '/models/**')"),
        _ => say(format_args!("warmed {} (files: {files})", Size(bytes))),
    }
}

fn each_match(
    site: &Site,
    settings: &Settings,
    mut visit: impl FnMut(&Walk, &[u8], u64),
) -> rustix::io::Result<()> {
    let mut walk = Walk::new(site, &[site.prefix(), b"/"].concat(), None, None)?;
    while let Some(found) = walk.next(site).transpose() {
        // A folder that cannot be read is passed over.
        let Ok((path, entry)) = found else { continue };
        if let Some(size) =
            entry.size.filter(|_| settings.warm.iter().any(|glob| glob.matches(&path)))
        {
            visit(&walk, &path, size);
        }
    }
    Ok(())
}
