//! A database's address as psql takes it. The driver knows neither its TLS settings nor its password variable.

use std::{path::PathBuf, time::Duration};

use anyhow::{Result, anyhow, bail, ensure};
use percent_encoding::percent_decode_str;
use tokio_postgres::{
    Config,
    config::{Host, TargetSessionAttrs},
};

/// Returns the driver's settings, and the file that `sslrootcert` names. No error quotes a value.
pub(super) fn parse(address: &str) -> Result<(Config, Option<PathBuf>)> {
    // The driver reads all before the first `@` as the user and the password, which may hold a `?`.
    let host = address.find('@').unwrap_or(0);
    let (start, query) = match address[host..].find('?') {
        Some(mark) if address.contains("://") => (&address[..host + mark], &address[host + mark + 1..]),
        _ => (address, ""),
    };
    let mut kept = Vec::new();
    let mut authorities = None;
    for setting in query.split('&').filter(|setting| !setting.is_empty()) {
        match setting.split_once('=').unwrap_or_default() {
            // With TLS, the certificate and its name are always verified.
            ("sslmode", "verify-ca" | "verify-full") => kept.push("sslmode=require"),
            ("sslmode", "allow") => kept.push("sslmode=prefer"),
            ("sslrootcert", "system") => {}
            ("sslrootcert", path) => authorities = Some(percent_decode_str(path).decode_utf8()?.as_ref().into()),
            _ if format!("postgres://?{setting}").parse::<Config>().is_ok() => kept.push(setting),
            (name, _) => {
                bail!("--store: the setting `{}` is not supported, or not with that value", name.escape_debug())
            }
        }
    }
    let address = if kept.is_empty() { start.to_owned() } else { format!("{start}?{}", kept.join("&")) };
    let mut config: Config =
        address.parse().map_err(|_| anyhow!("--store is not a URL such as postgres://user:password@host/database"))?;
    if let (None, Ok(password)) = (config.get_password(), std::env::var("PGPASSWORD")) {
        config.password(password);
    }
    Ok((config, authorities))
}

/// The same settings, once for each host.
pub(super) fn for_each_host(all: &Config) -> Result<Vec<Config>> {
    let (count, ports) = (all.get_hosts().len().max(all.get_hostaddrs().len()), all.get_ports());
    ensure!(ports.len() <= 1 || ports.len() == count, "--store names {count} hosts and {} ports", ports.len());
    let one = |place: usize| {
        let mut one = Config::new();
        match all.get_hosts().get(place) {
            Some(Host::Tcp(name)) => one.host(name),
            Some(Host::Unix(path)) => one.host_path(path),
            None => &mut one,
        };
        all.get_hostaddrs().get(place).map(|address| one.hostaddr(*address));
        ports.get(place).or(ports.first()).map(|port| one.port(*port));
        all.get_user().map(|user| one.user(user));
        all.get_password().map(|password| one.password(password));
        all.get_dbname().map(|name| one.dbname(name));
        all.get_options().map(|options| one.options(options));
        one.ssl_mode(all.get_ssl_mode())
            .ssl_negotiation(all.get_ssl_negotiation())
            .channel_binding(all.get_channel_binding());
        // This is for each of a name's addresses, so that a silent one leaves time for the next.
        one.connect_timeout(Duration::from_secs(1));
        one.application_name("caseledger")
            .target_session_attrs(TargetSessionAttrs::ReadWrite)
            .keepalives_idle(Duration::from_secs(5));
        one
    };
    Ok((0..count).map(one).collect())
}

#[cfg(test)]
mod tests {
    use tokio_postgres::config::SslMode;

    use super::*;

    #[test]
    fn the_tls_settings_of_psql_are_taken() {
        let (config, authorities) =
            parse("postgres://u@db/l?sslmode=verify-full&sslrootcert=/my%20ca.pem&port=7").unwrap();
        assert_eq!((config.get_ssl_mode(), authorities), (SslMode::Require, Some("/my ca.pem".into())));
        assert!(config.get_ports().contains(&7));
    }

    #[test]
    fn a_refusal_names_the_setting_and_never_the_password() {
        let refusal = |address| parse(address).unwrap_err().to_string();
        assert!(refusal("postgres://u:secret@db/l?sslcert=c.pem").contains("`sslcert` is not supported"));
        assert!(!refusal("postgres://u:secret@db:port/l").contains("secret"));
    }

    #[test]
    fn a_password_may_hold_a_question_mark() {
        let (config, _) = parse("postgres://u:a?b@db/l?sslmode=verify-full").unwrap();
        assert_eq!((config.get_password(), config.get_ssl_mode()), (Some(&b"a?b"[..]), SslMode::Require));
    }
}
