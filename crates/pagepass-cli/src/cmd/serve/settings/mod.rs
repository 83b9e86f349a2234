//! Flags and the config file, checked once and turned into what the workers read.

mod credentials;
mod inherit;
mod neighbours;
mod options;
mod rules;
mod site;

use std::collections::BTreeMap;
use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;

use pagepass::{FileSender, Method};
use rustix::fs::FileType;

pub use options::Options;
pub use rules::PathGlob;
pub use site::{Site, Sites};

use self::inherit::site_options;
use super::access_log;
use super::files::{CacheLimits, Patience};
use super::handler::Compressed;
use super::tls::Https;
use crate::base::config::{self, Located, Place};
use crate::base::failure::Failure;
use crate::base::units::Time;
use crate::daemon::log::Log;
use crate::net::{Address, Network};

/// Open files that one worker's cache may keep, however high the descriptor limit is.
const MOST_CACHED_FILES: usize = 16_384;

/// Shared by the workers, and replaced whole by a reload.
pub struct Settings {
    pub sites: Sites,
    pub health: Option<Vec<u8>>,
    pub trusted: Vec<Network>,
    pub proxy_protocol: bool,
    pub max_connections: usize,
    pub max_connections_per_client: Option<usize>,
    pub rate_limit: Option<u64>,
    pub timeouts: Timeouts,
    pub method: Method,
    /// Whether that was asked for, rather than the default.
    pub method_is_forced: bool,
    pub cache: CacheLimits,
    pub compressed: Compressed,
    pub warm: Vec<PathGlob>,
    /// Opened by the caller, so that checking the settings creates no file.
    pub log: Option<(Log, access_log::Format)>,
    /// Set by the caller, once the listeners are bound.
    pub https: Option<Https>,
}

#[derive(Clone, Copy)]
pub struct Timeouts {
    pub idle: Duration,
    pub head: Duration,
    pub stall: Duration,
    pub drain: Duration,
}

impl Options {
    /// These flags over the file at `config`, if there is one.
    pub fn over_file(&self, config: Option<&Path>) -> Result<Located<Self>, Failure> {
        let mut merged = Located::flag("--", self.clone());
        if let Some(config) = config {
            let mut file: Located<Self> = config::load(config, "serve")?;
            file.value.anchor(config);
            // `--upload` does not open the reads that the file's password closes.
            if file.is_private() {
                merged.value.private.get_or_insert(true);
            }
            merged.value.inherit(&file);
            (merged.value.hosts, merged.value.path) = (file.value.hosts, file.value.path);
            (merged.value.site, merged.place) = (file.value.site, file.place);
        } else if self.mount.is_empty() && self.vhost.is_empty() {
            merged.value.root.get_or_insert(".".into());
        }
        Ok(merged)
    }

    /// Makes the paths written in the file at `config` start from its folder.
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

    /// Where the access log goes; `-` is stderr.
    pub fn log_path(&self) -> Option<PathBuf> {
        let default = || std::io::stderr().is_terminal().then(|| "-".into());
        self.access_log.clone().or_else(default).filter(|path| path != Path::new("off"))
    }

    /// The same, unless it is stderr.
    pub fn log_file(&self) -> Option<PathBuf> {
        self.log_path().filter(|path| path != Path::new("-"))
    }

