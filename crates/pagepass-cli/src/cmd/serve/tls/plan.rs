//! The HTTPS settings, checked, with their files read. Nothing is written and no thread starts.

use std::fs::File;
use std::io::{Cursor, Read};
use std::net::IpAddr;
use std::path::Path;
use std::time::SystemTime;

use httpdate::fmt_http_date;
use pagepass_tls::{ClientAuthorities, Identity, Version};

use super::acme::Authority;
use crate::base::config::Located;
use crate::base::failure::{Failure, say};
use crate::cmd::serve::options::{Challenge, Options};
use crate::cmd::serve::process::broker::Broker;
use crate::net::Address;
use crate::net::http::Url;

const LETS_ENCRYPT: &str = "https://acme-v02.api.letsencrypt.org/directory";
/// What Let's Encrypt puts into one certificate.
const MOST_NAMES: usize = 100;

pub struct Plan {
    pub files: Vec<Identity>,
    /// The names for a self-signed certificate.
    pub self_signed: Option<Vec<String>>,
    pub acme: Option<(Authority, Vec<String>)>,
    pub oldest: Version,
    pub clients: Option<ClientAuthorities>,
    pub in_kernel: bool,
    pub redirects: bool,
    pub public_port: Option<u16>,
}

impl Plan {
    /// `None` if the server is to speak plain HTTP only.
    pub fn new(
        options: &Located<Options>,
        broker: Option<&Broker>,
    ) -> Result<Option<Self>, Failure> {
        if let Some(why) = contradiction(options) {
            return Err(options.place.failure(why));
        }
        if !options.has_tls() {
            return Ok(None);
        }
        let keys = if options.tls_key.is_empty() { &options.tls_cert } else { &options.tls_key };
        let files = options.tls_cert.iter().zip(keys).map(|(chain, key)| load(chain, key, broker));
        let acme = (!options.acme.is_empty()).then(|| acme(options)).transpose();
        let clients = options.tls_client_ca.as_deref().map(ClientAuthorities::load).transpose();
        Ok(Some(Self {
            clients: clients.map_err(Failure::new)?,
            acme: acme.map_err(|why| options.place.failure(why))?,
            files: files.collect::<Result<_, _>>()?,
            self_signed: (options.tls_self_signed == Some(true)).then(|| own_names(options)),
            oldest: options.tls_min_version.map_or(Version::Tls12, |oldest| oldest.0),
            in_kernel: options.ktls == Some(true),
            redirects: options.redirect_http != Some(false),
            public_port: options.https_port.map(u16::from),
        }))
    }

    /// Fails where a start would, while it still has its first user's rights.
    pub fn check_before_confinement(&self) -> Result<(), Failure> {
        let Some((authority, _)) = &self.acme else { return Ok(()) };
        authority.trust()?;
        let state = std::path::absolute(&authority.state).unwrap_or_default();
        let Some(first_missing) = state.ancestors().take_while(|path| !path.exists()).last() else {
            return Ok(());
        };
        crate::base::machine::may_create(first_missing).map_err(|errno| {
            Failure::cannot(format_args!("create {}", state.display()), errno)
                .remedy("name an acme-state in a folder that is writable")
        })
    }

    /// Fails where a start would, as the server's user.
    pub fn check_state(&self) -> Result<(), Failure> {
        self.acme.as_ref().map_or(Ok(()), |(authority, _)| authority.check_state())
    }
}

