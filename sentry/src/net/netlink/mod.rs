//! Netlink sockets. The kernel is the only peer, and answers each request before the send returns.

mod checkpoint;
mod netfilter;
mod route;

use super::device::{Devices, Interfaces};
use super::options::parse;
use super::{Address, Common, OptionValue, Outgoing, Received, Socket};
use crate::auth::Credentials;
use crate::base::{Charge, Sink};
use crate::checkpoint::{Ref, Saver};
use crate::net::{NetCaller, NetNamespace};
use crate::prelude::*;
use crate::vfs::VfsCaller;
use abi::netlink::{self, Header, Message, NetlinkAddress, flag, kind};
use abi::poll::Events;
use abi::raw::net::SO_PASSCRED;
use abi::raw::netlink::*;
use abi::socket::{AF_NETLINK, AF_UNSPEC, MessageFlags, PeerCredentials, Shutdown, SocketKind};
use hashbrown::HashMap;
use std::collections::VecDeque;
use zerocopy::IntoBytes;

const SOL_NETLINK: i32 = 270;
/// A dump comes in datagrams that fit the smallest buffer that programs use.
const DUMP_SIZE: usize = 3776;
/// The most that is sent at once. iptables-restore sends all its rules so.
const MAX_REQUEST: usize = 4 << 20;
const DATAGRAM_COST: usize = 256;
const SWITCHES: [u32; 4] = [NETLINK_BROADCAST_ERROR, NETLINK_NO_ENOBUFS, NETLINK_CAP_ACK, NETLINK_EXT_ACK];

/// Who has sent a request.
#[derive(Clone, Copy)]
struct Sender<'a> {
    task: &'a dyn VfsCaller,
    /// Who opened the socket, unless the send named its destination. A set-id program can be tricked into a plain write.
    opener: Option<&'a Credentials>,
}

impl Sender<'_> {
    fn check_administrator(self, network: &NetNamespace) -> SysResult<()> {
        self.opener.map(|opener| opener.require_in(network.ns.owner(), Caps::NET_ADMIN)).transpose()?;
        network.check_administrator(self.task)
    }
}

enum Reply {
    Done,
    One(Message),
    Dump(Vec<Message>),
}

/// The bound sockets of one network, by protocol and port.
#[derive(Default)]
pub struct Domain(Mutex<HashMap<(i32, u32), Weak<NetlinkSocket>>>);

impl Domain {
    /// Sends change notifications to the sockets that subscribe to their groups.
    pub fn announce(&self, devices: &Devices, before: &Interfaces, after: &Interfaces) {
        let mut sockets: Vec<_> = self.0.lock().values().filter_map(Weak::upgrade).collect();
        sockets.retain(|socket| {
            socket.common.protocol == NETLINK_ROUTE as i32 && socket.state.lock().groups != 0
        });
        if sockets.is_empty() {
            return;
        }
        for (group, message) in route::changes(devices, before, after) {
            for socket in &sockets {
                if socket.state.lock().groups & group != 0 {
                    socket.deliver(group, vec![message.finish(0, 0, 0)]);
                }
            }
        }
    }
}

pub struct NetlinkSocket {
    this: Weak<Self>,
    common: Common,
    /// `None` if it comes from an earlier release's snapshot.
    opener: Option<Arc<Credentials>>,
    state: Mutex<State>,
}

struct State {
    /// 0 until it is bound.
    port: u32,
    groups: u32,
    /// A bit for each of `SWITCHES`, by its number.
    switches: u32,
    /// Each with the groups that it was sent to.
    inbox: VecDeque<(u32, Vec<u8>)>,
    charge: Charge,
}

fn encode(port: u32, groups: u32) -> Address {
    NetlinkAddress { family: AF_NETLINK, padding: 0, port, groups }.as_bytes().into()
}

fn decode(address: &[u8]) -> SysResult<NetlinkAddress> {
    Some(parse::<NetlinkAddress>(address)?).filter(|address| address.family == AF_NETLINK).or_errno(EINVAL)
}

