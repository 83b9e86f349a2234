//! Gives each site its whole settings, from its own, its enclosing site's and the top level's.
//!
//! The top level passes on everything. An enclosing site passes on only its root and what it
//! forbids, so that adding a site never opens anything by accident.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::mount::{closeness, host_name, is_within, prefix_of};
use super::{Options, access};
use crate::base::config::{Located, Place};

/// The top-level root, the tables, the mounts and the hosts, each after those that enclose it.
pub fn site_options(top: &Options, place: &Place) -> Vec<Located<Options>> {
    let site = |root: &Path, hosts, path| Located {
        value: Options { root: Some(root.into()), hosts, path, ..Options::default() },
        place: place.clone(),
    };
    let own = (top.root.is_some() || !top.proxy.is_empty()).then(|| {
        let (root, proxy) = (top.root.clone(), top.proxy.clone());
        let (hosts, path) = (top.hosts.clone(), top.path.clone());
        Located {
            value: Options { root, proxy, hosts, path, ..Options::default() },
            place: place.clone(),
        }
    });
    let mounts = top.mount.iter().map(|to| site(to.value.as_ref(), vec![], Some(to.name.clone())));
    let hosts = top.vhost.iter().map(|to| site(to.value.as_ref(), vec![to.name.clone()], None));
    let tables = own.into_iter().chain(top.site.iter().cloned());
    let mut given = with_proxies_apart(tables.chain(mounts).chain(hosts));
    given.sort_by_cached_key(|site| prefix(site).len());

    let mut whole: Vec<Located<Options>> = Vec::new();
    for mut site in given {
        site.value.hosts = site.hosts.iter().map(|host| host_name(host)).collect();
        // Each of its hosts may lie within another site.
        let mut groups: Vec<(Option<usize>, Vec<String>)> = Vec::new();
        for host in &site.hosts {
            let outer = enclosing(&whole, Some(host), &prefix(&site));
            match groups.iter_mut().find(|(shared, _)| *shared == outer) {
                Some((_, hosts)) => hosts.push(host.clone()),
                None => groups.push((outer, vec![host.clone()])),
            }
        }
        if groups.is_empty() {
            groups.push((enclosing(&whole, None, &prefix(&site)), Vec::new()));
        }
        for (outer, hosts) in groups {
            let own = Options { hosts, ..site.value.clone() };
            let value = complete(own, outer.map(|outer| &whole[outer].value), top);
            whole.push(Located { value, place: site.place.clone() });
        }
    }
    whole
}

/// Makes a site of each path that a `proxy` names. One that has a root of its own already gets the
/// upstream as well, and tries its files first.
fn with_proxies_apart(sites: impl Iterator<Item = Located<Options>>) -> Vec<Located<Options>> {
    let (mut all, mut below) = (Vec::new(), Vec::new());
    for mut site in sites {
        let (own, others): (Vec<_>, Vec<_>) =
            site.value.proxy.drain(..).partition(|rule| rule.below.is_empty());
        let is_only_their_host = !others.is_empty() && own.is_empty() && site.root.is_none();
        for rule in others {
            let path = Some(format!("{}/{}", site.path.as_deref().unwrap_or_default(), rule.below));
            let value = Options { root: None, path, proxy: vec![rule], ..site.value.clone() };
            below.push(Located { value, place: site.place.clone() });
        }
        site.value.proxy = own;
        all.extend((!is_only_their_host).then_some(site));
    }
    for site in below {
        match all.iter_mut().find(|it| it.hosts == site.hosts && prefix(it) == prefix(&site)) {
            Some(same) => same.value.proxy.extend(site.value.proxy),
            None => all.push(site),
        }
    }
    all
}

/// A path that cannot be decoded is reported when the site is built.
fn prefix(site: &Options) -> Vec<u8> {
    prefix_of(site, &Place::default()).unwrap_or_default()
}

/// The site that would answer for `path` on `host` if no site were mounted there.
fn enclosing(sites: &[Located<Options>], host: Option<&String>, path: &[u8]) -> Option<usize> {
    let around = sites.iter().enumerate().filter_map(|(index, site)| {
        let closeness = match host {
            Some(host) if !site.hosts.is_empty() => closeness(&site.hosts, host.as_bytes()),
            Some(_) => None,
            None => site.hosts.is_empty().then_some(0),
        };
        let prefix = prefix(site);
        let encloses = prefix.len() < path.len() && is_within(path, &prefix);
        closeness.filter(|_| encloses).map(|closeness| (closeness, prefix.len(), index))
    });
    around.max().map(|(_, _, index)| index)
}

