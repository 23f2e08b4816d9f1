//! The record of a UDP, ping or raw ICMP socket. Datagrams that were still outside the sandbox are lost.

use super::inbox::{Datagram, Inbox, OVERHEAD, PacketInfo};
use super::multicast::{MAX_MEMBERSHIPS, Membership, Multicast};
use super::{Connection, State, UdpSocket};
use crate::checkpoint::*;
use crate::net::inet::checkpoint::BindingRecord;
use crate::net::{Common, Stack};
use crate::prelude::*;
use abi::socket::Shutdown;
use gofer_protocol::net::protocol::Transport;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

#[derive(Serialize, Deserialize)]
pub struct SocketRecord {
    sock: Ref,
    binding: Option<BindingRecord>,
    connection: Option<ConnectionRecord>,
    /// Its receive queue, and then its error queue.
    datagrams: Vec<DatagramRecord>,
    /// A datagram that is being sent in parts.
    corked: Option<DatagramRecord>,
    /// `RCV_SHUTDOWN` and `SEND_SHUTDOWN`
    shutdown: u32,
    /// Each group, with the index of its interface.
    memberships: Vec<(Text<IpAddr>, u32)>,
    /// For IPv4 and for IPv6.
    multicast_ifindex: [u32; 2],
    multicast_source: Option<Text<Ipv4Addr>>,
    echo_identifier: u16,
}

#[derive(Serialize, Deserialize)]
struct ConnectionRecord {
    source: Text<IpAddr>,
    ifindex: u32,
    peer: Text<SocketAddr>,
}

#[derive(Serialize, Deserialize)]
struct DatagramRecord {
    from: Text<SocketAddr>,
    to: Text<SocketAddr>,
    ifindex: u32,
    /// The hop limit and the traffic class.
    marks: Option<(i32, i32)>,
    data: ByteBuf,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    error: Option<i32>,
    /// By the wall clock.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    timestamp: Option<Duration>,
}

impl DatagramRecord {
    fn new(PacketInfo { from, to, link, marks }: PacketInfo, bytes: &[u8]) -> Self {
        let data = bytes.to_vec().into();
        Self { from: Text(from), to: Text(to), ifindex: link, marks, data, error: None, timestamp: None }
    }

    fn restore(self) -> (PacketInfo, Vec<u8>) {
        (
            PacketInfo { from: self.from.0, to: self.to.0, link: self.ifindex, marks: self.marks },
            self.data.into_vec(),
        )
    }
}

fn restore_inbox(stack: &Stack, datagrams: Vec<DatagramRecord>) -> Result<Inbox> {
    let mut inbox = Inbox::default();
    for record in datagrams {
        let (error, arrival) = (record.error.map(Errno::from_raw), record.timestamp);
        let (packet_info, bytes) = record.restore();
        let _charge = stack.budget.charge((bytes.len() + OVERHEAD) as u64).ok_or_else(out_of_memory)?;
        inbox.append(Datagram { packet_info, bytes, error, arrival, _charge });
    }
    Ok(inbox)
}

impl Save for UdpSocket {
    const KIND: &'static str = "udp_socket";
    type Record = SocketRecord;

    fn save(self: &Arc<Self>, saver: &mut Saver) -> Result<Self::Record> {
        let state = self.state.lock();
        let save_datagram = |it: &Datagram| DatagramRecord {
            error: it.error.map(Errno::raw),
            timestamp: it.arrival,
            ..DatagramRecord::new(it.packet_info, &it.bytes)
        };
        Ok(SocketRecord {
            sock: saver.object(&self.common),
            binding: state.binding.as_ref().map(|binding| BindingRecord::new(binding, saver)).transpose()?,
            connection: state.connection.map(|it| ConnectionRecord {
                source: Text(it.source),
                ifindex: it.link,
                peer: Text(it.peer),
            }),
            datagrams: state.inbox.datagrams.iter().chain(&state.inbox.errors).map(save_datagram).collect(),
            corked: state
                .corked
                .as_ref()
                .map(|(packet_info, bytes)| DatagramRecord::new(*packet_info, bytes)),
            shutdown: state.shut.bits(),
            memberships: state
                .multicast
                .memberships
                .iter()
                .map(|it| (Text(it.channel.0), it.channel.1))
                .collect(),
            multicast_ifindex: state.multicast.links,
            multicast_source: state.multicast.source.map(Text),
            echo_identifier: state.echo_identifier,
        })
    }

    fn restore(record: Self::Record, loader: &mut Loader) -> Result<Arc<Self>> {
        let is_valid = record.memberships.len() <= MAX_MEMBERSHIPS.iter().sum()
            && record.corked.as_ref().is_none_or(|it| it.data.len() <= u16::MAX.into());
        check(is_valid, "a UDP socket is not valid")?;
        let common = loader.object::<Common>(record.sock)?;
        let socket = Self::with_common(common.clone());
        let connection =
            record.connection.map(|it| Connection { source: it.source.0, link: it.ifindex, peer: it.peer.0 });
        let binding = record.binding.map(|it| it.restore(socket.ports(), common.clone())).transpose()?;
        if let Some(binding) = &binding {
            binding.restore_receiver(socket.this.clone());
            binding.set_peer(connection.map(|connection| connection.peer));
        }
        if let Some(binding) =
            binding.as_ref().filter(|it| it.is_chosen && socket.transport == Transport::Udp)
        {
            let (socket, common, bind_address) = (socket.clone(), common.clone(), binding.bind_address);
            loader.before_thaw(move || {
                // If the port is taken outside, it is reached only from inside.
                let channel = common
                    .network
                    .gofer_in_container_netns()
                    .map(|_| socket.open_channel(&common.network, Some(bind_address)));
                socket.state.lock().outside = channel.and_then(|channel| channel.ok());
            });
        }
        let join = |(Text(group), link)| Membership::new(common.network.clone(), (group, link));
        let state = State {
            binding,
            connection,
            inbox: restore_inbox(socket.stack, record.datagrams)?,
            shut: Shutdown::from_bits_truncate(record.shutdown),
            corked: record.corked.map(DatagramRecord::restore),
            multicast: Multicast {
                memberships: record.memberships.into_iter().map(join).collect(),
                links: record.multicast_ifindex,
                source: record.multicast_source.map(|Text(source)| source),
            },
            echo_identifier: record.echo_identifier,
            ..State::default()
        };
        *socket.state.lock() = state;
        Ok(socket)
    }
}
