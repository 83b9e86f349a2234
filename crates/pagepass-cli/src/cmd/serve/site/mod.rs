//! One directory or upstream served at one path of some hosts, and the choice between such sites.

mod credentials;
mod live;
mod neighbours;
mod permissions;
mod proxy;
mod rate;
mod session;
mod store;

use std::borrow::Cow;
use std::ops::RangeFrom;
use std::path::PathBuf;
use std::sync::Arc;

use pagepass_http::{Status, http1, mime, path};

use rustix::fs::Access;

use self::credentials::Credentials;
pub use self::credentials::Holder;
use self::live::LiveRules;
pub use self::permissions::{Grant, Visitor};
pub use self::proxy::{Auth, Proxy};
use self::rate::RateLimit;
pub use self::session::without_sessions;
pub use self::store::StoreRules;
use super::options::mount::{closeness, is_within, prefix_of, url_path};
use super::options::{AccessRule, FixedReply, HeaderRules, Options, Redirect, Who};
use super::origin::Origin;
use super::root::{Patience, Root};
use super::stats;
use crate::base::config::Place;
use crate::base::failure::Failure;
use crate::net::Network;
use crate::net::link::Keys;

/// Bodies up to this size are kept in memory. A bare C server took 5.8 µs from memory and 6.5 by
/// sendfile at 4 KiB, but 8.7 and 7.9 at 16 KiB.
const MEMORY_UP_TO: u64 = 8 << 10;
/// The same under TLS, where a body that is not in memory costs a read for each response.
const MEMORY_UP_TO_UNDER_TLS: u64 = 32 << 10;

/// Starts the name of every unfinished upload.
pub const STAGING_PREFIX: &str = ".pagepass-upload-";

pub struct Site {
    /// Its place among the sites of these settings.
    pub id: usize,
    /// Its hosts and path, for logs and metrics. A reload knows it by this.
    pub name: String,
    /// Where its metrics are counted.
    pub slot: u16,
    /// Lower case; `*.name` covers every name below it. Empty for the default host.
    hosts: Vec<String>,
    /// Decoded, without a final slash; empty at the top.
    prefix: Vec<u8>,
    /// The prefixes of other sites below this one, whose files are not this site's to show.
    pub nested: Vec<Vec<u8>>,
    /// Those of them that keep some clients out.
    pub guarded: Vec<Vec<u8>>,
    /// The roots of the other sites, which a rename must leave where they are.
    pub other_roots: Vec<PathBuf>,
    /// If not, `root` is only where its error pages are, and may be an empty path.
    pub serves_files: bool,
    pub root: Root,
    pub proxy: Option<Proxy>,
    /// What the upstream's `X-Accel-Redirect` may reach.
    pub internal: Vec<Arc<Site>>,
    pub auth: Option<Auth>,
    pub rate: Option<RateLimit>,
    pub needs_certificate: bool,
    pub replies: Vec<FixedReply>,
    /// The largest body for the upstream.
    pub max_body: u64,
    pub memory_up_to: Option<u64>,
    pub index: Vec<String>,
    /// These pages are whole URL paths, like `prefix`.
    pub spa: Option<Vec<u8>>,
    pub error_pages: Vec<(Status, Vec<u8>)>,
    pub headers: HeaderRules,
    pub redirects: Vec<Redirect>,
    types: Vec<(String, String)>,
    pub listing: bool,
    pub clean_urls: bool,
    pub precompressed: bool,
    pub compress: bool,
    pub immutable: bool,
    pub trusts_uploads: bool,
    pub hidden: bool,
    pub allow: Vec<Network>,
    pub deny: Vec<Network>,
    pub credentials: Option<Credentials>,
    /// Whether a read that no rule covers needs a secret.
    pub private: bool,
    pub readers: Vec<AccessRule>,
    pub writers: Vec<AccessRule>,
    pub link_keys: Option<Keys>,
    /// The largest upload, if uploads are on.
    pub upload: Option<u64>,
    pub live: Option<LiveRules>,
}

