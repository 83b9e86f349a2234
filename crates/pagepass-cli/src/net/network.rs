use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;

/// A block of addresses: `10.0.0.0/8`, `2001:db8::/32`, or one address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Network(IpNet);

crate::base::units::deserialize_by_parsing!(Network);

impl Network {
    /// Whether any of `networks` holds `address`. An IPv4 client of an IPv6 socket counts as IPv4.
    pub fn any_holds(networks: &[Self], address: IpAddr) -> bool {
        networks.iter().any(|network| network.0.contains(&address.to_canonical()))
    }
}

impl FromStr for Network {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let one = || text.trim().parse::<IpAddr>().map(|address| address.to_canonical().into());
        let parsed = text.trim().parse().or_else(|_| one());
        parsed
            .map(Self)
            .map_err(|_| format!("{text:?} is not a network (write it like 10.0.0.0/8 or ::1)"))
    }
}

impl std::fmt::Display for Network {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}
