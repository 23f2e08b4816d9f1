//! The record of a Unix socket. Sockets lead to each other in any way, so each is first made empty.

use super::inbox::Message;
use super::names::{Key, MAX_NAME, Name};
use super::outside::HostStream;
use super::{Backlog, PeerCred, Phase, Rights, UnixSocket};
use crate::caller::ProcessKey;
use crate::checkpoint::*;
use crate::fd::ByteQueue;
use crate::net::checkpoint::{Held, SockRecord, hold};
use crate::prelude::*;
use crate::vfs::{PathRecord, VfsPath};
use abi::socket::{AF_UNIX, PeerCredentials, Shutdown};
use gofer_protocol::files::Peer;
use std::time::Duration;

#[derive(Serialize, Deserialize)]
pub struct SocketRecord {
    sock: SockRecord,
    /// `sun_path`, which starts with a NUL if it is abstract.
    name: Option<ByteBuf>,
    /// Others find it by its name. An accepted socket only shows its listener's.
    is_bound: bool,
    /// The file that it is bound to.
    path: Option<PathRecord>,
    state: StateRecord,
    /// `RCV_SHUTDOWN` and `SEND_SHUTDOWN`
    shutdown: u32,
    /// A process id and credentials.
    peercred: Option<(Pid, Ref)>,
    #[serde(default)]
    peer_serial: u64,
    messages: Vec<MessageRecord>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum StateRecord {
    Unconnected,
    Listening {
        backlog: u32,
        pending: Vec<Ref>,
    },
    Connected(Ref),
    /// It led to another sandbox, and comes back closed by its peer. `peeked` is still read first.
    Outside {
        uid: Uid,
        gid: Gid,
        peeked: ByteBuf,
    },
    Closed,
}

#[derive(Serialize, Deserialize)]
struct MessageRecord {
    sender: Ref,
    ucred: Wire<PeerCredentials>,
    #[serde(default)]
    serial: u64,
    /// What is unread.
    data: ByteBuf,
    /// How much has been read, and still counts against the sender's buffer.
    consumed: u32,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    rights: Vec<Ref>,
    /// By the wall clock.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    timestamp: Option<Duration>,
}

impl Save for UnixSocket {
    const KIND: &'static str = "unix_socket";
    type Record = SocketRecord;

    fn save(self: &Arc<Self>, saver: &mut Saver) -> Result<Self::Record> {
        let sock = SockRecord::new(&self.common, saver);
        let path =
            self.setup.lock().as_ref().map(|binding| binding.node.as_ref().map(|node| node.save(saver)));
        let state = self.state.lock();
        let bytes = state.inbox.bytes.to_vec();
        let mut rest = &bytes[..];
        let save_message = |message: &Message| MessageRecord {
            sender: saver.object(&message.sender),
            ucred: Wire(message.credentials),
            serial: message.serial,
            data: rest.split_off(..message.unread).unwrap_or_default().to_vec().into(),
            consumed: (message.length - message.unread) as u32,
            rights: message.rights.iter().flat_map(|it| &it.files).map(|file| saver.object(file)).collect(),
            timestamp: message.arrival,
        };
        Ok(SocketRecord {
            sock,
            messages: state.inbox.messages().iter().map(save_message).collect(),
            name: self.name.get().map(|name| match name {
                Name::Path(path) => path.to_vec().into(),
                Name::Abstract(name) => [&[0], &name[..]].concat().into(),
            }),
            is_bound: path.is_some(),
            path: path.flatten(),
            state: match &state.phase {
                Phase::Idle => StateRecord::Unconnected,
                Phase::Listening(Backlog { limit, sockets }) => StateRecord::Listening {
                    backlog: *limit as u32,
                    pending: sockets.iter().map(|socket| saver.object(socket)).collect(),
                },
                Phase::Connected(peer) => StateRecord::Connected(saver.object(peer)),
                Phase::Outside(stream) => {
                    let Peer { uid, gid } = stream.peer;
                    StateRecord::Outside { uid, gid, peeked: stream.held.to_vec().into() }
                }
                Phase::Closed => StateRecord::Closed,
            },
            shutdown: state.shut.bits(),
            peercred: state.peer_cred.as_ref().map(|PeerCred(key, who)| (key.pid, saver.object(who))),
            peer_serial: state.peer_cred.as_ref().map_or(0, |PeerCred(key, _)| key.serial),
        })
    }

