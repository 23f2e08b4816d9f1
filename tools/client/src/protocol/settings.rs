//! What can be changed of a running sandbox: its deadline and its network filter.

use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Deadline {
    /// Counted from now.
    pub milliseconds: u64,
    /// Before it is killed, the sandbox is frozen and saved to the store under this name, in place of any snapshot that has it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub snapshot: Option<String>,
}

/// Narrows what the sandbox's policy lets it reach. Each destination is spelled as for `--allow-host`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct NetworkFilter {
    /// Exceptions to `deny`.
    pub allow: Vec<String>,
    /// Addresses and blocks, without ports. `0.0.0.0/0` covers IPv6 too, and the lookup of every name that `allow` lacks.
    pub deny: Vec<String>,
    /// Addresses and blocks that are refused whatever `allow` says.
    pub never: Vec<String>,
    /// The headers to set on HTTPS requests, by `HOST[:PORT]`. Only the hosts that the sandbox started with can have any.
    pub headers: BTreeMap<String, BTreeMap<String, String>>,
}

impl NetworkFilter {
    /// With the hosts of `headers`, but none of their headers.
    pub fn without_headers(mut self) -> Self {
        self.headers.values_mut().for_each(BTreeMap::clear);
        self
    }
}
