//! The settings of /proc/sys/net/ipv4/conf and /proc/sys/net/ipv6/conf.

use super::Interfaces;
use crate::prelude::*;
use std::net::IpAddr;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Setting {
    Forwarding,
    RouteLocalnet,
    RpFilter,
    Ipv6Forwarding,
    DisableIpv6,
    // The rest concern ARP, redirects and neighbour discovery, of which nothing is sent.
    ArpNotify,
    AcceptRedirects,
    SendRedirects,
    AcceptRa,
    AcceptDad,
    Autoconf,
    EnhancedDad,
    NdiscNotify,
    KeepAddrOnDown,
}

/// A value for each `Setting`, in its order, which snapshots rely on.
#[derive(Clone, Copy, PartialEq)]
pub struct Conf(pub(super) [i32; 14]);

impl Default for Conf {
    fn default() -> Self {
        Self([0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 0, 0])
    }
}

impl Conf {
    pub(super) fn get(&self, setting: Setting) -> i32 {
        self.0[setting as usize]
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ConfScope {
    All,
    /// What a new link starts with.
    Default,
    Link(u32),
}

impl Interfaces {
    pub fn setting(&self, scope: ConfScope, setting: Setting) -> SysResult<i32> {
        Ok(match scope {
            ConfScope::All => self.all,
            ConfScope::Default => self.default,
            ConfScope::Link(index) => self.link(index)?.conf,
        }
        .get(setting))
    }

    /// The greater of a link's own value and that for all.
    pub fn effective_setting(&self, link: u32, setting: Setting) -> i32 {
        self.all.get(setting).max(self.link(link).map_or(0, |link| link.conf.get(setting)))
    }

    pub fn set_setting(&mut self, scope: ConfScope, setting: Setting, value: i32) -> SysResult<()> {
        let spreads = matches!(setting, Setting::Forwarding | Setting::Ipv6Forwarding | Setting::DisableIpv6);
        match scope {
            ConfScope::All => {
                self.all.0[setting as usize] = value;
                let links = Vec::from_iter(self.links().map(|link| ConfScope::Link(link.index)));
                for scope in links.into_iter().chain([ConfScope::Default]).filter(|_| spreads) {
                    self.set_setting(scope, setting, value)?;
                }
            }
            ConfScope::Default => self.default.0[setting as usize] = value,
            ConfScope::Link(index) => {
                let link = self.link_mut(index)?;
                let old = std::mem::replace(&mut link.conf.0[setting as usize], value);
                match (setting, old != 0, value != 0) {
                    (Setting::DisableIpv6, false, true) => self.flush_ipv6(index),
                    (Setting::DisableIpv6, true, false) => self.bring_up(index),
                    _ => {}
                }
            }
        }
        Ok(())
    }

    /// Whether a packet for `to` that came in by `link` may be passed on.
    pub fn forwards(&self, link: u32, to: IpAddr) -> bool {
        let setting = match to {
            IpAddr::V4(_) => self.setting(ConfScope::Link(link), Setting::Forwarding),
            IpAddr::V6(_) => self.setting(ConfScope::All, Setting::Ipv6Forwarding),
        };
        setting.is_ok_and(|value| value != 0)
    }
}
