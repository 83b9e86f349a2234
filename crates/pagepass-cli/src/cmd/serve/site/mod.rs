//! One directory served at one path of some hosts, and the choice between such sites.

mod credentials;
mod neighbours;

use std::borrow::Cow;
use std::sync::Arc;

use pagepass_http::{Status, http1, mime, path};

use rustix::fs::Access;

use self::credentials::Credentials;
use super::options::mount::{closeness, is_within, prefix_of, url_path};
use super::options::{HeaderRules, Options, Redirect};
use super::root::{Patience, Root};
use crate::base::config::Place;
use crate::base::failure::Failure;
use crate::net::Network;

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
    /// Lower case; `*.name` covers every name below it. Empty for the default host.
    hosts: Vec<String>,
    /// Decoded, without a final slash; empty at the top.
    prefix: Vec<u8>,
    /// The prefixes of other sites below this one, whose files are not this site's to show.
    pub nested: Vec<Vec<u8>>,
    pub root: Root,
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
    trusts_uploads: bool,
    pub hidden: bool,
    pub allow: Vec<Network>,
    pub deny: Vec<Network>,
    pub credentials: Option<Credentials>,
    pub private: bool,
    /// The largest upload, if uploads are on.
    pub upload: Option<u64>,
}

impl Site {
    pub(super) fn new(id: usize, options: Options, place: &Place) -> Result<Self, Failure> {
        let prefix = prefix_of(&options, place)?;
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
        let upload = options.upload == Some(true);
        let private = options.is_private();
        if (upload || private) && credentials.is_none() {
            let which = if upload { "upload" } else { "private" };
            return Err(place.failure(format_args!(
                "{which} needs a secret (add token-file or password-file)"
            )));
        }
        let memory_up_to = if options.has_tls() { MEMORY_UP_TO_UNDER_TLS } else { MEMORY_UP_TO };
        Ok(Self {
            id,
            hosts,
            nested: Vec::new(),
            root: checked_root(&options, place)?,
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
            upload: upload.then(|| options.max_upload.map_or(1 << 40, |size| size.0)),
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
            sites[index].0.nested = nested.map(|(other, _)| other.prefix.clone()).collect();
        }
        for index in 0..sites.len() {
            let (site, all) = (&sites[index].0, sites.iter().map(|(site, _)| site));
            let (fences, uploads) = (site.fences(all.clone()), site.upload_folders(all));
            (sites[index].0.root.fences, sites[index].0.root.uploads) =
                (fences.into(), uploads.into());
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

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Site>> {
        self.0.iter()
    }
}

fn checked_root(options: &Options, place: &Place) -> Result<Root, Failure> {
    let given = options
        .root
        .as_deref()
        .ok_or_else(|| place.failure("the site has no root (add root = \"DIR\")"))?;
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