/// Refuses any address but the kernel's.
fn check_destination(address: &[u8]) -> SysResult<()> {
    match decode(address)? {
        NetlinkAddress { port: 0, groups: 0, .. } => Ok(()),
        _ => Err(unsupported("netlink between processes", EPERM)),
    }
}

impl NetlinkSocket {
    pub fn create(task: &dyn NetCaller, kind: Option<SocketKind>, protocol: i32) -> SysResult<Arc<Self>> {
        let Some(kind @ (SocketKind::Raw | SocketKind::Datagram)) = kind else { return err(ESOCKTNOSUPPORT) };
        if !matches!(
            protocol as u32,
            NETLINK_ROUTE | NETLINK_NETFILTER | NETLINK_SOCK_DIAG | NETLINK_KOBJECT_UEVENT
        ) {
            return Err(unsupported("a netlink protocol", EPROTONOSUPPORT));
        }
        let common = Common::new(task, AF_NETLINK, kind, protocol)?;
        let state =
            State { port: 0, groups: 0, switches: 0, inbox: VecDeque::new(), charge: task.budget().open() };
        Ok(Self::with_state(common, Some(task.credentials()), state))
    }

    fn with_state(common: Common, opener: Option<Arc<Credentials>>, state: State) -> Arc<Self> {
        Arc::new_cyclic(|this| Self { this: this.clone(), common, opener, state: state.into() })
    }

    /// Gives it the port `wanted`, or for 0 any if it has none, and returns its port.
    fn take_port(&self, task: &dyn VfsCaller, wanted: u32) -> SysResult<u32> {
        let (mut ports, mut state) = (self.common.network.netlink.0.lock(), self.state.lock());
        if state.port == 0 {
            let is_free = |port: &u32| !ports.contains_key(&(self.common.protocol, *port));
            let mut automatic =
                [task.pid_to_user(task.pid()) as u32].into_iter().chain((1 << 31..=-4096i32 as u32).rev());
            let port = if wanted == 0 { automatic.find(is_free) } else { Some(wanted).filter(is_free) };
            state.port = port.or_errno(EADDRINUSE)?;
            ports.insert((self.common.protocol, state.port), self.this.clone());
        }
        if wanted == 0 || wanted == state.port { Ok(state.port) } else { err(EINVAL) }
    }

    /// Queues all of `datagrams`, or reports an overrun.
    fn deliver(&self, groups: u32, datagrams: Vec<Vec<u8>>) {
        if datagrams.is_empty() {
            return;
        }
        let mut state = self.state.lock();
        let cost: usize = datagrams.iter().map(|datagram| datagram.len() + DATAGRAM_COST).sum();
        let (used, limit) = (state.charge.bytes(), self.common.options.lock().receive_buffer);
        if used <= limit as u64 && state.charge.resize(used + cost as u64) {
            state.inbox.extend(datagrams.into_iter().map(|datagram| (groups, datagram)));
            self.common.queue.notify(Events::READABLE);
        } else if state.switches & 1 << NETLINK_NO_ENOBUFS == 0 {
            self.common.set_error(ENOBUFS);
            self.common.queue.notify(Events::ERR);
        }
    }

    fn serve_all(&self, sender: Sender<'_>, port: u32, bytes: &[u8]) {
        let network = &self.common.network;
        let answer = |request, body, outcome| self.deliver(0, self.answer(port, request, body, outcome));
        let (mut requests, is_netfilter) =
            (netlink::messages(bytes).peekable(), self.common.protocol == NETLINK_NETFILTER as i32);
        match requests.peek().copied() {
            Some((request, body)) if is_netfilter && sender.check_administrator(network).is_err() => {
                answer(request, body, err(EPERM))
            }
            Some(begin) if is_netfilter && begin.0.kind == abi::netfilter::BATCH_BEGIN => {
                for (request, body, outcome) in netfilter::serve_batch(network, begin, bytes) {
                    answer(request, body, outcome.map(|()| Reply::Done));
                }
            }
            _ => {
                requests.for_each(|(request, body)| answer(request, body, self.serve(sender, request, body)))
            }
        }
    }