fn contradiction(options: &Options) -> Option<String> {
    let first =
        |given: &[(&'static str, bool)]| given.iter().find(|(_, is)| *is).map(|(key, _)| *key);
    let for_acme = first(&[
        ("acme-email", options.acme_email.is_some()),
        ("acme-directory", options.acme_directory.is_some()),
        ("acme-cacert", options.acme_cacert.is_some()),
        ("acme-challenge", options.acme_challenge.is_some()),
        ("acme-state", options.acme_state.is_some()),
    ]);
    let for_tls = first(&[
        ("listen-http", !options.listen_http.is_empty()),
        ("tls-min-version", options.tls_min_version.is_some()),
        ("tls-client-ca", options.tls_client_ca.is_some()),
        ("https-port", options.https_port.is_some()),
        ("redirect-http", options.redirect_http == Some(true)),
        ("ktls", options.ktls == Some(true)),
    ]);
    let (chains, keys) = (options.tls_cert.len(), options.tls_key.len());
    if keys > 0 && keys != chains {
        Some(format!("there are {chains} tls-cert and {keys} tls-key (give them in pairs)"))
    } else if let Some(key) = for_acme.filter(|_| options.acme.is_empty()) {
        Some(format!("{key} needs a name to get a certificate for (add acme)"))
    } else if options.acme_challenge == Some(Challenge::Http) && options.listen_http.is_empty() {
        Some("http-01 is answered in plain HTTP (add listen-http, such as :80)".into())
    } else {
        let key = for_tls.filter(|_| !options.has_tls())?;
        Some(format!("{key} needs a certificate (add tls-cert, acme or tls-self-signed)"))
    }
}

/// Wrong dates are only a warning: the other sites should not stay down for them.
fn load(chain: &Path, key: &Path, broker: Option<&Broker>) -> Result<Identity, Failure> {
    let identity = Identity::load_with(chain, key, |path| match broker.filter(|b| b.has(path)) {
        Some(broker) => Ok(Box::new(Cursor::new(broker.read(path)?)) as Box<dyn Read>),
        None => Ok(Box::new(File::open(path)?)),
    });
    let identity = identity.map_err(Failure::new)?;
    let (valid, now, name) = (identity.validity(), SystemTime::now(), chain.display());
    if valid.end < now {
        let date = fmt_http_date(valid.end.max(SystemTime::UNIX_EPOCH));
        say(format_args!("the certificate in {name} expired on {date}"));
    } else if now < valid.start {
        say(format_args!(
            "the certificate in {name} is not valid until {}",
            fmt_http_date(valid.start)
        ));
    }
    Ok(identity)
}

fn acme(options: &Options) -> Result<(Authority, Vec<String>), String> {
    let mut names = Vec::new();
    for name in
        options.acme.iter().flat_map(|list| list.split([',', ' '])).filter(|n| !n.is_empty())
    {
        let name = dns_name(name)?;
        if !names.contains(&name) {
            names.push(name);
        }
    }
    if !(1..=MOST_NAMES).contains(&names.len()) {
        return Err(format!("acme takes 1 to {MOST_NAMES} names, not {}", names.len()));
    }
    let directory = options.acme_directory.as_deref().unwrap_or(LETS_ENCRYPT);
    let url = directory.parse().ok().filter(Url::is_https);
    let authority = Authority {
        directory: url
            .ok_or_else(|| format!("acme-directory {directory:?} is not an https URL"))?,
        cacert: options.acme_cacert.clone(),
        email: options
            .acme_email
            .as_deref()
            .map(|email| email.trim().trim_start_matches("mailto:").into()),
        challenge: options.acme_challenge.unwrap_or_default(),
        state: options.tls_writable_path().ok_or("HOME is not set (add acme-state)")?,
    };
    Ok((authority, names))
}

fn dns_name(text: &str) -> Result<String, String> {
    let name = text.trim_end_matches('.').to_ascii_lowercase();
    let is_label = |label: &str| {
        (1..64).contains(&label.len())
            && label.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-')
    };
    if name.starts_with("*.") {
        Err(format!(
            "acme cannot prove {text}: a wildcard needs DNS (list the names, or use tls-cert)"
        ))
    } else if name.len() > 253 || !name.split('.').all(is_label) || name.parse::<IpAddr>().is_ok() {
        Err(format!("acme takes DNS names like example.com, in their xn-- form, not {text:?}"))
    } else {
        Ok(name)
    }
}

/// Every name and address that a client might reach this server by.
fn own_names(options: &Options) -> Vec<String> {
    let machine = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let mut names = vec!["localhost".into(), "127.0.0.1".into(), "::1".into(), machine];
    names.extend(options.listen.iter().filter_map(|address| match address {
        Address::Tcp(address) if !address.ip().is_unspecified() => Some(address.ip().to_string()),
        _ => None,
    }));
    names.extend(options.vhost.iter().map(|pair| pair.name.clone()));
    let sites = options.site.iter().map(|site| &site.value).chain([options]);
    names.extend(sites.flat_map(|site| site.hosts.clone()));
    names.retain(|name| name.is_ascii() && name.len() > 1);
    names.sort_unstable();
    names.dedup();
    names
}