    /// The whole settings of each site, in the order of [`Sites::iter`].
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

impl Settings {
    /// `descriptors` is the process's limit, which with the user's watches is shared out among `workers`.
    pub fn new(
        options: &Located<Options>,
        workers: usize,
        descriptors: usize,
    ) -> Result<Self, Failure> {
        let place = &options.place;
        let method = options.method.map_or(Method::Sendfile, |method| *method);
        if !FileSender::METHODS.contains(&method) {
            return Err(place.failure(format_args!(
                "the method {method} cannot send to a socket (use sendfile, mmap or read-write)"
            )));
        }
        if options.proxy_protocol == Some(true) && options.trusted_proxy.is_empty() {
            return Err(
                place.failure("proxy-protocol needs to know whom to believe (add trusted-proxy)")
            );
        }
        // As everywhere else, a timeout of 0 is none.
        let time = |given: Option<Time>, default| match given
            .map_or(Duration::from_secs(default), |time| time.0)
        {
            Duration::ZERO => Duration::MAX,
            time => time,
        };
        Ok(Self {
            sites: sites(options)?,
            health: options
                .health
                .as_deref()
                .map(|path| site::url_path(path, place))
                .transpose()?,
            trusted: options.trusted_proxy.clone(),
            proxy_protocol: options.proxy_protocol == Some(true),
            max_connections: options.max_connections.map_or(100_000, usize::from),
            max_connections_per_client: options.max_connections_per_client.map(usize::from),
            rate_limit: options.rate_limit.map(|rate| rate.0).filter(|&rate| rate > 0),
            timeouts: Timeouts {
                idle: time(options.idle_timeout, 75),
                head: time(options.header_timeout, 20),
                stall: time(options.stall_timeout, 60),
                drain: options.drain_timeout.map_or(Duration::from_secs(30), |time| time.0),
            },
            method,
            method_is_forced: options.method.is_some(),
            cache: CacheLimits {
                bytes: options.cache_size.map_or(128 << 20, |size| size.0),
                descriptors: (descriptors / 4 / workers).min(MOST_CACHED_FILES),
                watches: options.cache_watches.unwrap_or(*USERS_WATCHES / 4) / workers,
            },
            compressed: Compressed::new(
                options.compress_cache_size.map_or(64 << 20, |size| size.0),
            ),
            warm: options
                .warm
                .iter()
                .map(|glob| glob.parse().map_err(|why| place.failure(why)))
                .collect::<Result<_, _>>()?,
            log: None,
            https: None,
        })
    }
}

fn sites(top: &Located<Options>) -> Result<Sites, Failure> {
    for site in &top.site {
        if let Some(key) = site.server_wide().or((!site.site.is_empty()).then(|| "site".into())) {
            return Err(site.place.failure(format_args!(
                "{key} is for the whole server (move it up under [serve])"
            )));
        }
    }
    let all = site_options(top, &top.place);
    if all.is_empty() {
        return Err(top.place.failure("there is nothing to serve (add root = \"DIR\")"));
    }
    let build = |(id, site): (usize, &Located<Options>)| {
        Ok((Site::new(id, site.value.clone(), &site.place)?, site.place.clone()))
    };
    let sites = Sites::new(all.iter().enumerate().map(build).collect::<Result<_, Failure>>()?)?;
    check_error_pages(&sites, &all)?;
    Ok(sites)
}

/// A site may lack a page that it only inherits, but a page that no site has is a mistake.
fn check_error_pages(sites: &Sites, options: &[Located<Options>]) -> Result<(), Failure> {
    let mut pages = BTreeMap::new();
    for (site, options) in sites.iter().zip(options) {
        for (rule, (_, page)) in options.error_page.iter().rev().zip(&site.error_pages) {
            let found = site.root.open(Patience::Wait).and_then(|r| r.status(site.inside(page)));
            let is_file = found.is_ok_and(|found| FileType::from_raw_mode(found.st_mode).is_file());
            pages.entry(&rule.page).or_insert((false, site, &options.place)).0 |= is_file;
        }
    }
    match pages.into_iter().find(|(_, (is_found, ..))| !is_found) {
        Some((page, (_, site, place))) => Err(place.failure(format_args!(
            "the error page {page} is not a file under {} (create it, or remove the error-page)",
            site.root.path.display()
        ))),
        None => Ok(()),
    }
}

/// Read once, since the sandbox hides it from a reload.
static USERS_WATCHES: LazyLock<usize> = LazyLock::new(|| {
    let limit = std::fs::read_to_string("/proc/sys/fs/inotify/max_user_watches");
    // 8,192 is the least that the kernel sets by itself.
    limit.ok().and_then(|limit| limit.trim().parse().ok()).unwrap_or(8192)
});
