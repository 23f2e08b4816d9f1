//! Unix stream sockets between sandboxes that share an export, as a pod's containers share an emptyDir.
//!
//! The gofer binds, accepts and connects, and the Sentry gets only connected streams. Both ends of each are a gofer's,
//! which is told by the form of its address. A program of the host's would take the gofer's credentials for the guest's,
//! and could pass descriptors to a Sentry.

use super::resolve::PathFd;
use crate::protocol::{Listen, Peer};
use crate::wire;
use abi::{errno::*, file::FileKind};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

/// Each bound socket takes a thread.
const MAX_BOUND: usize = 128;
const STACK_SIZE: usize = 128 << 10;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// A listener's address is a descriptor's number, this, and the file's name.
const LISTENER_MARK: &[u8] = b"/.//";
/// A client's abstract address is this, its user, its group and a serial number, joined by spaces.
const CLIENT_MARK: &str = "cloison";
/// The wait before accepting again, when descriptors or memory have run out.
const PAUSE: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };

static BOUND: AtomicUsize = AtomicUsize::new(0);
static SERIAL: AtomicU64 = AtomicU64::new(0);

/// Counts against `MAX_BOUND` until it is dropped.
struct Permit;

impl Permit {
    fn take() -> SysResult<Self> {
        let taken = BOUND.fetch_update(Relaxed, Relaxed, |count| (count < MAX_BOUND).then_some(count + 1));
        taken.map(|_| Self).map_err(|_| ENOBUFS)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        BOUND.fetch_sub(1, Relaxed);
    }
}

fn new_socket() -> SysResult<OwnedFd> {
    Ok(rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)?)
}

/// The address of a stream's other end, if that has the gofer's own user, which is root in its namespace.
fn address_of_equal(stream: &OwnedFd) -> Option<SocketAddrUnix> {
    getsockopt(stream, PeerCredentials).ok().filter(|peer| peer.uid() == 0)?;
    rustix::net::getpeername(stream).ok()??.try_into().ok()
}

fn is_listener(path: &[u8]) -> bool {
    let digits = path.iter().take_while(|byte| byte.is_ascii_digit()).count();
    digits > 0 && path[digits..].starts_with(LISTENER_MARK)
}

fn parse_client(name: &[u8]) -> Option<Peer> {
    let mut words = str::from_utf8(name).ok()?.split(' ');
    words.next().filter(|mark| *mark == CLIENT_MARK)?;
    Some(Peer { uid: words.next()?.parse().ok()?, gid: words.next()?.parse().ok()? })
}

impl PathFd<'_> {
    /// A file system that the host has mounted within the export is not the pod's alone.
    fn check_shares_sockets(&self) -> SysResult<()> {
        if self.export.shares_sockets && self.export.is_on_own_mount(&self.fd)? { Ok(()) } else { Err(EPERM) }
    }

    /// Makes the entry `name`, and returns the Sentry's end of the channel that `NewFile::BoundSocket` describes.
    pub(super) fn bind_socket(&self, name: &[u8]) -> SysResult<OwnedFd> {
        self.check_shares_sockets()?;
        let (permit, socket, (channel, far_end)) = (Permit::take()?, new_socket()?, wire::pair()?);
        let address =
            SocketAddrUnix::new([self.path().as_bytes(), LISTENER_MARK, self.entry(name)?].concat())?;
        match rustix::net::bind(&socket, &address).map_err(Errno::from) {
            Err(EADDRINUSE) => return Err(EEXIST),
            outcome => outcome?,
        }
        std::thread::Builder::new().stack_size(STACK_SIZE).spawn(move || {
            // It ends when the Sentry closes the channel.
            let _ = serve(socket, channel);
            drop(permit);
        })?;
        Ok(far_end)
    }

    pub(super) fn connect_socket(&self, Peer { uid, gid }: Peer) -> SysResult<OwnedFd> {
        if !self.is(FileKind::Socket) || self.check_shares_sockets().is_err() {
            return Err(ECONNREFUSED);
        }
        // The gofer has a network namespace of its own, so no other process has these names.
        let name = format!("{CLIENT_MARK} {uid} {gid} {}", SERIAL.fetch_add(1, Relaxed));
        let stream = new_socket()?;
        rustix::net::bind(&stream, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
        rustix::net::connect(&stream, &SocketAddrUnix::new(self.path())?)?;
        let listener = address_of_equal(&stream);
        if listener.is_some_and(|it| it.path_bytes().is_some_and(is_listener)) {
            Ok(stream)
        } else {
            Err(ECONNREFUSED)
        }
    }
}

fn serve(socket: OwnedFd, channel: OwnedFd) -> SysResult<()> {
    // `wire::receive` would let each channel claim the room for a large message.
    let mut frame = [0; 16];
    let length = rustix::io::retry_on_intr(|| rustix::io::read(&channel, &mut frame))?;
    let Listen { backlog } = wire::take_frame(&mut &frame[..length]).ok_or(EPROTO)?;
    let outcome = rustix::net::listen(&socket, backlog.try_into().unwrap_or(i32::MAX));
    wire::send(&channel, &outcome.map_err(|error| error.raw_os_error()), &[])?;
    outcome?;
    loop {
        let mut watched = [&channel, &socket].map(|fd| PollFd::new(fd, PollFlags::IN));
        rustix::io::retry_on_intr(|| poll(&mut watched, None))?;
        if !watched[0].revents().is_empty() {
            return Ok(());
        }
        let Ok(stream) = rustix::net::accept_with(&socket, FLAGS) else {
            let _ = poll(&mut watched[..1], Some(&PAUSE));
            continue;
        };
        if let Some(peer) = address_of_equal(&stream).and_then(|it| parse_client(it.abstract_name()?)) {
            wire::send(&channel, &peer, &[stream.as_fd()])?;
            drop(stream);
            wire::read_exact(channel.as_fd(), &mut [0])?;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_gofers_addresses_are_recognized() {
        assert!(is_listener(b"12/.//app.sock"));
        assert!([&b"/run/app.sock"[..], b"12/app.sock", b"/.//a", b""].iter().all(|path| !is_listener(path)));
        assert_eq!(parse_client(b"cloison 7 8 0"), Some(Peer { uid: 7, gid: 8 }));
        assert!(
            [&b"0001f"[..], b"cloison 7", b"other 7 8 0"].iter().all(|name| parse_client(name).is_none())
        );
    }
}
