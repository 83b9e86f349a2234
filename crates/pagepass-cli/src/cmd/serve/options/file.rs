//! Flags over the config file, and what follows from the two.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use super::Options;
use super::inherit::site_options;
use crate::base::config::{self, Layered, Located, Place};
use crate::base::failure::Failure;
use crate::net::{Address, Endpoint};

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
        let is_file = |path: &&mut PathBuf| !matches!(path.to_str(), Some("-" | "off"));
        let paths = [
            self.root.as_mut(),
            self.token_file.as_mut(),
            self.password_file.as_mut(),
            self.link_key_file.as_mut(),
            self.upgrade_socket.as_mut(),
            self.access_log.as_mut().filter(is_file),
            self.error_log.as_mut().filter(is_file),
            self.tls_client_ca.as_mut(),
            self.proxy_cacert.as_mut(),
            self.proxy_cert.as_mut(),
            self.proxy_key.as_mut(),
            self.spool_dir.as_mut(),
            self.store.as_mut(),
            self.purge_token_file.as_mut(),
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
        let auth = self.forward_auth.iter_mut().flat_map(|server| &mut server.0);
        for url in self.proxy.iter_mut().map(|rule| &mut rule.url).chain(auth) {
            if let Endpoint::Unix(path) = &mut url.target.endpoint {
                *path = config::beside(config, path);
            }
        }
        for pair in self.mount.iter_mut().chain(&mut self.vhost).chain(&mut self.accel_redirect) {
            pair.value = config::beside(config, Path::new(&pair.value)).to_string_lossy().into();
        }
        self.site.iter_mut().for_each(|site| site.value.anchor(config));
    }
}

impl Options {
    /// These flags over the file at `config`. With no file and no site, the root is `.`.
    pub fn read(&self, config: Option<&Path>) -> Result<Located<Self>, Failure> {
        let mut merged = self.over_file(config)?;
        if config.is_none()
            && self.mount.is_empty()
            && self.vhost.is_empty()
            && self.proxy.is_empty()
        {
            merged.value.root.get_or_insert(".".into());
        }
        Ok(merged)
    }

    /// Where the access log goes; `-` is stderr.
    pub fn log_path(&self) -> Option<PathBuf> {
        let default = || std::io::stderr().is_terminal().then(|| "-".into());
        self.access_log.clone().or_else(default).filter(|path| path != Path::new("off"))
    }

    /// The access log and the error log, where they are files.
    pub fn log_files(&self) -> Vec<PathBuf> {
        let logs = [self.log_path(), self.error_log.clone()].into_iter().flatten();
        logs.filter(|path| !matches!(path.to_str(), Some("-" | "off"))).collect()
    }

    /// Whether any site has an upstream, or a server to ask for permission.
    pub fn has_upstreams(&self) -> bool {
        let asks = |site: &Self| site.forward_auth.as_ref().is_some_and(|it| it.0.is_some());
        self.sites().any(|site| !site.proxy.is_empty() || asks(&site))
    }

    /// Where bodies are spooled, if they can be.
    pub fn spool_folder(&self) -> Option<PathBuf> {
        // /tmp is often memory.
        let usual = || match std::env::var_os("TMPDIR").filter(|path| !path.is_empty()) {
            Some(path) => path.into(),
            None => "/var/tmp".into(),
        };
        let is_used = self.has_upstreams() && self.spool_size.is_none_or(|size| size.0 > 0);
        is_used.then(|| self.spool_dir.clone().unwrap_or_else(usual))
    }

    /// The whole settings of each site, in the order of their ids.
    pub fn sites(&self) -> impl Iterator<Item = Self> {
        site_options(self, &Place::default()).into_iter().map(|site| site.value)
    }

    /// Each site's root, and whether it takes uploads.
    pub fn roots(&self) -> Vec<(PathBuf, bool)> {
        let of_site = |site: Self| {
            let internal = site.accel_redirect.into_iter().map(|pair| (pair.value.into(), false));
            internal.chain(site.root.map(|root| (root, site.upload == Some(true))))
        };
        self.sites().flat_map(of_site).collect()
    }

    /// The files of secrets and of trust that a reload reads again.
    pub fn secret_files(&self) -> impl Iterator<Item = &Path> {
        let all = std::iter::once(self).chain(self.site.iter().map(|site| &site.value));
        let files = all.flat_map(|it| {
            let of_tls = [&it.tls_client_ca, &it.proxy_cacert, &it.proxy_cert, &it.proxy_key];
            [&it.token_file, &it.password_file, &it.link_key_file, &it.purge_token_file]
                .into_iter()
                .chain(of_tls)
        });
        files.filter_map(Option::as_deref)
    }
}