    fn serve(&self, sender: Sender<'_>, request: Header, body: &[u8]) -> SysResult<Reply> {
        let is_full = || self.state.lock().charge.bytes() > self.common.options.lock().receive_buffer as u64;
        match self.common.protocol as u32 {
            _ if request.flags & flag::REQUEST == 0 || u32::from(request.kind) < NLMSG_MIN_TYPE => {
                Ok(Reply::Done)
            }
            // The answer would be built in vain.
            NETLINK_ROUTE if route::is_question(request) && is_full() => err(ENOBUFS),
            NETLINK_NETFILTER if is_full() => err(ENOBUFS),
            NETLINK_ROUTE => route::serve(sender, &self.common.network, request, body),
            NETLINK_NETFILTER => netfilter::serve(&self.common.network, request, body),
            // As on a Linux without the modules, which sends `ss` to /proc/net.
            NETLINK_SOCK_DIAG => err(ENOENT),
            _ => err(EOPNOTSUPP),
        }
    }

    /// The datagrams that answer one request.
    fn answer(&self, port: u32, request: Header, body: &[u8], outcome: SysResult<Reply>) -> Vec<Vec<u8>> {
        let finish = |message: &Message, flags| message.finish(flags, request.sequence, port);
        let mut datagrams: Vec<Vec<u8>> = Vec::new();
        let error = match outcome {
            Ok(Reply::Dump(messages)) => {
                for message in messages.iter().map(|message| finish(message, flag::MULTI)) {
                    match datagrams.last_mut().filter(|last| last.len() + message.len() <= DUMP_SIZE) {
                        Some(last) => last.extend(message),
                        None => datagrams.push(message),
                    }
                }
                datagrams.push(finish(&Message::new(kind::DONE, &0), flag::MULTI));
                return datagrams;
            }
            Ok(Reply::One(message)) => {
                datagrams.push(finish(&message, 0));
                0
            }
            Ok(Reply::Done) => 0,
            Err(error) => -error.raw(),
        };
        if error != 0 || request.flags & flag::ACK != 0 {
            let is_capped = error == 0 || self.state.lock().switches & 1 << NETLINK_CAP_ACK != 0;
            let quoted = [error.as_bytes(), request.as_bytes(), if is_capped { &[] } else { body }].concat();
            datagrams.push(finish(
                &Message::new(kind::ERROR, &quoted[..]),
                if is_capped { flag::CAPPED } else { 0 },
            ));
        }
        datagrams
    }
}

impl Socket for NetlinkSocket {
    fn save(self: Arc<Self>, saver: &mut Saver) -> Ref {
        saver.object(&self)
    }

    fn common(&self) -> &Common {
        &self.common
    }

    fn bind(&self, task: &dyn VfsCaller, address: &[u8]) -> SysResult<()> {
        let address = decode(address)?;
        self.take_port(task, address.port)?;
        self.state.lock().groups = address.groups;
        Ok(())
    }

    fn connect(&self, task: &dyn VfsCaller, address: &[u8]) -> SysResult<()> {
        if parse::<u16>(address)? == AF_UNSPEC {
            return Ok(());
        }
        check_destination(address)?;
        self.take_port(task, 0).map(drop)
    }

    fn send(&self, task: &dyn VfsCaller, message: &mut Outgoing<'_>) -> SysResult<usize> {
        if message.flags.contains(MessageFlags::OOB) {
            return err(EOPNOTSUPP);
        }
        message.to.map(check_destination).transpose()?;
        let (port, length) = (self.take_port(task, 0)?, message.data.remaining());
        if length > self.common.options.lock().send_buffer.min(MAX_REQUEST) {
            return err(EMSGSIZE);
        }
        let _charge = task.budget().charge(length as u64).or_errno(ENOBUFS)?;
        let mut bytes = vec![0; length];
        if message.data.take(&mut bytes)? < length {
            return err(EFAULT);
        }
        self.serve_all(
            Sender { task, opener: self.opener.as_deref().filter(|_| message.to.is_none()) },
            port,
            &bytes,
        );
        Ok(length)
    }