impl Site {
    /// Takes ids from `ids`. Its backends keep the state that they have among the `former` sites.
    pub(super) fn new(
        ids: &mut RangeFrom<usize>,
        options: Options,
        place: &Place,
        former: Option<&Sites>,
    ) -> Result<Self, Failure> {
        let prefix = prefix_of(&options, place)?;
        let shown = if prefix.is_empty() { "/".into() } else { String::from_utf8_lossy(&prefix) };
        let name = format!("{}{shown}", options.hosts.join(","));
        let former = former.and_then(|sites| sites.all().find(|site| site.name == name));
        let proxy = Proxy::new(&name, &options, place, former.and_then(|it| it.proxy.as_ref()))?;
        let folders = options.accel_redirect.iter().filter(|_| proxy.is_some());
        let internal = folders.map(|to| {
            let options = options.internal(&to.name, to.value.as_ref());
            Self::new(ids, options, place, None).map(Arc::new)
        });
        let internal = internal.collect::<Result<_, _>>()?;
        let has_authority = options.tls_client_ca.is_some();
        if options.require_client_cert == Some(true) && !has_authority {
            return Err(place.failure("require-client-cert needs an authority (add tls-client-ca)"));
        }
        let page = |page: &str| Ok::<_, Failure>([&prefix[..], &url_path(page, place)?].concat());
        let hosts = options.hosts.clone();
        let is_name = |host: &str| {
            http1::is_authority(host.as_bytes())
                && !host.trim_start_matches("*.").contains('*')
                && (!host.contains(':') || host.ends_with(']'))
        };
        if let Some(host) = hosts.iter().find(|host| !is_name(host)) {
            return Err(place.failure(format_args!("{host:?} is not a host name (write it like example.com or *.example.com, with no port)")));
        }
        if let Some(name) =
            options.index.iter().find(|name| name.contains('/') || name.starts_with(".."))
        {
            return Err(place.failure(format_args!(
                "the index {name:?} is not a file name (write it like index.html)"
            )));
        }
        let credentials =
            Credentials::read(options.token_file.as_deref(), options.password_file.as_deref())?;
        let upload = options.upload == Some(true) && options.root.is_some();
        let private = options.is_private();
        let names_users = |rules: &[AccessRule]| {
            rules
                .iter()
                .flat_map(|rule| &rule.who)
                .any(|who| matches!(who, Who::Users | Who::Named(_)))
        };
        let needs = [
            ("upload", upload && options.writers.is_empty()),
            ("private", private),
            ("a reader's name", names_users(&options.readers)),
            ("a writer's name", upload && names_users(&options.writers)),
        ];
        if let Some((which, _)) = needs.iter().find(|(_, needs)| *needs && credentials.is_none()) {
            return Err(place.failure(format_args!(
                "{which} needs a secret (add token-file or password-file)"
            )));
        }
        let memory_up_to = if options.has_tls() { MEMORY_UP_TO_UNDER_TLS } else { MEMORY_UP_TO };
        let max_body = options.max_upload.map_or(1 << 40, |size| size.0);
        let rate = options.request_rate.and_then(|rate| rate.0);
        Ok(Self {
            id: ids.next().unwrap_or_default(),
            slot: 0,
            guarded: Vec::new(),
            other_roots: Vec::new(),
            serves_files: options.root.is_some(),
            proxy,
            internal,
            auth: Auth::new(&name, &options, former.and_then(|site| site.auth.as_ref()))?,
            rate: rate.map(|rate| RateLimit::new(&name, rate, options.request_burst)),
            needs_certificate: options.require_client_cert.unwrap_or(has_authority),
            max_body,
            name,
            hosts,
            nested: Vec::new(),
            root: checked_root(&options, place)?,
            live: LiveRules::new(&options, place)?,
            memory_up_to: options.method.is_none().then_some(memory_up_to),
            index: if options.index.is_empty() { vec!["index.html".into()] } else { options.index },
            spa: options.spa.as_deref().map(page).transpose()?,
            error_pages: options
                .error_page
                .iter()
                .rev()
                .map(|rule| Ok((rule.status, page(&rule.page)?)))
                .collect::<Result<_, Failure>>()?,
            headers: HeaderRules(options.header),
            redirects: options.redirect,
            replies: options.reply,
            types: options
                .mime
                .into_iter()
                .rev()
                .map(|pair| (pair.name.trim_start_matches(['*', '.']).into(), pair.value))
                .collect(),
            listing: options.listing != Some(false),
            clean_urls: options.clean_urls == Some(true),
            precompressed: options.precompressed != Some(false),
            compress: options.compress == Some(true),
            immutable: options.immutable == Some(true),
            trusts_uploads: options.trust_uploads == Some(true),
            hidden: options.hidden == Some(true),
            allow: options.allow,
            deny: options.deny,
            credentials,
            private,
            readers: options.readers,
            writers: options.writers,
            link_keys: options.link_key_file.as_deref().map(Keys::read).transpose()?,
            upload: upload.then_some(max_body),
            prefix,
        })
    }

