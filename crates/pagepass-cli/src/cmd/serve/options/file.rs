//! Flags over the config file, and what follows from the two.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use super::Options;
use super::inherit::site_options;
use crate::base::config::{self, Layered, Located, Place};
use crate::base::failure::Failure;
use crate::net::Address;

impl Layered for Options {
    const TABLE: &str = "serve";

    fn fill_from(&mut self, file: Self) {
        // `--upload` does not open the reads that the file's password closes.
        if file.is_private() {
            self.private.get_or_insert(true);
        }
        self.inherit(&file);
        (self.hosts, self.path, self.site) = (file.hosts, file.path, file.site);
    }

    fn anchor(&mut self, config: &Path) {
        let log =
            self.access_log.as_mut().filter(|path| !matches!(path.to_str(), Some("-" | "off")));
        let paths = [
            self.root.as_mut(),
            self.token_file.as_mut(),
            self.password_file.as_mut(),
            self.upgrade_socket.as_mut(),
            log,
        ];
        let of_acme = [self.acme_cacert.as_mut(), self.acme_state.as_mut()];
        let paths = paths.into_iter().chain(of_acme).flatten().chain(&mut self.sandbox_read);
        paths
            .chain(&mut self.tls_cert)
            .chain(&mut self.tls_key)
            .for_each(|path| *path = config::beside(config, path));
        for address in self.listen.iter_mut().chain(&mut self.listen_http).chain(&mut self.metrics)
        {
            if let Address::Unix(path) = address {
                *path = config::beside(config, path);
            }
        }
        for pair in self.mount.iter_mut().chain(&mut self.vhost) {
            pair.value = config::beside(config, Path::new(&pair.value)).to_string_lossy().into();
        }
        self.site.iter_mut().for_each(|site| site.value.anchor(config));
    }
}

impl Options {
    /// These flags over the file at `config`. With no file and no site, the root is `.`.
    pub fn read(&self, config: Option<&Path>) -> Result<Located<Self>, Failure> {
        let mut merged = self.over_file(config)?;
        if config.is_none() && self.mount.is_empty() && self.vhost.is_empty() {
            merged.value.root.get_or_insert(".".into());
        }
        Ok(merged)
    }

    /// Where the access log goes; `-` is stderr.
    pub fn log_path(&self) -> Option<PathBuf> {
        let default = || std::io::stderr().is_terminal().then(|| "-".into());
        self.access_log.clone().or_else(default).filter(|path| path != Path::new("off"))
    }

    /// The same, unless it is stderr.
    pub fn log_file(&self) -> Option<PathBuf> {
        self.log_path().filter(|path| path != Path::new("-"))
    }

    /// The whole settings of each site, in the order of their ids.
    pub fn sites(&self) -> impl Iterator<Item = Self> {
        site_options(self, &Place::default()).into_iter().map(|site| site.value)
    }

    /// Each site's root, and whether it takes uploads.
    pub fn roots(&self) -> Vec<(PathBuf, bool)> {
        self.sites().filter_map(|site| Some((site.root?, site.upload == Some(true)))).collect()
    }

    /// Every token file and password file.
    pub fn secret_files(&self) -> impl Iterator<Item = &Path> {
        let all = std::iter::once(self).chain(self.site.iter().map(|site| &site.value));
        all.flat_map(|options| [options.token_file.as_deref(), options.password_file.as_deref()])
            .flatten()
    }
}
