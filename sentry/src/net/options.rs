//! The options of level `SOL_SOCKET` that mean the same in every family.

use super::SocketFile;
use crate::prelude::*;
use crate::vfs::VfsCaller;
use abi::raw::net::*;
use abi::socket::{AF_UNIX, SOL_SOCKET};
use abi::time::Timeval;
use std::time::Duration;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// `wmem_default` and `rmem_default`, and also their `_max`.
pub const BUFFER_SIZE: usize = 212_992;
pub(super) const MIN_SEND_BUFFER: usize = 4608;
pub(super) const MIN_RECEIVE_BUFFER: usize = 2304;
/// The highest priority that needs no privilege.
const ORDINARY_PRIORITY: i32 = 6;

/// Options that are on or off.
const SWITCHES: [u32; 11] = [
    SO_DEBUG,
    SO_REUSEADDR,
    SO_DONTROUTE,
    SO_BROADCAST,
    SO_KEEPALIVE,
    SO_OOBINLINE,
    SO_NO_CHECK,
    SO_REUSEPORT,
    SO_PASSCRED,
    SO_PASSSEC,
    SO_PASSPIDFD,
];

/// No two of `SWITCHES` have the same one.
const fn bit(switch: u32) -> u64 {
    1 << (switch % u64::BITS)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TimeUnit {
    Micros,
    Nanos,
}

#[derive(Clone)]
pub struct Options {
    /// A bit for each of `SWITCHES`.
    pub(super) switches: u64,
    pub send_buffer: usize,
    pub receive_buffer: usize,
    pub low_water: usize,
    pub send_timeout: Option<Duration>,
    pub receive_timeout: Option<Duration>,
    pub timestamps: Option<TimeUnit>,
    /// `struct linger`: whether, and for how many seconds.
    pub(super) linger: [i32; 2],
    pub(super) priority: i32,
    pub(super) mark: i32,
    /// The options of other levels that have been set, by level and name.
    pub settings: Vec<((i32, u32), i32)>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            switches: 0,
            send_buffer: BUFFER_SIZE,
            receive_buffer: BUFFER_SIZE,
            low_water: 1,
            send_timeout: None,
            receive_timeout: None,
            timestamps: None,
            linger: [0; 2],
            priority: 0,
            mark: 0,
            settings: Vec::new(),
        }
    }
}

impl Options {
    pub fn inherit_credential_passing(&mut self, listener: &Self) {
        self.switches |= listener.switches & (bit(SO_PASSCRED) | bit(SO_PASSSEC) | bit(SO_PASSPIDFD));
    }

    pub fn resets_on_close(&self) -> bool {
        self.linger == [1, 0]
    }

    pub fn is_on(&self, switch: u32) -> bool {
        self.switches & bit(switch) != 0
    }
}

pub enum OptionValue {
    /// These two are in the kernel's ids.
    Peer(abi::socket::PeerCredentials),
    Groups(Vec<Gid>),
    /// A new pidfd.
    Process(crate::caller::ProcessKey),
    /// Cut to the size of the guest's buffer.
    Bytes(Vec<u8>),
    /// The buffer is too small for an option that cannot be cut, and must have this size.
    Needs(usize),
}

impl OptionValue {
    pub fn of<T: IntoBytes + Immutable + ?Sized>(value: &T) -> Self {
        Self::Bytes(value.as_bytes().to_vec())
    }
}

pub fn parse<T: FromBytes>(value: &[u8]) -> SysResult<T> {
    T::read_from_prefix(value).map(|(value, _)| value).or_errno(EINVAL)
}

fn parse_timeout(value: &[u8]) -> SysResult<Option<Duration>> {
    let time: Timeval = parse(value)?;
    if !(0..1_000_000).contains(&time.micros) {
        return err(EDOM);
    }
    // Zero means for ever, and a negative time means not at all.
    Ok((time != Timeval::default()).then(|| time.to_duration().unwrap_or_default()))
}

/// Linux doubles what it is asked for, to leave room for its bookkeeping.
fn buffer_size(task: &dyn VfsCaller, asked: i32, is_forced: bool, least: usize) -> SysResult<usize> {
    let size = if is_forced {
        task.credentials().require(Caps::NET_ADMIN)?;
        asked.clamp(0, i32::MAX / 2) as usize
    } else {
        BUFFER_SIZE.min(asked as u32 as usize)
    };
    Ok(least.max(size * 2))
}

