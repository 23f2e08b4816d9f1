//! Socket families, kinds, flags and structures.

use crate::{Gid, Pid, Uid, UserAddr};

pub const AF_UNSPEC: u16 = 0;
pub const AF_UNIX: u16 = 1;
pub const AF_INET: u16 = 2;
pub const AF_INET6: u16 = 10;
pub const AF_NETLINK: u16 = 16;
/// One more than the last family.
pub const AF_MAX: u16 = 46;
pub const SOL_SOCKET: i32 = 1;
pub const SCM_RIGHTS: i32 = 1;
pub const SCM_CREDENTIALS: i32 = 2;
/// The size of `struct sockaddr_storage`.
pub const MAX_ADDRESS: usize = 128;

/// A `SOCK_*` type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SocketKind {
    Stream = 1,
    Datagram = 2,
    Raw = 3,
    Reliable = 4,
    Sequenced = 5,
    Congestion = 6,
    Packet = 10,
}

impl SocketKind {
    /// The bits of socket(2)'s type that are not flags.
    pub const MASK: u32 = 0xf;

    pub fn from_number(number: u32) -> Option<Self> {
        use SocketKind::*;
        [Stream, Datagram, Raw, Reliable, Sequenced, Congestion, Packet]
            .into_iter()
            .find(|kind| *kind as u32 == number)
    }
}

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct MessageFlags: u32 {
        const OOB = 0x1;
        const PEEK = 0x2;
        const DONTROUTE = 0x4;
        const CTRUNC = 0x8;
        const TRUNC = 0x20;
        const DONTWAIT = 0x40;
        const EOR = 0x80;
        const WAITALL = 0x100;
        const CONFIRM = 0x800;
        const ERRQUEUE = 0x2000;
        const NOSIGNAL = 0x4000;
        const MORE = 0x8000;
        const WAITFORONE = 0x1_0000;
        const FASTOPEN = 0x2000_0000;
        const CMSG_CLOEXEC = 0x4000_0000;
        const CMSG_COMPAT = 0x8000_0000;
    }

    /// The directions that have been shut down. The argument of shutdown(2) is this less one.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Shutdown: u32 {
        const READ = 1;
        const WRITE = 2;
    }
}

crate::wire_structs! {
    /// `struct msghdr`
    pub struct MessageHeader {
        pub address: UserAddr,
        pub address_length: i32,
        pub padding: u32,
        pub vectors: UserAddr,
        pub vector_count: u64,
        pub control: UserAddr,
        pub control_length: u64,
        pub flags: u32,
        pub end_padding: u32,
    }

    /// `struct mmsghdr`
    pub struct BatchHeader {
        pub message: MessageHeader,
        pub length: u32,
        pub padding: u32,
    }

    /// `struct cmsghdr`
    pub struct ControlHeader {
        /// The length of the header and the data, without the padding after them.
        pub length: u64,
        pub level: i32,
        pub kind: i32,
    }

    /// `struct ifreq`
    pub struct InterfaceRequest {
        pub name: [u8; 16],
        pub value: [u8; 24],
    }

    /// `struct ifconf`
    pub struct InterfaceList {
        pub length: i32,
        pub padding: u32,
        pub entries: UserAddr,
    }

    /// `struct tcp_info`, with names for the fields that mean something without packets.
    pub struct TcpInfo {
        pub state: u8,
        pub timers: [u8; 15],
        pub send_segment: u32,
        pub receive_segment: u32,
        /// For a listener: the connections that wait.
        pub unacknowledged: u32,
        /// For a listener: the most that may wait.
        pub acknowledged: u32,
        pub losses_and_times: [u32; 7],
        pub path_mtu: u32,
        pub estimates: [u32; 42],
    }

    /// `struct ucred`
    pub struct PeerCredentials {
        pub pid: Pid,
        pub uid: Uid,
        pub gid: Gid,
    }
}
