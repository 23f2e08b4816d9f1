//! The records of network namespaces, and of what sockets of all families have.

use super::device::{DevicesRecord, LoopbackRecord};
use super::inet::{self, CursorsRecord};
use super::netfilter::NetfilterRecord;
use super::netlink::NetlinkSocket;
use super::options::{MIN_RECEIVE_BUFFER, MIN_SEND_BUFFER, Options, TimeUnit};
use super::unix::UnixSocket;
use super::{Common, NetNamespace, Socket, SocketFile};
use crate::auth::{NamespaceKind, NsRecord};
use crate::base::ObjectId;
use crate::checkpoint::*;
use crate::prelude::*;
use crate::vfs::{FileOps, Restorer, VfsPath};
use abi::file::OpenFlags;
use abi::socket::SocketKind;
use gofer_protocol::net::dns;
use hashbrown::HashSet;
use std::net::IpAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

const SOCKET_FILE: &str = "socket_file";
/// More than there are options of other levels.
const MAX_SETTINGS: usize = 128;

#[derive(Serialize, Deserialize)]
pub struct NamespaceRecord {
    ns: NsRecord,
    loopback: LoopbackRecord,
    #[serde(default)]
    devices: DevicesRecord,
    #[serde(default)]
    netfilter: NetfilterRecord,
    #[serde(default)]
    mib: Vec<u64>,
    #[serde(default)]
    ping_group_range: Option<[Gid; 2]>,
    somaxconn: u32,
    ip_unprivileged_port_start: u16,
    /// The last name that a Unix socket was bound to automatically.
    last_autobind: u32,
    port_cursors: CursorsRecord,
    /// The addresses that the gofer has given for names. The next gofer does not trust them.
    resolved: Vec<(Text<IpAddr>, String)>,
}

impl Save for NetNamespace {
    const KIND: &'static str = "net_namespace";
    type Record = NamespaceRecord;

    fn save(self: &Arc<Self>, saver: &mut Saver) -> Result<Self::Record> {
        let all = self.stack.devices.read();
        let (loopback, devices) =
            (LoopbackRecord::new(all.of(self.id))?, DevicesRecord::new(&all, self, saver));
        drop(all);
        let last_autobind = self.abstract_names.lock().next_automatic;
        // It fails only if the gofer has been cut off, and then no address works.
        let resolved = self.gofer().and_then(|gofer| gofer.list_resolved().ok()).unwrap_or_default();
        Ok(NamespaceRecord {
            ns: NsRecord::new(&self.ns, saver),
            loopback,
            devices,
            netfilter: NetfilterRecord::new(self, saver),
            mib: self.mib.save(),
            ping_group_range: Some(*self.ping_groups.lock()),
            somaxconn: self.max_backlog.load(Relaxed) as u32,
            ip_unprivileged_port_start: self.first_open_port.load(Relaxed),
            last_autobind,
            port_cursors: self.inet.save(),
            resolved: resolved.into_iter().map(|(address, name)| (Text(address), name)).collect(),
        })
    }

    fn restore(record: Self::Record, loader: &mut Loader) -> Result<Arc<Self>> {
        let network = match record.ns.is_initial(NamespaceKind::Network) {
            true => loader.context.get::<Arc<Self>>(),
            false => Self::fresh(loader.context.get(), record.ns.restore(loader)?),
        };
        let loopback = record.loopback.restore(network.stack.devices.write().of_mut(network.id));
        loopback.map_err(|_| damaged("a loopback interface is not valid"))?;
        record.devices.restore(&network, loader)?;
        record.netfilter.restore(&network, loader)?;
        network.mib.restore(&record.mib);
        record.ping_group_range.inspect(|range| *network.ping_groups.lock() = *range);
        network.max_backlog.store(record.somaxconn as usize, Relaxed);
        network.first_open_port.store(record.ip_unprivileged_port_start, Relaxed);
        network.abstract_names.lock().next_automatic = record.last_autobind.min(u32::MAX - 1);
        network.inet.restore(record.port_cursors);
        if let Some(gofer) = network.gofer() {
            let valid = |(Text(address), name): (_, String)| Some((address, dns::normal_name(&name)?));
            let resolved = Vec::from_iter(record.resolved.into_iter().filter_map(valid));
            gofer
                .restore_resolved(&resolved)
                .map_err(|error| Error(format!("the network gofer has failed: {error}")))?;
        }
        Ok(network)
    }
}

