//! The names of Unix sockets: paths, and the abstract ones that start with a NUL.

use super::outside::Outside;
use super::{Domain, Phase, UnixSocket};
use crate::net::{Address, NetNamespace};
use crate::prelude::*;
use crate::vfs::{self, Access, InodeId, Lookup, VfsCaller};
use abi::file::FileKind;
use abi::socket::{AF_UNIX, SocketKind};
use hashbrown::HashMap;

/// The size of `sun_path`.
pub(super) const MAX_NAME: usize = 108;
/// A name that the kernel picks is five hexadecimal digits.
const AUTOMATIC_NAMES: u32 = 1 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Name {
    Path(Arc<[u8]>),
    /// Without the NUL.
    Abstract(Arc<[u8]>),
}

impl Name {
    /// `None` for an address that is only a family.
    pub fn parse(address: &[u8]) -> SysResult<Option<Self>> {
        let name = address.strip_prefix(&AF_UNIX.to_ne_bytes()).filter(|name| name.len() <= MAX_NAME);
        Ok(match name.or_errno(EINVAL)? {
            [] => None,
            [0, name @ ..] => Some(Self::Abstract(name.into())),
            path => path.split(|byte| *byte == 0).next().map(|path| Self::Path(path.into())),
        })
    }

    pub fn address(name: Option<&Self>) -> Address {
        let parts: [&[u8]; 2] = match name {
            None => [&[], &[]],
            Some(Self::Path(path)) => [path, &[0]],
            Some(Self::Abstract(name)) => [&[0], name],
        };
        AF_UNIX.to_ne_bytes().iter().chain(parts.into_iter().flatten()).copied().collect()
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Key {
    Node(InodeId),
    /// Each kind of socket has abstract names of its own.
    Abstract(SocketKind, Arc<[u8]>),
}

#[derive(Default)]
pub struct Names {
    bound: HashMap<Key, Weak<UnixSocket>>,
    pub next_automatic: u32,
}

/// What an address leads to.
pub(super) enum Target {
    Socket(Arc<UnixSocket>),
    /// A file that no socket of this sandbox is bound to.
    Unbound(vfs::VfsPath, Name),
}

/// A socket's binding to its name.
pub struct Binding {
    domain: &'static Domain,
    network: Arc<NetNamespace>,
    key: Key,
    /// Keeps the inode's number from being used again.
    pub(super) node: Option<vfs::BusyPath>,
}

impl Drop for Binding {
    fn drop(&mut self) {
        self.domain.names_for(&self.network, &self.key).lock().bound.remove(&self.key);
    }
}

impl Domain {
    fn names_for<'a>(&'a self, network: &'a NetNamespace, key: &Key) -> &'a Mutex<Names> {
        if matches!(key, Key::Node(_)) { &self.names } else { &network.abstract_names }
    }

    /// Gives `socket` this name, or one that is free.
    pub(super) fn claim(
        &'static self,
        task: &dyn VfsCaller,
        socket: &UnixSocket,
        name: Option<Name>,
    ) -> SysResult<(Name, Binding)> {
        let (kind, network) = (socket.common.kind, &socket.common.network);
        let Some(name) = name else {
            let mut attempts = (0..AUTOMATIC_NAMES).map(|_| {
                let mut names = network.abstract_names.lock();
                names.next_automatic = (names.next_automatic + 1) % AUTOMATIC_NAMES;
                Name::Abstract(format!("{:05x}", names.next_automatic).as_bytes().into())
            });
            return attempts.find_map(|name| self.claim(task, socket, Some(name)).ok()).or_errno(ENOSPC);
        };
        let (key, node) = match &name {
            Name::Abstract(name) => (Key::Abstract(kind, name.clone()), None),
            Name::Path(path) => {
                let made = match kind {
                    SocketKind::Stream => vfs::make_stream_socket(task, path),
                    _ => {
                        vfs::make_node(task, Fd::CWD, path, FileKind::Socket, 0o777).map(|node| (node, None))
                    }
                };
                let (node, channel) =
                    made.map_err(|error| if error == EEXIST { errno(EADDRINUSE) } else { error })?;
                socket.state.lock().outside = channel.map_or(Outside::Nothing, Outside::Bound);
                (Key::Node(node.inode().id()), Some(node))
            }
        };
        Ok((name, self.bind(socket, key, node)?))
    }

    pub(super) fn bind(
        &'static self,
        socket: &UnixSocket,
        key: Key,
        node: Option<vfs::VfsPath>,
    ) -> SysResult<Binding> {
        let network = &socket.common.network;
        self.names_for(network, &key)
            .lock()
            .bound
            .try_insert(key.clone(), socket.this.clone())
            .or_errno(EADDRINUSE)?;
        Ok(Binding { domain: self, network: network.clone(), key, node: node.map(Into::into) })
    }

    /// The socket at `address` that `seeker` can talk to.
    pub(super) fn find(
        &self,
        task: &dyn VfsCaller,
        address: &[u8],
        seeker: &UnixSocket,
    ) -> SysResult<Arc<UnixSocket>> {
        match self.look_up(task, address, seeker)? {
            Target::Socket(socket) => Ok(socket),
            Target::Unbound(..) => err(ECONNREFUSED),
        }
    }

    pub(super) fn look_up(
        &self,
        task: &dyn VfsCaller,
        address: &[u8],
        seeker: &UnixSocket,
    ) -> SysResult<Target> {
        let (kind, name) = (seeker.common.kind, Name::parse(address)?.or_errno(EINVAL)?);
        let (key, node) = match &name {
            Name::Abstract(name) => (Key::Abstract(kind, name.clone()), None),
            Name::Path(path) => {
                let node = vfs::resolve(task, Fd::CWD, path, Lookup::empty())?;
                node.check_access(task, Access::WRITE)?;
                (Key::Node(node.inode().id()), Some(node))
            }
        };
        let socket =
            self.names_for(&seeker.common.network, &key).lock().bound.get(&key).and_then(Weak::upgrade);
        if let (Some(socket), None) = (&socket, &node) {
            let domain = socket.common.security.as_ref();
            vfs::landlock::check_scope(
                &task.credentials(),
                abi::landlock::Scope::ABSTRACT_UNIX_SOCKET,
                domain,
            )?;
        }
        match socket {
            Some(socket) if socket.common.kind == kind => Ok(Target::Socket(socket)),
            Some(_) => err(EPROTOTYPE),
            None => Ok(Target::Unbound(node.or_errno(ECONNREFUSED)?, name)),
        }
    }

    /// The text of /proc/net/unix.
    pub fn describe(&self, network: &Arc<NetNamespace>) -> Vec<u8> {
        /// `__SO_ACCEPTCON`
        const LISTENING: u32 = 1 << 16;
        let sockets: Vec<_> = self.sockets.lock().values().filter_map(Weak::upgrade).collect();
        let mut text = b"Num       RefCount Protocol Flags    Type St Inode Path\n".to_vec();
        for socket in sockets.iter().filter(|socket| Arc::ptr_eq(&socket.common.network, network)) {
            let (state, inode) = (socket.state.lock(), socket.common.inode_number.get());
            let flags = if matches!(state.phase, Phase::Listening(_)) { LISTENING } else { 0 };
            let (references, status) = match (&state.phase, inode) {
                (Phase::Connected(_) | Phase::Outside(_), Some(_)) => (3, 3),
                (Phase::Connected(_), None) => (3, 2),
                _ => (2, 1),
            };
            let (kind, inode) = (socket.common.kind as u32, inode.unwrap_or(&0));
            text.extend(
                format!(
                    "{:016x}: {references:08X} 00000000 {flags:08X} {kind:04X} {status:02X} {inode:5}",
                    0
                )
                .bytes(),
            );
            match socket.name.get() {
                Some(Name::Path(path)) => text.extend(b" ".iter().chain(&**path)),
                Some(Name::Abstract(name)) => {
                    text.extend(
                        b" @".iter().chain(&**name).map(|byte| if *byte == 0 { b'@' } else { *byte }),
                    );
                }
                None => {}
            }
            text.push(b'\n');
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_ends_at_a_nul_and_an_abstract_name_does_not() {
        let round_trip =
            |address: &[u8]| Name::parse(address).map(|name| Name::address(name.as_ref()).to_vec());
        assert_eq!(round_trip(b"\x01\0/a\0junk").unwrap(), b"\x01\0/a\0");
        assert_eq!(round_trip(b"\x01\0/a").unwrap(), b"\x01\0/a\0");
        assert_eq!(round_trip(b"\x01\0\0a\0b").unwrap(), b"\x01\0\0a\0b");
        assert_eq!(round_trip(b"\x01\0").unwrap(), b"\x01\0");
        assert_eq!(round_trip(b"\x02\0/a"), Err(EINVAL));
        assert_eq!(round_trip(&[&b"\x01\0"[..], &[b'a'; 109]].concat()), Err(EINVAL));
    }
}
