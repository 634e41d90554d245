//! The address on which a job's processes listen, where that is not loopback.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, TcpListener, ToSocketAddrs};

use sateen_spec::var;

/// This machine's address of that name, preferably one that other machines can reach.
pub(crate) fn own_address(name: &str) -> io::Result<IpAddr> {
    let all = (name, 0).to_socket_addrs()?;
    let own = all.filter(|it| !it.ip().is_unspecified() && TcpListener::bind(it).is_ok());
    let none = || io::Error::other("it is not one of this machine's own addresses");
    own.map(|it| it.ip()).min_by_key(|it| (it.is_loopback(), it.is_ipv6())).ok_or_else(none)
}

/// Has a process and its children listen on `address` alone.
pub(crate) fn listen_on(address: IpAddr, env: &mut BTreeMap<String, String>) {
    env.extend([var::ADDRESS, var::LISTEN].map(|name| (name.into(), address.to_string())));
}