    fn receive(
        &self,
        _task: &dyn VfsCaller,
        sink: &mut dyn Sink,
        flags: MessageFlags,
    ) -> SysResult<Received> {
        if flags.contains(MessageFlags::OOB) {
            return err(EOPNOTSUPP);
        }
        self.common.take_error()?;
        let mut state = self.state.lock();
        let (groups, datagram) = state.inbox.front().or_errno(EAGAIN)?;
        let (length, fitting) = (datagram.len(), datagram.len().min(sink.free_space()));
        let copied = sink.put(&datagram[..fitting]);
        let count = if flags.contains(MessageFlags::TRUNC) { length } else { fitting };
        let mut received = Received { count, from: encode(0, *groups), ..Default::default() };
        received.flags.set(MessageFlags::TRUNC, fitting < length);
        received.ancillary.credentials =
            self.common.is_on(SO_PASSCRED).then_some(PeerCredentials { pid: 0, uid: 0, gid: 0 });
        if !flags.contains(MessageFlags::PEEK) {
            state.inbox.pop_front();
            let left = state.charge.bytes() - (length + DATAGRAM_COST) as u64;
            let _ = state.charge.resize(left);
        }
        if copied == Ok(fitting) { Ok(received) } else { err(EFAULT) }
    }

    fn shut_down(&self, _directions: Shutdown) -> SysResult<()> {
        err(EOPNOTSUPP)
    }

    fn local_address(&self) -> Address {
        let state = self.state.lock();
        encode(state.port, state.groups)
    }

    fn peer_address(&self) -> SysResult<Address> {
        Ok(encode(0, 0))
    }

    fn readiness(&self) -> Events {
        let input = if self.state.lock().inbox.is_empty() { Events::empty() } else { Events::READABLE };
        input | Events::WRITABLE | Events::WRBAND
    }

    fn option(&self, level: i32, name: u32, _room: usize) -> SysResult<OptionValue> {
        let state = self.state.lock();
        match (level, name) {
            (SOL_NETLINK, NETLINK_LIST_MEMBERSHIPS) => Ok(OptionValue::of(&state.groups)),
            (SOL_NETLINK, _) if SWITCHES.contains(&name) => {
                Ok(OptionValue::of(&(state.switches >> name & 1)))
            }
            _ => Err(unsupported("an option of netlink sockets", ENOPROTOOPT)),
        }
    }

    fn set_option(&self, task: &dyn VfsCaller, level: i32, name: u32, value: &[u8]) -> SysResult<()> {
        let number: u32 = parse(value).unwrap_or(0);
        match (level, name) {
            (SOL_NETLINK, NETLINK_ADD_MEMBERSHIP | NETLINK_DROP_MEMBERSHIP) => {
                // Nothing is ever sent to the groups past the first 32.
                let group = 1u32.checked_shl(number.checked_sub(1).or_errno(EINVAL)?).unwrap_or(0);
                self.take_port(task, 0)?;
                let groups = &mut self.state.lock().groups;
                *groups = if name == NETLINK_ADD_MEMBERSHIP { *groups | group } else { *groups & !group };
            }
            (SOL_NETLINK, _) if SWITCHES.contains(&name) => {
                let switches = &mut self.state.lock().switches;
                *switches = *switches & !(1 << name) | u32::from(number != 0) << name;
            }
            _ => return Err(unsupported("an option of netlink sockets", ENOPROTOOPT)),
        }
        Ok(())
    }

    fn ioctl(&self, _task: &dyn VfsCaller, _request: u32, _argument: UserAddr) -> SysResult<u64> {
        err(ENOTTY)
    }

    fn close(&self) {
        let port = self.state.lock().port;
        self.common.network.netlink.0.lock().remove(&(self.common.protocol, port));
    }
}

fn socket_of(file: &crate::vfs::File) -> SysResult<&NetlinkSocket> {
    (&*super::SocketFile::of(file)?.socket as &dyn std::any::Any).downcast_ref().or_errno(EINVAL)
}

pub fn check_file(file: &crate::vfs::File) -> SysResult<()> {
    socket_of(file).map(drop)
}

/// For mq_notify(3), with a file that has passed `check_file`.
pub fn send_from_kernel(file: &crate::vfs::File, datagram: &[u8]) {
    socket_of(file).into_iter().for_each(|socket| socket.deliver(0, vec![datagram.into()]));
}