#[derive(Serialize, Deserialize)]
pub struct SockRecord {
    net_namespace: Ref,
    family: u16,
    r#type: u32,
    protocol: i32,
    uid: Uid,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    landlock_domain: Option<Ref>,
    /// `None` until it is accepted.
    ino: Option<u64>,
    error: Option<i32>,
    /// A bit for each `SOL_SOCKET` option that is on, by its number.
    switches: u64,
    sndbuf: u32,
    rcvbuf: u32,
    rcvlowat: u32,
    sndtimeo: Option<Duration>,
    rcvtimeo: Option<Duration>,
    timestamp: bool,
    timestampns: bool,
    linger: [i32; 2],
    priority: i32,
    mark: i32,
    /// The options of other levels that have been set: level, name and value.
    options: Vec<(i32, u32, i32)>,
}

impl SockRecord {
    pub fn new(common: &Common, saver: &mut Saver) -> Self {
        let options = common.options.lock().clone();
        Self {
            net_namespace: saver.object(&common.network),
            family: common.family,
            r#type: common.kind as u32,
            protocol: common.protocol,
            uid: common.owner,
            landlock_domain: common.security.clone().map(|it| it.save(saver)),
            ino: common.inode_number.get().copied(),
            error: common.error.lock().map(Errno::raw),
            switches: options.switches,
            sndbuf: options.send_buffer as u32,
            rcvbuf: options.receive_buffer as u32,
            rcvlowat: options.low_water as u32,
            sndtimeo: options.send_timeout,
            rcvtimeo: options.receive_timeout,
            timestamp: options.timestamps == Some(TimeUnit::Micros),
            timestampns: options.timestamps == Some(TimeUnit::Nanos),
            linger: options.linger,
            priority: options.priority,
            mark: options.mark,
            options: options.settings.iter().map(|&((level, name), value)| (level, name, value)).collect(),
        }
    }

    pub fn restore(self, families: &[u16], loader: &mut Loader) -> Result<Common> {
        let is_valid = families.contains(&self.family) && self.options.len() <= MAX_SETTINGS;
        let kind = SocketKind::from_number(self.r#type).filter(|_| is_valid);
        let kind = kind.ok_or_else(|| damaged("a socket's type is not valid"))?;
        let common =
            Common::within(loader.object(self.net_namespace)?, self.uid, (self.family, kind, self.protocol));
        let mut common = common.map_err(|_| out_of_memory())?;
        *common.options.get_mut() = Options {
            switches: self.switches,
            send_buffer: MIN_SEND_BUFFER.max(self.sndbuf as usize),
            receive_buffer: MIN_RECEIVE_BUFFER.max(self.rcvbuf as usize),
            low_water: self.rcvlowat.max(1) as usize,
            send_timeout: self.sndtimeo,
            receive_timeout: self.rcvtimeo,
            timestamps: self
                .timestamp
                .then_some(TimeUnit::Micros)
                .or(self.timestampns.then_some(TimeUnit::Nanos)),
            linger: self.linger,
            priority: self.priority,
            mark: self.mark,
            settings: self.options.into_iter().map(|(level, name, value)| ((level, name), value)).collect(),
        };
        common.security = crate::auth::RestoreSecurity::optional(self.landlock_domain, loader)?;
        *common.error.get_mut() = self.error.map(Errno::from_raw);
        common.inode_number = self.ino.map(Into::into).unwrap_or_default();
        Ok(common)
    }
}

/// In the context of a `Loader`: the sockets that a file or a listener holds, and so will close.
#[derive(Default)]
pub struct Held(pub HashSet<ObjectId>);

pub fn hold(common: &Common, loader: &mut Loader) -> Result<()> {
    check(loader.context.state::<Held>().0.insert(common.id), "a socket has two owners")
}

#[derive(Serialize, Deserialize)]
struct FileRecord {
    socket: Ref,
}

impl SocketFile {
    pub(super) fn save_record(&self, saver: &mut Saver) -> Result<Ref> {
        let socket = self.socket.clone().save(saver);
        saver.record(SOCKET_FILE, &FileRecord { socket })
    }
}

pub struct NetRestorer;

impl Restorer for NetRestorer {
    fn file_ops(
        &self,
        number: Ref,
        _: (&VfsPath, OpenFlags),
        loader: &mut Loader,
    ) -> Result<Option<Box<dyn FileOps>>> {
        if loader.kind(number)? != SOCKET_FILE {
            return Ok(None);
        }
        let FileRecord { socket } = loader.record(number, SOCKET_FILE)?;
        let socket: Arc<dyn Socket> = match loader.kind(socket)? {
            UnixSocket::KIND => loader.object::<UnixSocket>(socket)?,
            NetlinkSocket::KIND => loader.object::<NetlinkSocket>(socket)?,
            _ => inet::restore_socket(socket, loader)?,
        };
        hold(socket.common(), loader)?;
        Ok(Some(Box::new(SocketFile::new(socket))))
    }
}
