//! A site's upstream and its server for permissions, built from the settings.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use pagepass_http::caching::is_among;
use pagepass_http::field;
use pagepass_tls::{Client, Identity};

use super::{Site, StoreRules};
use crate::base::config::Place;
use crate::base::failure::Failure;
use crate::base::units::Time;
use crate::cmd::serve::options::{Options, RequestRule, UpstreamUrl};
use crate::cmd::serve::origin::Origin;
use crate::daemon::upstream::{Balancer, Checks, Health, Probe, Tls, Upstream, Watch, period};

/// Requests that may wait while every backend is at its `max`.
const QUEUE: usize = 4096;

pub struct Proxy {
    pub origin: Arc<Origin>,
    checks: Checks,
    /// What takes the place of the site's prefix, if anything does.
    pub path: Option<String>,
    pub rules: Vec<RequestRule>,
    /// How `Location` starts when a backend redirects to itself.
    pub own_urls: Vec<String>,
    pub spools_requests: bool,
    /// If it uses the store.
    pub store: Option<Arc<StoreRules>>,
}

/// `forward-auth`.
pub struct Auth {
    pub origin: Arc<Origin>,
    pub path: String,
    /// The fields of its answer that go on to the upstream.
    pub copied: Vec<String>,
}

impl Proxy {
    /// `None` for a site without an upstream. Backends that `former` had keep their state.
    pub fn new(
        name: &str,
        options: &Options,
        place: &Place,
        former: Option<&Self>,
    ) -> Result<Option<Self>, Failure> {
        let urls: Vec<_> = options.proxy.iter().map(|rule| &rule.url).collect();
        let Some(first) = urls.first() else { return Ok(None) };
        if let Some(why) = contradiction(&urls, options) {
            return Err(place.failure(format_args!("the proxy of {name}: {why}")));
        }
        let is_checked = options.proxy_health.is_some();
        let former = former.map(|proxy| &*proxy.origin);
        let origin = origin(format!("site {name}"), &urls, is_checked, options, former)?;
        let (scheme, path) = (if first.is_secure { "https" } else { "http" }, &first.path);
        let own_url = |backend| {
            format!("{scheme}://{}{}", origin.authority_of(backend), path.trim_end_matches('/'))
        };
        let probe = options.proxy_health.clone().map(|health| Probe {
            port: options.proxy_health_port,
            tls: origin.tls.as_ref().filter(|_| options.proxy_health_port.is_none()).cloned(),
            ..Probe::new(health)
        });
        Ok(Some(Self {
            checks: Checks::new(probe, options.proxy_health_interval),
            path: Some(path.clone()).filter(|path| !path.is_empty()),
            rules: options.proxy_header.clone(),
            own_urls: origin.upstream.balancer.backends().map(|it| own_url(it)).collect(),
            spools_requests: options.spool_requests == Some(true),
            store: StoreRules::new(options)?,
            origin,
        }))
    }

    /// Looks the backends' names up, which blocks, and starts their health checks.
    pub fn watch(&self) -> Result<Vec<Watch>, Failure> {
        watch(&self.origin, &self.checks)
    }
}

impl Site {
    /// Appends a field of the upstream's response to a request for `path`, as the client gets it.
    pub fn pass_field(&self, path: &[u8], name: &[u8], value: &[u8], out: &mut Vec<u8>) {
        if !self.headers.removes(path, name) {
            let is_location = is_among(name, &["location", "content-location"]);
            let moved = is_location.then(|| self.relocated(value)).flatten();
            field::push_bytes(out, name, moved.as_deref().unwrap_or(value));
        }
    }

    /// The path by which a client reaches `url`, if that names one of the site's backends.
    pub fn relocated(&self, url: &[u8]) -> Option<Vec<u8>> {
        let proxy = self.proxy.as_ref()?;
        let mut rests = proxy.own_urls.iter().filter_map(|own| field::after(own, url));
        let rest = rests.find(|rest| matches!(rest, [] | [b'/' | b'?' | b'#', ..]))?;
        let mut moved = Vec::new();
        if proxy.path.is_some() {
            pagepass_http::path::encode(self.prefix(), &mut moved);
        }
        if moved.is_empty() {
            // `//host` would be another self.
            let slashes = rest.iter().take_while(|byte| b"/\\".contains(byte)).count();
            return Some([b"/", &rest[slashes..]].concat());
        }
        Some([&moved, rest].concat())
    }
}

impl Auth {
    pub fn new(
        name: &str,
        options: &Options,
        former: Option<&Self>,
    ) -> Result<Option<Self>, Failure> {
        let Some(url) = options.forward_auth.as_ref().and_then(|server| server.0.as_ref()) else {
            return Ok(None);
        };
        let (name, former) = (format!("forward-auth of {name}"), former.map(|auth| &*auth.origin));
        let names = options.forward_auth_header.iter().flat_map(|list| list.split([',', ' ']));
        // That name is the upstream's.
        let options = &Options { proxy_tls_name: None, ..options.clone() };
        Ok(Some(Self {
            origin: origin(name, &[url], false, options, former)?,
            path: if url.path.is_empty() { "/".into() } else { url.path.clone() },
            copied: names.filter(|name| !name.is_empty()).map(Into::into).collect(),
        }))
    }

