//! The records of TCP sockets. A connection that left the sandbox comes back reset.

use super::chunks::Chunks;
use super::listener::{Incoming, Listener};
use super::outside::{ConnectState, HostStream};
use super::pair::{End, Half, Stage, Urgent};
use super::{Connection, Phase, State, TcpSocket};
use crate::checkpoint::*;
use crate::net::device::HopsRecord;
use crate::net::inet::checkpoint::BindingRecord;
use crate::net::inet::ports::Binding;
use crate::net::{Common, Stack};
use crate::prelude::*;
use abi::socket::Shutdown;
use gofer_protocol::net::protocol::Request;
use std::collections::VecDeque;
use std::net::SocketAddr;

#[derive(Serialize, Deserialize)]
pub struct SocketRecord {
    sock: Ref,
    binding: Option<Ref>,
    state: StateRecord,
    /// connect(2) has yet to report how the connection went.
    is_connecting: bool,
    /// If nothing has answered its SYN: how often that has been sent again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    syn_retries: Option<u32>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum StateRecord {
    Unconnected,
    /// Each connection comes with the socket that accept(2) will give.
    Listening {
        backlog: u32,
        established: Vec<(Ref, ConnectionRecord)>,
        /// Those that the backlog has no room for yet.
        waiting: Vec<(Ref, ConnectionRecord)>,
    },
    Connected(ConnectionRecord),
}