fn complete(mut site: Options, outer: Option<&Options>, top: &Options) -> Options {
    let start = outer.map_or(0, |outer| prefix(outer).len());
    let below = prefix(&site).split_off(start);
    let below = OsStr::from_bytes(below.strip_prefix(b"/").unwrap_or(&below));
    let (around, proxy) = (outer.unwrap_or(top), std::mem::take(&mut site.proxy));
    let inherited = around.root.as_ref().filter(|_| proxy.is_empty()).map(|root| root.join(below));
    let root = site.root.take().or(inherited);
    site.pages = around.root.clone().or_else(|| around.pages.clone()).filter(|_| root.is_none());

    // A site that closes itself is opened by no rule and no link from outside.
    let has_secret = site.has_secret();
    let is_closed = has_secret || site.private == Some(true);
    access::inherit(&mut site.readers, &around.readers, is_closed);
    access::inherit(&mut site.writers, &around.writers, has_secret);
    let (readers, writers) = (site.readers.clone(), site.writers.clone());
    let inherited = around.link_key_file.clone().filter(|_| !has_secret);
    let link_key_file = site.link_key_file.take().or(inherited);

    // A site's own secret guards its reads, unless it comes with that site's own `upload`.
    let guards_reads = site.has_secret() && site.upload != Some(true) && top.private.is_none();
    if guards_reads || outer.unwrap_or(top).is_private() {
        site.private.get_or_insert(true);
    }
    // Where it would otherwise stay unset, a secret from a public site would close this one.
    let mut alone = site.clone();
    alone.inherit(top);
    site.private = Some(alone.is_private());

    site.deny.splice(..0, outer.unwrap_or(top).deny.iter().copied());
    if let Some(outer) = outer {
        if !site.has_secret() {
            site.token_file.clone_from(&outer.token_file);
            site.password_file.clone_from(&outer.password_file);
        }
        if site.allow.is_empty() {
            site.allow.clone_from(&outer.allow);
        }
        if site.forward_auth.is_none() {
            site.forward_auth.clone_from(&outer.forward_auth);
        }
        if site.forward_auth_header.is_empty() {
            site.forward_auth_header.clone_from(&outer.forward_auth_header);
        }
        if site.request_rate.is_none() {
            site.request_rate = outer.request_rate;
            site.request_burst = site.request_burst.or(outer.request_burst);
        }
        let certificate = outer.require_client_cert.filter(|&is_required| is_required);
        site.require_client_cert = site.require_client_cert.or(certificate);
        let limit = outer.max_upload.filter(|own| top.max_upload.is_none_or(|top| own.0 < top.0));
        site.max_upload = site.max_upload.or(limit);
        for (own, outer) in [
            (&mut site.upload, outer.upload),
            (&mut site.live, outer.live),
            (&mut site.hidden, outer.hidden),
            (&mut site.follow_symlinks, outer.follow_symlinks),
            (&mut site.listing, if outer.spa.is_some() { Some(false) } else { outer.listing }),
        ] {
            *own = own.or(outer.filter(|&is_allowed| !is_allowed));
        }
    }
    site.inherit(top);
    Options { root, proxy, readers, writers, link_key_file, ..site }
}

impl Options {
    fn has_secret(&self) -> bool {
        self.token_file.is_some() || self.password_file.is_some()
    }

    /// The settings for a folder that this site's upstream may have files sent from. The upstream
    /// has decided who gets them.
    pub fn internal(&self, path: &str, root: &Path) -> Self {
        Self {
            root: Some(root.into()),
            path: Some(path.into()),
            mime: self.mime.clone(),
            tls_cert: self.tls_cert.clone(),
            method: self.method,
            immutable: self.immutable,
            hidden: self.hidden,
            follow_symlinks: self.follow_symlinks,
            precompressed: Some(false),
            ..Self::default()
        }
    }

    /// Whether reads need the secret.
    pub fn is_private(&self) -> bool {
        self.private.unwrap_or(self.has_secret() && self.upload != Some(true))
    }
}