    /// Whether this process, as the user that it now is, may do what the site is for.
    pub fn check_access(&self) -> Result<(), Failure> {
        let (verb, access) = match self.upload {
            Some(_) => ("take uploads in", Access::EXEC_OK | Access::WRITE_OK),
            None => ("serve", Access::EXEC_OK),
        };
        rustix::fs::access(&self.root.path, access).map_err(|errno| {
            Failure::cannot(format_args!("{verb} {}", self.root.path.display()), errno)
                .remedy("give the server's user the right")
        })
    }

    /// The URL path of the root, without its final slash.
    pub fn prefix(&self) -> &[u8] {
        &self.prefix
    }

    /// One of this site's URL paths, as a path relative to its root.
    pub fn inside<'a>(&self, path: &'a [u8]) -> &'a [u8] {
        path.get(self.prefix.len() + 1..).unwrap_or_default()
    }

    /// Whether another site has taken over `name` in the folder at the URL path `folder`.
    pub fn has_mount(&self, folder: &[u8], name: &[u8]) -> bool {
        self.nested.iter().any(|prefix| prefix.strip_prefix(folder) == Some(name))
    }

    /// Whether it answers only to names that were chosen for it.
    pub fn has_hosts(&self) -> bool {
        !self.hosts.is_empty()
    }

    /// Whether any name along one of this site's URL paths is [hidden](Self::hides).
    pub fn hides_path(&self, path: &[u8]) -> bool {
        self.inside(path).split(|&byte| byte == b'/').any(|name| self.hides(name))
    }

    /// Whether a file of this name is kept from clients. Unfinished uploads always are.
    pub fn hides(&self, name: &[u8]) -> bool {
        let is_ours = || pagepass_http::field::after(STAGING_PREFIX, name).is_some();
        path::is_hidden_name(name) && (!self.hidden || is_ours())
    }

    pub fn content_type(&self, path: &[u8]) -> Cow<'static, str> {
        let extension = mime::extension(path).unwrap_or_default();
        let chosen =
            self.types.iter().find(|(name, _)| name.as_bytes().eq_ignore_ascii_case(extension));
        chosen.map_or(mime::of(path).into(), |(_, chosen)| chosen.clone().into())
    }

    /// Whether it has a rule that a request must not get around by way of another site.
    fn is_guarded(&self) -> bool {
        let has_lists = !(self.allow.is_empty() && self.deny.is_empty() && self.replies.is_empty());
        let asks = self.guards_reads() || self.needs_certificate || self.auth.is_some();
        has_lists || asks || self.rate.is_some()
    }

    fn closeness(&self, host: &[u8]) -> Option<usize> {
        closeness(&self.hosts, host)
    }

    fn shares_a_host_with(&self, other: &Self) -> bool {
        self.hosts == other.hosts || self.hosts.iter().any(|host| other.hosts.contains(host))
    }
}

pub struct Sites(Vec<Arc<Site>>);

