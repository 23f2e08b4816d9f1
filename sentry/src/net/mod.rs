//! Sockets: what every family implements, the open file around one, and the families themselves.
//!
//! Lock order among Unix sockets: a socket's `setup`, the names, the record of sockets in flight, a listener, any
//! other socket. Among IP sockets: one socket's state, a listener's backlog, a connection, the ports. Either may
//! then take the devices, then netfilter's locks or netlink's ports and a netlink socket, and last options and wait queues. Passed
//! descriptors are never dropped under a socket's lock.

mod checkpoint;
pub mod control;
pub mod device;
mod file;
mod inet;
mod mib;
mod namespace;
mod netfilter;
pub mod netlink;
mod options;
mod packet;
mod report;
mod statistics;
mod sysctls;
mod transit;
mod unix;
mod uplink;

pub use checkpoint::NetRestorer;
pub use file::SocketFile;
pub use inet::{EPHEMERAL_PORTS, TCP_RECEIVE_BUFFER, TCP_SEND_BUFFER, admit_client};
pub use namespace::{NamespaceName, NetCaller, NetNamespace, Stack};
pub use options::{BUFFER_SIZE, OptionValue};
pub use packet::DEFAULT_HOPS;
pub use unix::MAX_QUEUED_DATAGRAMS;

use crate::base::{Charge, ObjectId, Sink, Source, WaitQueue};
use crate::checkpoint::{Ref, Saver};
use crate::prelude::*;
use crate::vfs::VfsCaller;
use abi::poll::Events;
use abi::socket::{AF_INET, AF_INET6, AF_NETLINK, AF_UNIX, MessageFlags, Shutdown, SocketKind};
use control::Ancillary;
use options::Options;
use std::any::Any;

/// The default of `somaxconn`.
const MAX_BACKLOG: usize = 4096;
/// About what a socket takes before it holds any data.
const SOCKET_COST: u64 = 1024;

/// A `struct sockaddr` of any family.
pub type Address = smallvec::SmallVec<[u8; 32]>;

pub struct Outgoing<'a> {
    pub data: &'a mut dyn Source,
    pub to: Option<&'a [u8]>,
    /// Taken with the first bytes that are sent.
    pub ancillary: Ancillary,
    pub flags: MessageFlags,
}

#[derive(Default)]
pub struct Received {
    /// What the call returns: the bytes copied, or a datagram's whole length if `MSG_TRUNC` asks for it.
    pub count: usize,
    /// Empty if the sender has no name.
    pub from: Address,
    pub ancillary: Ancillary,
    pub flags: MessageFlags,
}

/// One socket of some family. No method waits: after `EAGAIN` the caller may wait on `Common::queue`, for
/// `IN` after `accept` and `receive` and for `OUT` after `connect` and `send`, and try again. `DONTWAIT` is set
/// if it will not. The caller also raises `SIGPIPE`, and repeats a stream's transfer that fell short.
pub trait Socket: Any + Send + Sync {
    fn common(&self) -> &Common;

    /// For `NetRestorer`.
    fn save(self: Arc<Self>, saver: &mut Saver) -> Ref;

    fn bind(&self, task: &dyn VfsCaller, address: &[u8]) -> SysResult<()>;

    /// `EINPROGRESS` if it has begun, and then `EALREADY` until it can give the outcome.
    fn connect(&self, task: &dyn VfsCaller, address: &[u8]) -> SysResult<()>;

    fn listen(&self, _task: &dyn VfsCaller, _backlog: usize) -> SysResult<()> {
        err(EOPNOTSUPP)
    }

    fn is_listening(&self) -> bool {
        false
    }

    fn accept(&self, _flags: MessageFlags) -> SysResult<Arc<dyn Socket>> {
        err(EOPNOTSUPP)
    }