    fn restore(record: Self::Record, loader: &mut Loader) -> Result<Arc<Self>> {
        let SocketRecord { sock, name, is_bound, path, state, shutdown, peercred, peer_serial, messages } =
            record;
        let socket = Self::with_common(sock.restore(&[AF_UNIX], loader)?);
        if let Some(name) = name {
            check(name.len() <= MAX_NAME, "a socket's name is too long")?;
            socket.name.get_or_init(|| match &name[..] {
                [0, name @ ..] => Name::Abstract(name.into()),
                path => Name::Path(path.into()),
            });
        }
        let peer_cred = peercred
            .map(|(pid, who)| {
                loader.object(who).map(|who| PeerCred(ProcessKey { pid, serial: peer_serial }, who))
            })
            .transpose()?;
        {
            let mut state = socket.state.lock();
            (state.shut, state.peer_cred) = (Shutdown::from_bits_truncate(shutdown), peer_cred);
        }
        let this = socket.clone();
        loader.later(move |loader| {
            if is_bound {
                this.restore_binding(path, loader)?;
            }
            messages.into_iter().try_for_each(|message| this.restore_message(message, loader))?;
            this.restore_phase(state, loader)?;
            loader.finally(move |loader| this.finish_restore(loader));
            Ok(())
        });
        Ok(socket)
    }
}

impl UnixSocket {
    fn restore_binding(&self, path: Option<PathRecord>, loader: &mut Loader) -> Result<()> {
        let node = path.map(|path| VfsPath::restore(path, loader)).transpose()?;
        let key = match (self.name.get(), &node) {
            (Some(Name::Abstract(name)), None) => Some(Key::Abstract(self.common.kind, name.clone())),
            (Some(Name::Path(_)), Some(node)) => Some(Key::Node(node.inode().id())),
            _ => None,
        };
        let binding = key.and_then(|key| self.domain().bind(self, key, node).ok());
        *self.setup.lock() = Some(binding.ok_or_else(|| damaged("a socket's name is not valid"))?);
        Ok(())
    }

    fn restore_message(&self, record: MessageRecord, loader: &mut Loader) -> Result<()> {
        let sender = loader.object::<Self>(record.sender)?;
        let files = record.rights.into_iter().map(|file| loader.object(file)).collect::<Result<Vec<_>>>()?;
        let rights = (!files.is_empty()).then(|| Rights::count(self.stack, files)).transpose();
        let (rights, unread) = (rights.map_err(|_| out_of_memory())?, record.data.len());
        let length = unread + record.consumed as usize;
        let inbox = &mut self.state.lock().inbox;
        inbox.append_bytes(&mut &record.data[..], unread).map_err(|_| out_of_memory())?;
        inbox.append(Message {
            sender,
            credentials: record.ucred.0,
            serial: record.serial,
            rights,
            arrival: record.timestamp,
            unread,
            length,
        });
        Ok(())
    }

    fn restore_phase(&self, record: StateRecord, loader: &mut Loader) -> Result<()> {
        let phase = match record {
            StateRecord::Unconnected => Phase::Idle,
            StateRecord::Listening { backlog, pending } => {
                let restore = |socket| {
                    let socket = loader.object::<Self>(socket)?;
                    hold(&socket.common, loader).map(|()| socket)
                };
                let sockets = pending.into_iter().map(restore).collect::<Result<_>>()?;
                Phase::Listening(Backlog { limit: backlog as usize, sockets })
            }
            StateRecord::Connected(peer) => Phase::Connected(loader.object(peer)?),
            StateRecord::Outside { uid, gid, peeked } => {
                let mut held = ByteQueue::new(&self.stack.budget);
                if !peeked.is_empty() && held.fill(&mut &peeked[..], usize::MAX) != Ok(peeked.len()) {
                    return Err(out_of_memory());
                }
                self.state.lock().shut = Shutdown::all();
                Phase::Outside(
                    HostStream { link: None, held, peer: Peer { uid, gid }, peer_name: None }.into(),
                )
            }
            StateRecord::Closed => Phase::Closed,
        };
        self.state.lock().phase = phase;
        Ok(())
    }

    fn finish_restore(&self, loader: &mut Loader) -> Result<()> {
        let pending = match &self.state.lock().phase {
            Phase::Listening(backlog) => backlog.sockets.clone(),
            _ => Default::default(),
        };
        let is_listening = |socket: &Arc<Self>| matches!(socket.state.lock().phase, Phase::Listening(_));
        check(!pending.iter().any(is_listening), "a listener waits to be accepted")?;
        // It was closed, or its file was in a cycle of messages that no task can read.
        if !loader.context.state::<Held>().0.contains(&self.common.id) {
            self.tear_down(true);
        }
        Ok(())
    }
}
