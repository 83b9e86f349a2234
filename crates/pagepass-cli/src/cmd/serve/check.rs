//! `--check`: tries what a start would, with no lasting effect, and says who may do what.

use std::ffi::OsStr;
use std::fmt::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::options::{AccessRule, Options, Who};
use super::origin::Origin;
use super::server::{Checked, check_spool};
use super::site::Site;
use super::store::Store;
use super::{listeners, tls};
use crate::base::failure::{Failure, print, printable, say};
use crate::daemon::lifecycle::Account;
use crate::daemon::log::Log;
use crate::net::{Listener, Network};

pub fn run(checked: &Checked) -> Result<(), Failure> {
    let Checked { options, settings, plan, account, .. } = checked;
    Listener::check(&listeners::addresses(options))?;
    listeners::access(options).group()?;
    let logs = options.log_files();
    logs.iter().try_for_each(|log| Log::check(log))?;
    plan.iter().try_for_each(tls::Plan::check_before_confinement)?;

    // The rest happens as the server's user, for whom the missing files have been made by then.
    account.as_ref().map(Account::assume).transpose()?;
    logs.iter().filter(|log| log.exists()).try_for_each(|log| Log::check(log))?;
    check_spool(options)?;
    options.store.iter().try_for_each(|path| Store::check(path))?;
    plan.iter().try_for_each(tls::Plan::check_state)?;
    settings.sites.with_roots().try_for_each(|site| site.check_access())?;

    let mut report = String::new();
    for (site, options) in settings.sites.all().zip(options.sites()) {
        describe(site, &options, &mut report);
    }
    print(report)?;
    say("the settings are valid");
    Ok(())
}

/// A line for the whole site, and one for each rule by path. `holders` is set if a secret is needed by default.
fn who_may(site: &Site, rules: &[AccessRule], holders: Option<&String>, from: &str) -> String {
    let shown = |rule: &AccessRule| {
        let known = || site.credentials.iter().flat_map(|it| it.holders());
        let each = rule.who.iter().map(|who| match who {
            Who::Named(name) if known().all(|it| it.name != *name) => {
                format!("{name} (no such user)")
            }
            Who::Anyone | Who::From(_) if rule.only_restricts && holders.is_some() => {
                format!("{who} with a secret")
            }
            who => who.to_string(),
        });
        each.reduce(|all, next| format!("{all}, {next}")).unwrap_or("nobody".into())
    };
    let whole = rules.iter().filter(|rule| rule.paths.is_none()).map(shown);
    let whole = whole.reduce(|all, next| format!("{all}, {next}")).or(holders.cloned());
    let mut text = whole.unwrap_or("anyone".into()) + from;
    for (rule, paths) in rules.iter().filter_map(|rule| {
        Some((rule, rule.paths.as_ref().filter(|it| it.may_reach(site.prefix()))?))
    }) {
        let is_missing = |path: &str| {
            let inside = OsStr::from_bytes(site.inside(path.as_bytes()));
            site.proxy.is_none() && !site.root.path.join(inside).exists()
        };
        let note = if paths.literal().is_some_and(is_missing) { " (not there now)" } else { "" };
        let _ = write!(text, "\n         {}{note}: {}", paths.text, shown(rule));
    }
    text
}

fn describe(site: &Site, options: &Options, report: &mut String) {
    let secret = |kind, file: &Option<_>| {
        file.as_deref().map(|file: &Path| format!("{kind} in {}", file.display()))
    };
    let secrets =
        [secret("the token", &options.token_file), secret("a password", &options.password_file)];
    let holders =
        format!("clients with {}", secrets.into_iter().flatten().collect::<Vec<_>>().join(" or "));
    let listed = |words, networks: &[Network]| {
        let networks: Vec<_> = networks.iter().map(Network::to_string).collect();
        if networks.is_empty() {
            String::new()
        } else {
            format!(", {words} {}", networks.join(", "))
        }
    };
    let backends = |origin: &Origin| {
        origin.upstream.balancer.backends().map(|it| &*it.label).collect::<Vec<_>>().join(", ")
    };
    let mut from = listed("only from", &site.allow) + &listed("not from", &site.deny);
    from.extend(site.needs_certificate.then_some(", with a client certificate"));
    from.extend(site.auth.as_ref().map(|auth| format!(", if {} agrees", backends(&auth.origin))));
    let hosts =
        if options.hosts.is_empty() { "any other host".into() } else { options.hosts.join(", ") };
    let readers = who_may(site, &site.readers, site.private.then_some(&holders), &from);
    let writers = site
        .upload
        .map_or("nobody".into(), |_| who_may(site, &site.writers, Some(&holders), &from));
    let mut lines = vec![format!("{}/ on {hosts}", String::from_utf8_lossy(site.prefix()))];
    lines.extend(site.serves_files.then(|| format!("  root   {}", site.root.path.display())));
    lines.extend(site.proxy.as_ref().map(|proxy| format!("  proxy  {}", backends(&proxy.origin))));
    let store =
        options.store.as_ref().filter(|_| site.proxy.as_ref().is_some_and(|it| it.store.is_some()));
    lines.extend(store.map(|path| format!("  store  {}", path.display())));
    lines.extend(site.internal.iter().map(|it| format!("  accel  {}", it.root.path.display())));
    match site.proxy {
        Some(_) => lines.push(format!("  use    {readers}")),
        None => lines.extend([format!("  read   {readers}"), format!("  write  {writers}")]),
    }
    lines.extend(secret("  links  signed with a key", &options.link_key_file));
    for line in lines.iter().flat_map(|line| line.split('\n')) {
        let _ = writeln!(report, "{}", printable(line));
    }
}
