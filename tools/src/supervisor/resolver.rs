//! Reading the host's resolv.conf and hosts file for the network gofer, which can open neither.
//!
//! The gofer asks before each lookup, so nothing is watched and no change is missed.

use crate::plan::network::{self, HOSTS_FILE, RESOLVER_FILE};
use gofer::net::Resolver;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;

/// A longer file is read again only if its attributes have changed.
const SMALL: u64 = 64 << 10;

#[derive(PartialEq)]
enum Version {
    /// A small file is compared by its contents, since timestamps are too coarse to tell two quick changes apart.
    Text(String),
    Attributes(u64, u64, u64, i64, i64),
}

fn version(path: &str) -> Version {
    match std::fs::metadata(path) {
        Ok(it) if it.len() > SMALL => {
            Version::Attributes(it.dev(), it.ino(), it.len(), it.ctime(), it.ctime_nsec())
        }
        _ => Version::Text(network::read(path.as_ref())),
    }
}

/// Returns when the gofer has gone.
pub fn serve(socket: OwnedFd) {
    let mut known = None;
    while rustix::io::retry_on_intr(|| rustix::io::read(&socket, &mut [0])) == Ok(1) {
        let current = Some([RESOLVER_FILE, HOSTS_FILE].map(version));
        let update: Option<Resolver> =
            (current != known).then(|| network::resolver(RESOLVER_FILE.as_ref(), HOSTS_FILE.as_ref()));
        if gofer::wire::send(&socket, &update, &[]).is_err() {
            return;
        }
        known = current;
    }
}
