//! The records that TCP and UDP share: a socket's common part, and its binding to a port.

use super::ports::{Binding, EPHEMERAL_PORTS, Holder, Ports};
use super::{Domain, tcp::TcpSocket, udp::UdpSocket};
use crate::checkpoint::*;
use crate::net::checkpoint::SockRecord;
use crate::net::{Common, Socket};
use crate::prelude::*;
use abi::socket::{AF_INET, AF_INET6};
use gofer_protocol::net::protocol::BindAddress;
use std::net::SocketAddr;

/// Where the search for a free port goes on, counted from the first ephemeral one.
#[derive(Serialize, Deserialize)]
pub struct CursorsRecord {
    tcp: Option<u16>,
    udp: Option<u16>,
    ping: Option<u16>,
}

impl Domain {
    pub fn save(&self) -> CursorsRecord {
        let tcp = self.tcp.0.lock().cursor;
        let [udp, ping] = [&self.udp, &self.ping].map(|ports| ports.0.lock().cursor);
        CursorsRecord { tcp, udp, ping }
    }

    pub fn restore(&self, record: CursorsRecord) {
        let valid =
            |cursor: Option<u16>| cursor.filter(|cursor| usize::from(*cursor) < EPHEMERAL_PORTS.len());
        self.tcp.0.lock().cursor = valid(record.tcp);
        self.udp.0.lock().cursor = valid(record.udp);
        self.ping.0.lock().cursor = valid(record.ping);
    }
}

pub fn restore_socket(number: Ref, loader: &mut Loader) -> Result<Arc<dyn Socket>> {
    Ok(match loader.kind(number)? {
        TcpSocket::KIND => loader.object::<TcpSocket>(number)?,
        _ => loader.object::<UdpSocket>(number)?,
    })
}

/// Ports and connections hold it too, and can outlive the socket.
impl Save for Common {
    const KIND: &'static str = "inet_sock";
    type Record = SockRecord;

    fn save(self: &Arc<Self>, saver: &mut Saver) -> Result<Self::Record> {
        Ok(SockRecord::new(self, saver))
    }

    fn restore(record: Self::Record, loader: &mut Loader) -> Result<Arc<Self>> {
        record.restore(&[AF_INET, AF_INET6], loader).map(Arc::new)
    }
}

#[derive(Serialize, Deserialize)]
pub struct BindingRecord {
    /// The socket that bound it.
    pub sock: Ref,
    address: Text<SocketAddr>,
    /// The address is `::`, and takes IPv4 too.
    is_dual: bool,
    /// The guest chose the port.
    is_chosen: bool,
    /// It orders the sockets that share a port, and so decides which one a peer reaches.
    serial: u64,
}

impl BindingRecord {
    pub fn new<T>(binding: &Binding<T>, saver: &mut Saver) -> Result<Self> {
        let common = binding.change(|holders, index| holders[index].common.clone()).ok_or(EINVAL)?;
        Ok(Self {
            sock: saver.object(&common),
            address: Text(binding.bind_address.address),
            is_dual: binding.bind_address.is_dual,
            is_chosen: binding.is_chosen,
            serial: binding.serial,
        })
    }

    /// Conflicts are not looked for, since the options that let sockets share the port may have been changed since.
    pub fn restore<T>(self, ports: &Arc<Ports<T>>, common: Arc<Common>) -> Result<Binding<T>> {
        let Self { address: Text(address), is_dual, is_chosen, serial, .. } = self;
        let (bind_address, mut table) = (BindAddress { address, is_dual }, ports.0.lock());
        table.serial = table.serial.max(serial.min(i64::MAX as u64));
        let holders = table.holders.entry(address.port()).or_default();
        let place = holders.binary_search_by_key(&serial, |holder| holder.serial).err();
        let place = place.ok_or_else(|| damaged("a port is bound twice"))?;
        holders.insert(place, Holder { serial, bind_address, common, receiver: None, peer: None });
        Ok(Binding { ports: ports.clone(), serial, bind_address, is_chosen })
    }
}

impl<T> Binding<T> {
    pub(super) fn restore_receiver(&self, receiver: T) {
        self.change(|holders, index| holders[index].receiver = Some(receiver));
    }
}
