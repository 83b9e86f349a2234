//! Flags and the config file, checked once and turned into what the workers read.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use pagepass::{FileSender, Method};
use rustix::fs::FileType;

use super::access_log;
use super::files::CacheLimits;
use super::files::compressed::Compressed;
use super::options::{Options, PathGlob, mount, site_options};
use super::origin::SpoolSettings;
use super::root::Patience;
use super::site::{Site, Sites};
use super::store::Store;
use super::tls::Https;
use crate::base::config::Located;
use crate::base::failure::Failure;
use crate::base::units::Time;
use crate::daemon::log::Log;
use crate::net::Network;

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
    pub spool: Option<Arc<SpoolSettings>>,
    pub has_metrics: bool,
    /// Opened by the caller, so that checking the settings creates no file.
    pub log: Option<(Log, access_log::Layout)>,
    /// Set by the caller, once the listeners are bound.
    pub https: Option<Https>,
    /// Opened by the caller, once the process is confined.
    pub store: Option<&'static Store>,
}

#[derive(Clone, Copy)]
pub struct Timeouts {
    pub idle: Duration,
    pub head: Duration,
    pub stall: Duration,
    pub drain: Duration,
    /// For a connection that has switched protocols.
    pub tunnel: Duration,
    /// The shortest that any upstream has.
    pub upstream: Duration,
}

impl Settings {
    /// `descriptors` is the process's limit, which with the user's watches is shared out among `workers`.
    pub fn new(
        options: &Located<Options>,
        workers: usize,
        descriptors: usize,
        former: Option<&Self>,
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
        let sites = sites(options, former.map(|settings| &settings.sites))?;
        check_store(options, &sites)?;
        let of_upstreams = sites.origins().flat_map(|origin| {
            [origin.timeout, origin.stream_timeout, origin.upstream.connect_timeout]
        });
        let upstream = of_upstreams.min().unwrap_or(Duration::MAX);
        let budget = options.spool_size.map_or(1 << 30, |size| size.0);
        Ok(Self {
            sites,
            spool: options.spool_folder().map(|folder| Arc::new(SpoolSettings { folder, budget })),
            has_metrics: options.metrics.is_some(),
            health: options
                .health
                .as_deref()
                .map(|path| mount::url_path(path, place))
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
                tunnel: time(options.stream_timeout, 3600),
                upstream,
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
            store: former.and_then(|former| former.store),
        })
    }
}

fn sites(top: &Located<Options>, former: Option<&Sites>) -> Result<Sites, Failure> {
    for site in &top.site {
        if let Some(key) = site.server_wide().or((!site.site.is_empty()).then(|| "site".into())) {
            return Err(site.place.failure(format_args!(
                "{key} is for the whole server (move it up under [serve])"
            )));
        }
        let prefix = mount::prefix_of(site, &site.place)?;
        let mut globs = site.readers.iter().chain(&site.writers).flat_map(|rule| &rule.paths);
        if let Some(glob) = globs.find(|glob| !glob.may_reach(&prefix)) {
            return Err(site.place.failure(format_args!(
                "the rule for {} covers nothing in this site (start it with the site's path)",
                glob.text
            )));
        }
    }
    let all = site_options(top, &top.place);
    if all.is_empty() {
        return Err(top.place.failure("there is nothing to serve (add root = \"DIR\")"));
    }
    let mut ids = 0..;
    let build = |site: &Located<Options>| {
        Ok((Site::new(&mut ids, site.value.clone(), &site.place, former)?, site.place.clone()))
    };
    let sites = Sites::new(all.iter().map(build).collect::<Result<_, Failure>>()?)?;
    check_error_pages(&sites, &all)?;
    Ok(sites)
}

fn check_store(options: &Located<Options>, sites: &Sites) -> Result<(), Failure> {
    let refuse = |why: &str| Err(options.place.failure(why));
    let Some(store) = &options.store else {
        let has_rules = |site: Options| {
            let has_lists = !(site.store_lifetime.is_empty() && site.store_follow.is_empty());
            has_lists
                || site.store_size.is_some()
                || site.store_stale.is_some()
                || site.purge_token_file.is_some()
        };
        let is_meant = options.sites().any(has_rules);
        return if is_meant {
            refuse("there are settings for a store, but no store (add store)")
        } else {
            Ok(())
        };
    };
    let real = |path: &Path| {
        let absolute = std::path::absolute(path).unwrap_or_default();
        absolute
            .ancestors()
            .find_map(|it| Some(it.canonicalize().ok()?.join(absolute.strip_prefix(it).ok()?)))
    };
    let holds_store =
        |root: &Path| real(root).zip(real(store)).is_some_and(|(root, it)| it.starts_with(root));
    if sites.all().all(|site| site.proxy.is_none()) {
        refuse("the store has no upstream to keep responses of (add proxy)")
    } else if options.store_size.is_some_and(|size| size.0 < 1 << 20) {
        refuse("store-size is under 1MiB (give it a unit, as in 200G)")
    } else if sites.with_roots().any(|site| holds_store(&site.root.path)) {
        refuse("the store lies in a folder that is served (move it out)")
    } else {
        Ok(())
    }
}

/// A site may lack a page that it only inherits, but a page that no site has is a mistake.
fn check_error_pages(sites: &Sites, options: &[Located<Options>]) -> Result<(), Failure> {
    let mut pages = BTreeMap::new();
    for (site, options) in sites.all().zip(options) {
        for (rule, (_, page)) in options.error_page.iter().rev().zip(&site.error_pages) {
            let found = site.root.open(Patience::Wait).and_then(|r| r.status(site.inside(page)));
            let is_file = found.is_ok_and(|found| FileType::from_raw_mode(found.st_mode).is_file());
            pages.entry(&rule.page).or_insert((false, site, &options.place)).0 |= is_file;
        }
    }
    match pages.into_iter().find(|(_, (is_found, ..))| !is_found) {
        Some((page, (_, site, place))) if site.root.path.as_os_str().is_empty() => {
            Err(place
                .failure(format_args!("the error page {page} needs a root to be in (add one)")))
        }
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
