//! A sandbox's network settings, as E2B spells them.

use super::ceiling::Ceiling;
use super::{Error, Ingress, Result};
use crate::plan::network::parse_filter;
use axum::http::uri::Authority;
use client::protocol::NetworkFilter;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

const EVERY_ADDRESS: &str = "0.0.0.0/0";

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Network {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub allow_out: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub deny_out: Vec<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub rules: Rules,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow_public_traffic: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expose_localhost_ports: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mask_request_host: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub https_ports: Vec<u16>,
}

/// By host.
pub type Rules = BTreeMap<String, Vec<Rule>>;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Rule {
    transform: Transform,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Transform {
    headers: BTreeMap<String, String>,
}

impl Network {
    pub fn filter(&self, allows_internet: Option<bool>, ceiling: &Ceiling) -> NetworkFilter {
        let everything = (allows_internet == Some(false)).then(|| EVERY_ADDRESS.into());
        let headers = |rules: &[Rule]| rules.iter().flat_map(|rule| rule.transform.headers.clone()).collect();
        NetworkFilter {
            allow: self.allow_out.clone(),
            deny: self.deny_out.iter().cloned().chain(everything).collect(),
            headers: self.rules.iter().map(|(host, rules)| (host.clone(), headers(rules))).collect(),
            ..ceiling.policy.filter.clone().unwrap_or_default()
        }
    }

    pub fn ingress(&self) -> Ingress {
        Ingress {
            mask_request_host: self.mask_request_host.clone(),
            https_ports: self.https_ports.clone(),
            hides_loopback: self.expose_localhost_ports == Some(false),
        }
    }

    /// Tells the client of what would not work. The ceiling does not rest on this: the network gofer checks it first.
    pub fn check(&self, allows_internet: Option<bool>, ceiling: &Ceiling) -> Result<()> {
        let filter = parse_filter(&self.filter(allows_internet, ceiling));
        let filter = filter.map_err(|error| Error::bad_request(format!("network: {error}")))?;
        if filter.allow.iter().any(|rule| rule.block().is_none()) && !filter.denies_all() {
            return Err(Error::bad_request(format!("a name in allowOut needs {EVERY_ADDRESS} in denyOut")));
        }
        if self
            .mask_request_host
            .as_ref()
            .is_some_and(|it| it.replace("${PORT}", "1").parse::<Authority>().is_err())
        {
            return Err(Error::bad_request("maskRequestHost is not a host"));
        }
        let mut destinations = filter.allow.iter().chain(filter.headers.iter().map(|rule| &rule.host));
        destinations.try_for_each(|rule| ceiling.check_destination(rule))
    }
}
