//! The settings that a container's network namespace has on the host, where an engine has made them for a whole pod.

use super::EPHEMERAL_PORTS;
use std::ops::RangeInclusive;

pub struct Sysctls {
    /// By their dotted names.
    values: Vec<(String, String)>,
    /// `ip_local_port_range`
    pub local_ports: RangeInclusive<u16>,
    /// `ip_local_reserved_ports`
    reserved_ports: Vec<RangeInclusive<u16>>,
}

/// Those of a network that is the Sentry's alone.
pub static DEFAULTS: Sysctls =
    Sysctls { values: Vec::new(), local_ports: EPHEMERAL_PORTS, reserved_ports: Vec::new() };

/// Two ports with `separator` between them, or one.
fn parse_range(text: &str, separator: char) -> Option<RangeInclusive<u16>> {
    let (first, last) = text.split_once(separator).unwrap_or((text, text));
    Some(first.parse().ok()?..=last.parse().ok()?).filter(|range| !range.is_empty())
}

impl Sysctls {
    pub fn new(values: Vec<(String, String)>) -> Self {
        let mut sysctls = Self { values, local_ports: EPHEMERAL_PORTS, reserved_ports: Vec::new() };
        let local = sysctls.get("net.ipv4.ip_local_port_range").and_then(|text| parse_range(text, '\t'));
        sysctls.local_ports = local.filter(|range| *range.start() > 0).unwrap_or(EPHEMERAL_PORTS);
        let reserved = sysctls.get("net.ipv4.ip_local_reserved_ports").unwrap_or_default();
        sysctls.reserved_ports = reserved.split(',').filter_map(|text| parse_range(text, '-')).collect();
        sysctls
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.values.iter().find(|(known, _)| known == name).map(|(_, value)| &**value)
    }

    pub fn is_reserved(&self, port: u16) -> bool {
        self.reserved_ports.iter().any(|range| range.contains(&port))
    }
}
