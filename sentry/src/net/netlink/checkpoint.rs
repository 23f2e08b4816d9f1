//! The record of a netlink socket.

use super::{DATAGRAM_COST, NetlinkSocket, State};
use crate::checkpoint::*;
use crate::net::checkpoint::SockRecord;
use crate::prelude::*;
use abi::socket::AF_NETLINK;

#[derive(Serialize, Deserialize)]
pub struct SocketRecord {
    sock: SockRecord,
    #[serde(default)]
    opener: Option<Ref>,
    /// 0 until it is bound.
    port: u32,
    groups: u32,
    /// A bit for each `SOL_NETLINK` option that is on, by its number.
    switches: u32,
    /// Each with the groups that it was sent to.
    datagrams: Vec<(u32, ByteBuf)>,
}

impl Save for NetlinkSocket {
    const KIND: &'static str = "netlink_socket";
    type Record = SocketRecord;

    fn save(self: &Arc<Self>, saver: &mut Saver) -> Result<Self::Record> {
        let sock = SockRecord::new(&self.common, saver);
        let State { port, groups, switches, ref inbox, .. } = *self.state.lock();
        let datagrams = inbox.iter().map(|(groups, bytes)| (*groups, bytes.clone().into())).collect();
        let opener = self.opener.as_ref().map(|opener| saver.object(opener));
        Ok(SocketRecord { sock, opener, port, groups, switches, datagrams })
    }

    fn restore(record: Self::Record, loader: &mut Loader) -> Result<Arc<Self>> {
        let SocketRecord { sock, opener, port, groups, switches, datagrams } = record;
        let common = sock.restore(&[AF_NETLINK], loader)?;
        let cost: usize = datagrams.iter().map(|(_, bytes)| bytes.len() + DATAGRAM_COST).sum();
        let charge = common.network.stack.budget.charge(cost as u64).ok_or_else(out_of_memory)?;
        let inbox = datagrams.into_iter().map(|(groups, bytes)| (groups, bytes.into_vec())).collect();
        let socket = Self::with_state(
            common,
            loader.optional(opener)?,
            State { port, groups, switches, inbox, charge },
        );
        if port != 0 {
            let other = socket
                .common
                .network
                .netlink
                .0
                .lock()
                .insert((socket.common.protocol, port), socket.this.clone());
            check(other.is_none(), "two netlink sockets have one port")?;
        }
        Ok(socket)
    }
}
