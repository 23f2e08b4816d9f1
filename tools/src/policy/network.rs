//! The values of a policy's network keys.

use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZeroU16;

/// What a guest may reach without an `allow-host` rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum NetworkMode {
    None,
    /// Every public address.
    Open,
}

impl NetworkMode {
    pub const ALL: [Self; 2] = [Self::None, Self::Open];

    pub fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Open => "open",
        }
    }
}

/// The argument of `--publish`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Publication {
    pub address: SocketAddr,
    pub port: u16,
}

impl std::str::FromStr for Publication {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parsed = text.rsplit_once(':').and_then(|(host, port)| {
            let address = host.parse().or(host.parse().map(|port: u16| (Ipv4Addr::LOCALHOST, port).into()));
            let address = address.ok().filter(|address: &SocketAddr| address.port() != 0)?;
            Some(Self { address, port: port.parse::<NonZeroU16>().ok()?.get() })
        });
        parsed.ok_or("expected [ADDR:]HOSTPORT:PORT, with ports from 1 to 65535")
    }
}