#[derive(Serialize, Deserialize)]
struct ConnectionRecord {
    local: Text<SocketAddr>,
    peer: Text<SocketAddr>,
    stream: StreamRecord,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StreamRecord {
    Loopback {
        connection: Ref,
        is_server: bool,
    },
    /// It led outside. `peeked` had been taken from the host, and is still read first.
    Outside {
        stage: StageRecord,
        peeked: ByteBuf,
    },
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StageRecord {
    Opening,
    Open,
    Reset,
    Refused,
}

impl Half {
    pub(super) fn save_record(&self, saver: &mut Saver) -> StreamRecord {
        StreamRecord::Loopback { connection: saver.object(&self.ends), is_server: self.side == 1 }
    }
}

impl HostStream {
    pub(super) fn save_record(&self) -> StreamRecord {
        let state = self.state.lock();
        let stage = match state.link {
            ConnectState::Opening(_) => StageRecord::Opening,
            ConnectState::Open(_) => StageRecord::Open,
            ConnectState::Failed => StageRecord::Refused,
        };
        StreamRecord::Outside { stage, peeked: state.held.to_vec().into() }
    }
}

fn restore_chunks(stack: &Stack, bytes: &[u8]) -> Result<Chunks> {
    let mut chunks = Chunks::new(&stack.budget);
    (chunks.fill(&mut &*bytes, usize::MAX) == Ok(bytes.len())).then_some(chunks).ok_or_else(out_of_memory)
}

/// The guest's end of a connection whose peer has gone.
fn reset_connection(common: &Arc<Common>, stage: StageRecord, unread: &[u8]) -> Result<Arc<Half>> {
    let stack = common.network.stack;
    let [own, _] = Half::pair(stack, [common.clone(), common.clone()], Default::default());
    if matches!(stage, StageRecord::Opening | StageRecord::Open) {
        common.set_error(ECONNRESET);
    }
    let stage =
        if matches!(stage, StageRecord::Open | StageRecord::Reset) { Stage::Reset } else { Stage::Refused };
    let inbox = restore_chunks(stack, unread)?;
    let mut ends = own.ends.lock();
    ends.iter_mut().for_each(|end| (end.stage, end.shut) = (stage, Shutdown::all()));
    ends[0].inbox = inbox;
    drop(ends);
    Ok(own)
}

impl ConnectionRecord {
    fn new(connection: &Connection, saver: &mut Saver) -> Self {
        Self {
            local: Text(connection.local),
            peer: Text(connection.peer),
            stream: connection.stream.save(saver),
        }
    }

    fn restore(self, common: &Arc<Common>, loader: &mut Loader) -> Result<Connection> {
        let stream = match self.stream {
            StreamRecord::Loopback { connection, is_server } => {
                Arc::new(Half { ends: loader.object(connection)?, side: is_server.into() })
            }
            StreamRecord::Outside { stage, peeked } => reset_connection(common, stage, &peeked)?,
        };
        Ok(Connection { stream, local: self.local.0, peer: self.peer.0 })
    }
}

fn save_queue(queue: &VecDeque<Incoming>, saver: &mut Saver) -> Vec<(Ref, ConnectionRecord)> {
    queue.iter().map(|it| (saver.object(&it.common), ConnectionRecord::new(&it.connection, saver))).collect()
}

fn restore_queue(queue: Vec<(Ref, ConnectionRecord)>, loader: &mut Loader) -> Result<VecDeque<Incoming>> {
    let restore = |(sock, connection): (Ref, ConnectionRecord)| {
        let common = loader.object(sock)?;
        Ok(Incoming { connection: connection.restore(&common, loader)?, common })
    };
    queue.into_iter().map(restore).collect()
}

impl Save for TcpSocket {
    const KIND: &'static str = "tcp_socket";
    type Record = SocketRecord;

    fn save(self: &Arc<Self>, saver: &mut Saver) -> Result<Self::Record> {
        let state = self.state.read();
        Ok(SocketRecord {
            sock: saver.object(&self.common),
            binding: state.binding.as_ref().map(|binding| saver.object(binding)),
            state: match &state.phase {
                Phase::Idle => StateRecord::Unconnected,
                Phase::Listening(listener) => {
                    let backlog = listener.backlog.lock();
                    let [established, waiting] =
                        [&backlog.open, &backlog.waiting].map(|it| save_queue(it, saver));
                    StateRecord::Listening { backlog: backlog.limit as u32, established, waiting }
                }
                Phase::Connected(connection) => {
                    StateRecord::Connected(ConnectionRecord::new(connection, saver))
                }
            },
            is_connecting: state.has_unreported_connect,
            syn_retries: state.unanswered.as_ref().map(|unanswered| unanswered.retries),
        })
    }

    fn restore(record: Self::Record, loader: &mut Loader) -> Result<Arc<Self>> {
        let common = loader.object::<Common>(record.sock)?;
        let (stack, binding) =
            (common.network.stack, loader.optional::<Binding<Arc<Listener>>>(record.binding)?);
        let phase = match record.state {
            StateRecord::Unconnected => Phase::Idle,
            StateRecord::Listening { backlog, established, waiting } => {
                let binding = binding.as_ref().ok_or_else(|| damaged("a listener has no port"))?;
                let listener = Listener::new(stack, &common, backlog as usize);
                let queues = (restore_queue(established, loader)?, restore_queue(waiting, loader)?);
                {
                    let backlog = &mut *listener.backlog.lock();
                    (backlog.open, backlog.waiting) = queues;
                }
                binding.restore_receiver(listener.clone());
                let (network, bind_address) = (common.network.clone(), binding.bind_address);
                loader.before_thaw(move || {
                    network.start_accepting_inbound();
                    if let Some(Err(error)) =
                        network.gofer_in_container_netns().map(|it| it.ask(Request::Listen(bind_address)))
                    {
                        log::warn!(
                            "{} is reached only from inside the sandbox: {error}",
                            bind_address.address
                        );
                    }
                });
                Phase::Listening(listener)
            }
            StateRecord::Connected(connection) => Phase::Connected(connection.restore(&common, loader)?),
        };
        let state = State { phase, binding, has_unreported_connect: record.is_connecting, unanswered: None };
        let socket = Self::new(stack, common, state);
        if let Some((retries, socket)) = record.syn_retries.zip(Some(socket.clone())) {
            loader.when_clocks_start(move |_, _| {
                socket.state.write().unanswered = Some(socket.await_answer(retries))
            });
        }
        Ok(socket)
    }
}

/// A listener shares it with the sockets that it has accepted.
impl Save for Binding<Arc<Listener>> {
    const KIND: &'static str = "tcp_binding";
    type Record = BindingRecord;

    fn save(self: &Arc<Self>, saver: &mut Saver) -> Result<Self::Record> {
        BindingRecord::new(self, saver)
    }

    fn restore(record: Self::Record, loader: &mut Loader) -> Result<Arc<Self>> {
        let common = loader.object::<Common>(record.sock)?;
        record.restore(&common.network.inet.tcp, common.clone()).map(Arc::new)
    }
}

#[derive(Serialize, Deserialize)]
pub struct PairRecord {
    client: EndRecord,
    server: EndRecord,
}

#[derive(Serialize, Deserialize)]
struct EndRecord {
    sock: Ref,
    stage: StageRecord,
    unread: ByteBuf,
    /// The offset of the urgent byte in `unread`, and whether it has been read.
    urgent: Option<(u64, bool)>,
    /// `RCV_SHUTDOWN` and `SEND_SHUTDOWN`
    shutdown: u32,
    has_received_fin: bool,
    /// `SOCK_NOSPACE`
    nospace: bool,
    #[serde(default)]
    hops: HopsRecord,
}

impl EndRecord {
    fn new(end: &End, saver: &mut Saver) -> Self {
        Self {
            sock: saver.object(&end.common),
            stage: match end.stage {
                Stage::Opening => StageRecord::Opening,
                Stage::Open => StageRecord::Open,
                Stage::Reset => StageRecord::Reset,
                Stage::Refused => StageRecord::Refused,
            },
            unread: end.inbox.to_vec().into(),
            urgent: end.urgent.map(|urgent| (urgent.offset as u64, urgent.is_read)),
            shutdown: end.shut.bits(),
            has_received_fin: end.has_received_fin,
            nospace: end.awaits_write_space,
            hops: HopsRecord::new(&end.hops, saver),
        }
    }

    fn restore(self, loader: &mut Loader) -> Result<End> {
        let urgent = self.urgent.map(|(offset, is_read)| Urgent { offset: offset as usize, is_read });
        check(urgent.is_none_or(|it| it.offset < self.unread.len()), "a socket's urgent mark is not valid")?;
        Ok(End {
            common: loader.object(self.sock)?,
            hops: self.hops.restore(loader)?,
            inbox: restore_chunks(loader.context.get(), &self.unread)?,
            urgent,
            corked: None,
            stage: match self.stage {
                StageRecord::Opening => Stage::Opening,
                StageRecord::Open => Stage::Open,
                StageRecord::Reset => Stage::Reset,
                StageRecord::Refused => Stage::Refused,
            },
            shut: Shutdown::from_bits_truncate(self.shutdown),
            has_received_fin: self.has_received_fin,
            awaits_write_space: self.nospace,
        })
    }
}

impl Save for Mutex<[End; 2]> {
    const KIND: &'static str = "tcp_connection";
    type Record = PairRecord;

    fn save(self: &Arc<Self>, saver: &mut Saver) -> Result<Self::Record> {
        let [client, server] = self.lock().each_ref().map(|end| EndRecord::new(end, saver));
        Ok(PairRecord { client, server })
    }

    fn restore(record: Self::Record, loader: &mut Loader) -> Result<Arc<Self>> {
        Ok(Half::join([record.client.restore(loader)?, record.server.restore(loader)?]))
    }
}