impl SocketFile {
    /// getsockopt(2)
    pub fn option(&self, level: i32, name: u32, room: usize) -> SysResult<OptionValue> {
        let common = self.socket.common();
        if level != SOL_SOCKET {
            return self.socket.option(level, name, room);
        }
        let options = common.options.lock().clone();
        let time =
            |timeout: Option<Duration>| Ok(OptionValue::of(&Timeval::from(timeout.unwrap_or_default())));
        let number: i32 = match name {
            _ if SWITCHES.contains(&name) => options.is_on(name).into(),
            SO_DOMAIN => common.family.into(),
            SO_TYPE => common.kind as i32,
            SO_PROTOCOL => common.protocol,
            SO_ERROR => {
                // A socket learns of the host's errors when it is polled.
                self.socket.readiness();
                common.take_error().err().map_or(0, Errno::raw)
            }
            SO_ACCEPTCONN => self.socket.is_listening().into(),
            SO_SNDBUF => options.send_buffer as i32,
            SO_RCVBUF => options.receive_buffer as i32,
            SO_RCVLOWAT => options.low_water as i32,
            SO_SNDLOWAT => 1,
            SO_PRIORITY => options.priority,
            SO_MARK => options.mark,
            SO_TIMESTAMP_OLD => (options.timestamps == Some(TimeUnit::Micros)).into(),
            SO_TIMESTAMPNS_OLD => (options.timestamps == Some(TimeUnit::Nanos)).into(),
            SO_LINGER => return Ok(OptionValue::of(&options.linger)),
            SO_RCVTIMEO_OLD | SO_RCVTIMEO_NEW => return time(options.receive_timeout),
            SO_SNDTIMEO_OLD | SO_SNDTIMEO_NEW => return time(options.send_timeout),
            _ => return self.socket.option(level, name, room),
        };
        Ok(OptionValue::of(&number))
    }

    /// setsockopt(2)
    pub fn set_option(&self, task: &dyn VfsCaller, level: i32, name: u32, value: &[u8]) -> SysResult<()> {
        let common = self.socket.common();
        if level != SOL_SOCKET || name == SO_BINDTODEVICE {
            return self.socket.set_option(task, level, name, value);
        }
        let number: i32 = parse(value)?;
        let credentials = task.credentials();
        let is_privileged =
            [Caps::NET_ADMIN, Caps::NET_RAW].into_iter().any(|it| common.network.grants(task, it));
        let mut options = common.options.lock();
        match name {
            SO_DEBUG if number != 0 && !credentials.has(Caps::NET_ADMIN) => return err(EACCES),
            SO_REUSEPORT if number != 0 && common.family == AF_UNIX => return err(EOPNOTSUPP),
            _ if SWITCHES.contains(&name) => {
                options.switches = options.switches & !bit(name) | if number != 0 { bit(name) } else { 0 };
            }
            SO_SNDBUF | SO_SNDBUFFORCE => {
                options.send_buffer = buffer_size(task, number, name == SO_SNDBUFFORCE, MIN_SEND_BUFFER)?;
                drop(options);
                common.queue.notify(abi::poll::Events::WRITABLE);
            }
            SO_RCVBUF | SO_RCVBUFFORCE => {
                options.receive_buffer =
                    buffer_size(task, number, name == SO_RCVBUFFORCE, MIN_RECEIVE_BUFFER)?;
            }
            SO_RCVLOWAT => options.low_water = if number < 0 { i32::MAX } else { number.max(1) } as usize,
            SO_PRIORITY if is_privileged || (0..=ORDINARY_PRIORITY).contains(&number) => {
                options.priority = number
            }
            SO_MARK if is_privileged => options.mark = number,
            SO_PRIORITY | SO_MARK => return err(EPERM),
            SO_TIMESTAMP_OLD => options.timestamps = (number != 0).then_some(TimeUnit::Micros),
            SO_TIMESTAMPNS_OLD => options.timestamps = (number != 0).then_some(TimeUnit::Nanos),
            SO_LINGER => match parse::<[i32; 2]>(value)? {
                [0, _] => options.linger[0] = 0,
                [_, seconds] => options.linger = [1, seconds],
            },
            SO_RCVTIMEO_OLD | SO_RCVTIMEO_NEW => options.receive_timeout = parse_timeout(value)?,
            SO_SNDTIMEO_OLD | SO_SNDTIMEO_NEW => options.send_timeout = parse_timeout(value)?,
            SO_DOMAIN | SO_TYPE | SO_PROTOCOL | SO_ERROR | SO_ACCEPTCONN | SO_SNDLOWAT => {
                return err(ENOPROTOOPT);
            }
            _ => {
                drop(options);
                return self.socket.set_option(task, level, name, value);
            }
        }
        Ok(())
    }
}