    fn send(&self, task: &dyn VfsCaller, message: &mut Outgoing<'_>) -> SysResult<usize>;

    fn receive(&self, task: &dyn VfsCaller, sink: &mut dyn Sink, flags: MessageFlags) -> SysResult<Received>;

    fn shut_down(&self, directions: Shutdown) -> SysResult<()>;

    fn local_address(&self) -> Address;

    fn peer_address(&self) -> SysResult<Address>;

    /// The peer's address for accept(2), which gives it even if the connection has ended since.
    fn origin(&self) -> SysResult<Address> {
        self.peer_address()
    }

    fn readiness(&self) -> Events;

    /// Gets an option that `Common` does not store. `room` is the size of the guest's buffer.
    fn option(&self, level: i32, name: u32, room: usize) -> SysResult<OptionValue>;

    /// Likewise.
    fn set_option(&self, task: &dyn VfsCaller, level: i32, name: u32, value: &[u8]) -> SysResult<()>;

    fn ioctl(&self, task: &dyn VfsCaller, request: u32, argument: UserAddr) -> SysResult<u64>;

    /// Called when the socket's open file is dropped.
    fn close(&self);
}

/// What sockets of all families have.
pub struct Common {
    id: ObjectId,
    pub family: u16,
    pub kind: SocketKind,
    pub protocol: i32,
    pub queue: WaitQueue,
    pub network: Arc<NetNamespace>,
    /// The socket's creator.
    owner: Uid,
    /// The Landlock domain that it was made in.
    security: Option<Arc<dyn crate::auth::Security>>,
    options: Mutex<Options>,
    /// `SO_ERROR`
    error: Mutex<Option<Errno>>,
    /// The inode number of the socket's file, once it has one.
    inode_number: std::sync::OnceLock<u64>,
    _charge: Charge,
}

impl Common {
    fn new(task: &dyn NetCaller, family: u16, kind: SocketKind, protocol: i32) -> SysResult<Self> {
        let who = task.credentials();
        Ok(Self {
            security: who.security.clone(),
            ..Self::within(task.network(), who.uid.fs, (family, kind, protocol))?
        })
    }

    /// For a socket that this one will accept, which starts with the same options.
    fn clone_for_accept(&self) -> SysResult<Self> {
        let common = Self::within(self.network.clone(), self.owner, (self.family, self.kind, self.protocol))?;
        Ok(Self { options: self.options.lock().clone().into(), ..common })
    }

    fn within(
        network: Arc<NetNamespace>,
        owner: Uid,
        (family, kind, protocol): (u16, SocketKind, i32),
    ) -> SysResult<Self> {
        let stack = network.stack;
        Ok(Self {
            id: stack.ids.next(),
            network,
            owner,
            security: None,
            family,
            kind,
            protocol,
            queue: WaitQueue::default(),
            options: Mutex::default(),
            error: Mutex::default(),
            inode_number: Default::default(),
            _charge: stack.budget.charge(SOCKET_COST).or_errno(ENOBUFS)?,
        })
    }

    fn is_on(&self, switch: u32) -> bool {
        self.options.lock().is_on(switch)
    }

    /// Reports the pending error, once.
    pub fn take_error(&self) -> SysResult<()> {
        self.error.lock().take().map_or(Ok(()), Err)
    }

    pub fn set_error(&self, error: Errno) {
        *self.error.lock() = Some(error);
    }
}

/// socket(2). `kind` is `None` for a number that no family uses.
pub fn create(
    task: &dyn NetCaller,
    family: u16,
    kind: Option<SocketKind>,
    protocol: i32,
) -> SysResult<Arc<dyn Socket>> {
    match family {
        AF_UNIX => Ok(unix::UnixSocket::create(task, kind, protocol)?),
        AF_INET | AF_INET6 => inet::create(task, family, kind, protocol),
        AF_NETLINK => Ok(netlink::NetlinkSocket::create(task, kind, protocol)?),
        _ => Err(unsupported("a socket family", EAFNOSUPPORT)),
    }
}

/// socketpair(2)
pub fn create_pair(
    task: &dyn NetCaller,
    family: u16,
    kind: Option<SocketKind>,
    protocol: i32,
) -> SysResult<[Arc<dyn Socket>; 2]> {
    match family {
        AF_UNIX => Ok(unix::UnixSocket::create_pair(task, kind, protocol)?.map(|socket| socket as _)),
        _ => create(task, family, kind, protocol).map(|socket| socket.close()).and(err(EOPNOTSUPP)),
    }
}