    pub fn watch(&self) -> Result<Vec<Watch>, Failure> {
        watch(&self.origin, &Checks::new(None, None))
    }
}

fn watch(origin: &Origin, checks: &Checks) -> Result<Vec<Watch>, Failure> {
    let backends = origin.upstream.balancer.backends().inspect(|it| it.resolve_if_new());
    backends
        .filter_map(|it| Watch::start(&origin.upstream, it, checks.clone()).transpose())
        .collect()
}

fn contradiction(urls: &[&UpstreamUrl], options: &Options) -> Option<&'static str> {
    let kind = |url: &UpstreamUrl| (url.is_secure, url.is_http2, url.path.clone());
    let repeats = |(at, url): (usize, &&UpstreamUrl)| {
        urls[..at].iter().any(|other| other.target.endpoint == url.target.endpoint)
    };
    let is_brief = |time: Option<Time>| time.is_some_and(|it| it.0 < Duration::from_millis(10));
    let gets = matches!(options.proxy_health, Some(Health::Http(_)));
    Some(if urls.iter().any(|url| kind(url) != kind(urls[0])) {
        "its URLs differ in scheme or path (let them differ only in host and port)"
    } else if urls.iter().enumerate().any(repeats) {
        "a backend is named twice (name it once, with a weight)"
    } else if !gets && options.proxy_health.as_ref().is_some_and(|health| *health != Health::Tcp) {
        "proxy-health is a database's check (use tcp, or a path like /healthz)"
    } else if gets && urls[0].is_http2 && options.proxy_health_port.is_none() {
        "proxy-health gets its path by HTTP/1.1 (use tcp, or add proxy-health-port)"
    } else if is_brief(options.proxy_health_interval) || is_brief(options.proxy_connect_timeout) {
        "proxy-health-interval or proxy-connect-timeout is too short (use 10ms or more)"
    } else if options.proxy_key.is_some() && options.proxy_cert.is_none() {
        "proxy-key has no certificate (add proxy-cert)"
    } else if options.root.is_some() && options.upload == Some(true) {
        "both it and upload would take PUT (take uploads in a site of their own)"
    } else {
        return None;
    })
}

pub fn origin(
    name: String,
    urls: &[&UpstreamUrl],
    is_checked: bool,
    options: &Options,
    former: Option<&Origin>,
) -> Result<Arc<Origin>, Failure> {
    let targets = |backups| {
        let urls = urls.iter().filter(|url| url.is_backup == backups);
        urls.map(|url| url.target.clone()).collect::<Vec<_>>()
    };
    let (balance, former) =
        (options.proxy_balance.unwrap_or_default(), former.map(|it| &it.upstream));
    let known = former.map(|upstream| &upstream.balancer);
    let timeout = period(options.proxy_timeout, 60);
    let upstream = Arc::new(Upstream {
        name,
        balancer: Balancer::new(&targets(false), &targets(true), balance, is_checked, known),
        queue: former.map(|upstream| Arc::clone(&upstream.queue)).unwrap_or_default(),
        queue_limit: QUEUE,
        queue_timeout: timeout,
        connect_timeout: period(options.proxy_connect_timeout, 5),
        mark: None,
        keeps_source: false,
    });
    let (is_http2, stream_timeout) = (urls[0].is_http2, period(options.stream_timeout, 3600));
    let tls = urls[0].is_secure.then(|| tls(options, is_http2)).transpose()?;
    Ok(Arc::new(Origin { id: Origin::next_id(), upstream, tls, is_http2, timeout, stream_timeout }))
}

pub fn tls(options: &Options, is_http2: bool) -> Result<Tls, Failure> {
    /// Read once, since the sandbox hides the system's authorities from a reload.
    static SYSTEM: OnceLock<Client> = OnceLock::new();
    let mut client = match (&options.proxy_cacert, SYSTEM.get()) {
        (Some(file), _) => Client::trusting(file).map_err(Failure::new)?,
        (None, Some(system)) => system.clone(),
        (None, None) => {
            let system = Client::system().map_err(Failure::new)?;
            SYSTEM.get_or_init(|| system).clone()
        }
    };
    if let Some(chain) = &options.proxy_cert {
        let identity = Identity::load(chain, options.proxy_key.as_ref().unwrap_or(chain));
        client = client.with_identity(&identity.map_err(Failure::new)?);
    }
    let client = client.with_protocols(&[if is_http2 { b"h2" } else { b"http/1.1" }]);
    Ok(Tls { client, name: options.proxy_tls_name.clone() })
}
