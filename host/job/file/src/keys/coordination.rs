//! The `[coordination]` table.

use std::path::Path;

use sateen_model::store::check_path;
use sateen_spec::{Coordination, Ensemble, EnsembleTls};

use crate::section::Section;

const DEFAULT_CHROOT: &str = "/sateen";
/// The longest chroot, since every operation of a commit carries it.
const MAX_CHROOT_BYTES: usize = 200;
const MAX_STANDBYS: u32 = 4;

pub(super) fn read(table: &mut Section<'_>, folder: &Path) -> Coordination {
    let tls = table.table("tls", |table| tls(table, folder));
    if tls.is_some() && !table.has("zookeeper") {
        table.refuse("tls", "needs `zookeeper`");
    }
    let zookeeper = table
        .text("zookeeper")
        .and_then(|text| ensemble(&text).inspect_err(|why| table.refuse("zookeeper", why)).ok());
    let standbys = table.whole("standby_masters", 0..=MAX_STANDBYS);
    if standbys.is_some_and(|standbys| standbys > 0) && !table.has("zookeeper") {
        table.refuse(
            "standby_masters",
            "needs `zookeeper`: the embedded store ends with its master",
        );
    }
    let [session, heartbeat] =
        ["session_timeout", "heartbeat_timeout"].map(|key| table.time_out(key));
    let default = Coordination::default();
    Coordination {
        standby_masters: standbys.unwrap_or(zookeeper.is_some().into()),
        zookeeper: zookeeper.map(|ensemble| Ensemble { tls, ..ensemble }),
        session_timeout: session.unwrap_or(default.session_timeout),
        heartbeat_timeout: heartbeat.unwrap_or(default.heartbeat_timeout),
    }
}

fn tls(table: &mut Section<'_>, folder: &Path) -> EnsembleTls {
    table.require("authority");
    let [authority, certificate, key] =
        ["authority", "certificate", "key"].map(|key| table.text(key).map(|it| folder.join(it)));
    if certificate.is_some() || key.is_some() {
        ["certificate", "key"].into_iter().for_each(|key| table.require(key));
    }
    let identity = certificate.zip(key).map(Into::into);
    EnsembleTls { authority: authority.unwrap_or_default(), identity }
}

fn ensemble(text: &str) -> Result<Ensemble, String> {
    let (servers, chroot) = text.find('/').map_or((text, DEFAULT_CHROOT), |at| text.split_at(at));
    let servers = Vec::from_iter(servers.split(',').map(str::trim));
    if !servers.iter().all(|server| is_address(server)) {
        return Err(
            r#"must be addresses and perhaps a chroot, such as "zk1:2181,zk2:2181/jobs""#.into()
        );
    }
    let chroot = chroot.trim_end().trim_end_matches('/');
    if chroot.len() > MAX_CHROOT_BYTES {
        return Err(format!("can have a chroot of at most {MAX_CHROOT_BYTES} bytes"));
    }
    if !chroot.is_empty() {
        check_path(chroot).map_err(|error| format!("has a wrong chroot: {error}"))?;
    }
    Ok(Ensemble { servers: servers.join(","), chroot: chroot.into(), tls: None })
}

/// Whether `text` is a host name, an IPv4 address or a bracketed IPv6 one, with an optional port.
fn is_address(text: &str) -> bool {
    let with_port = text.rsplit_once(':').filter(|_| !text.ends_with(']'));
    let (host, port) = with_port.unwrap_or((text, "2181"));
    let is_host = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        Some(inner) => inner.parse::<std::net::Ipv6Addr>().is_ok(),
        None => {
            !host.is_empty()
                && host.bytes().all(|it| it.is_ascii_alphanumeric() || b".-_".contains(&it))
        }
    };
    is_host && port.parse::<std::num::NonZeroU16>().is_ok()
}