impl Sites {
    pub(super) fn new(mut sites: Vec<(Site, Place)>) -> Result<Self, Failure> {
        for index in 0..sites.len() {
            let site = &sites[index].0;
            let beside = sites
                .iter()
                .filter(|(other, _)| other.id != site.id && other.shares_a_host_with(site));
            if let Some((_, place)) = beside.clone().find(|(other, _)| other.prefix == site.prefix)
            {
                return Err(place.failure("another site has the same host and path (change one, or drop the top-level root)"));
            }
            let nested = beside.filter(|(other, _)| is_within(&other.prefix, &site.prefix));
            let guarded = nested.clone().filter(|(other, _)| other.is_guarded());
            let prefix = |(other, _): &(Site, Place)| other.prefix.clone();
            let found = (nested.map(prefix).collect(), guarded.map(prefix).collect());
            let site = &mut sites[index].0;
            (site.nested, site.guarded) = found;
            site.slot = stats::slot_of(&site.name);
        }
        for index in 0..sites.len() {
            let all = sites.iter().map(|(site, _)| site).filter(|site| site.serves_files);
            let site = &sites[index].0;
            let (fences, uploads) = (site.fences(all.clone()), site.upload_folders(all.clone()));
            let others = all.filter(|other| other.id != site.id).map(|it| it.root.path.clone());
            let other_roots = others.collect();
            let site = &mut sites[index].0;
            (site.root.fences, site.root.uploads) = (fences.into(), uploads.into());
            site.other_roots = other_roots;
        }
        Ok(Self(sites.into_iter().map(|(site, _)| Arc::new(site)).collect()))
    }

    /// Among the sites that name `host` most closely, the one mounted deepest along `path`.
    pub fn choose(&self, host: &[u8], path: &[u8]) -> Option<&Arc<Site>> {
        let closest = self.0.iter().filter_map(|site| site.closeness(host)).max()?;
        let candidates = self
            .0
            .iter()
            .filter(|site| is_within(path, &site.prefix) && site.closeness(host) == Some(closest));
        candidates.max_by_key(|site| site.prefix.len())
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<Site>> {
        self.0.iter()
    }

    pub fn origins(&self) -> impl Iterator<Item = &Arc<Origin>> {
        let asked = self.all().filter_map(|site| Some(&site.auth.as_ref()?.origin));
        self.all().filter_map(|site| Some(&site.proxy.as_ref()?.origin)).chain(asked)
    }

    /// Those that serve files.
    pub fn iter(&self) -> impl Iterator<Item = &Arc<Site>> {
        self.all().filter(|site| site.serves_files)
    }

    /// The same, and those that only `X-Accel-Redirect` reaches.
    pub fn with_roots(&self) -> impl Iterator<Item = &Arc<Site>> {
        self.iter().chain(self.all().flat_map(|site| &site.internal))
    }
}

fn checked_root(options: &Options, place: &Place) -> Result<Root, Failure> {
    let has_rules = !(options.proxy.is_empty() && options.reply.is_empty());
    let given = match (&options.root, &options.pages) {
        (Some(root), _) => root,
        _ if !has_rules => return Err(place.failure("the site has no root (add root = \"DIR\")")),
        (None, Some(pages)) => pages,
        (None, None) => {
            let (path, fences, uploads) = Default::default();
            return Ok(Root { path, open_ended: false, fences, uploads });
        }
    };
    let cannot = |error| {
        Failure::cannot(format_args!("serve {}", given.display()), error)
            .remedy("name a directory that exists and can be read")
    };
    let root = Root {
        path: std::path::absolute(given).map_err(cannot)?,
        open_ended: options.follow_symlinks == Some(true),
        fences: Arc::default(),
        uploads: Arc::default(),
    };
    match root.open(Patience::Wait) {
        Ok(_) => Ok(root),
        Err(errno) if place.is_in_file() => Err(place.failure(cannot(errno.into()))),
        Err(errno) => Err(cannot(errno.into())),
    }
}
