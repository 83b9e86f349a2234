//! `--check`: tries what a start would, with no lasting effect, and says who may do what.

use std::fmt::Write;
use std::path::Path;

use super::options::Options;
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
    let readers = if site.private { &holders } else { "anyone" };
    let writers = site.upload.map_or("nobody".into(), |_| format!("{holders}{from}"));
    let mut lines = vec![format!("{}/ on {hosts}", String::from_utf8_lossy(site.prefix()))];
    lines.extend(site.serves_files.then(|| format!("  root   {}", site.root.path.display())));
    lines.extend(site.proxy.as_ref().map(|proxy| format!("  proxy  {}", backends(&proxy.origin))));
    let store =
        options.store.as_ref().filter(|_| site.proxy.as_ref().is_some_and(|it| it.store.is_some()));
    lines.extend(store.map(|path| format!("  store  {}", path.display())));
    lines.extend(site.internal.iter().map(|it| format!("  accel  {}", it.root.path.display())));
    match site.proxy {
        Some(_) => lines.push(format!("  use    {readers}{from}")),
        None => lines.extend([format!("  read   {readers}{from}"), format!("  write  {writers}")]),
    }
    for line in lines {
        let _ = writeln!(report, "{}", printable(line));
    }
}
