//! One client's connection: its frames, and the requests that wait for the Sentry.

use crate::supervisor::socket::ControlSocket;
use client::protocol::{
    Event, FEATURES, Greeting, MAX_FRAME, ProcessId, Request, RequestId, ServerFrame, VERSION,
};
use client::{Error, ErrorKind};
use rustix::event::PollFlags;
use serde::Serialize;
use serde_json::{Value, json};
use std::collections::VecDeque;
use std::os::fd::OwnedFd;

/// While this many frames wait for a client to read them, no more of its requests are read. With `MAX_PENDING` it stays
/// below what a `ControlSocket` queues, so no reply is lost.
const MAX_BACKLOG: usize = 256;

/// What a request waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Awaited {
    Spawn(ProcessId),
    Exit(ProcessId),
    ProcessList,
    Stats,
    Usage,
    /// The network gofer's filter with this number.
    Filter(u64),
    /// The freeze or thaw with this number.
    Freezer(u64),
    /// The end of the save that is running.
    Save,
    /// The result of the `Command::File`, `Held` or `Connect` with this number.
    File(u64),
}

/// A running process that a connection has started.
pub struct OwnProcess {
    pub id: ProcessId,
    pub is_detached: bool,
    pub wants_events: bool,
}

pub struct Connection {
    pub socket: ControlSocket,
    pub pending: Vec<(RequestId, Awaited)>,
    /// Requests that have not been begun, since they cannot run beside a save or it cannot run beside another.
    pub held: VecDeque<(Option<RequestId>, Request, Vec<OwnedFd>)>,
    pub processes: Vec<OwnProcess>,
    /// The sandbox is killed when this connection closes.
    pub owns_sandbox: bool,
}

impl Connection {
    /// Sends the greeting.
    pub fn new(socket: OwnedFd, name: &str) -> anyhow::Result<Self> {
        let socket = ControlSocket::accepting_descriptors(socket)?;
        let mut connection = Self {
            socket,
            pending: Vec::new(),
            held: VecDeque::new(),
            processes: Vec::new(),
            owns_sandbox: false,
        };
        let features = FEATURES.iter().map(|feature| feature.to_string()).collect();
        let greeting = Some(json!(Greeting { version: VERSION, features, name: name.into() }));
        connection.send(&ServerFrame { greeting, ..ServerFrame::default() });
        Ok(connection)
    }

    pub fn is_backlogged(&self) -> bool {
        self.socket.unsent() >= MAX_BACKLOG
    }

    /// What to poll for.
    pub fn interest(&self) -> PollFlags {
        if self.is_backlogged() { PollFlags::OUT } else { self.socket.interest() }
    }

    fn send(&mut self, frame: &ServerFrame) {
        let mut body = serde_json::to_vec(frame).unwrap_or_default();
        if body.len() > MAX_FRAME {
            let error = Some(Error::new(ErrorKind::Failed, "the reply is too long to send"));
            body = json!(ServerFrame { id: frame.id, error, ..ServerFrame::default() }).to_string().into();
        }
        // The queue cannot be full: see `MAX_BACKLOG`.
        let _ = self.socket.send_body(&body);
    }

    pub fn reply(&mut self, id: RequestId, reply: client::Result<Value>) {
        let (result, error) = reply.map_or_else(|error| (Value::Null, Some(error)), |result| (result, None));
        self.send(&ServerFrame { id: Some(id), result, error, ..ServerFrame::default() });
    }

    /// Replies to each request that waits for `awaited`.
    pub fn complete(&mut self, awaited: Awaited, reply: &client::Result<impl Serialize>) {
        let done: Vec<_> = self.pending.extract_if(.., |(_, it)| *it == awaited).collect();
        for (id, _) in done {
            self.reply(id, reply.as_ref().map(|result| json!(result)).map_err(Error::clone));
        }
    }

    /// A client that is not reading loses the event, so that a guest cannot fill the queue that replies need.
    pub fn notify(&mut self, event: &Event) {
        if self.socket.unsent() == 0 {
            self.send(&ServerFrame { event: Some(json!(event)), ..ServerFrame::default() });
        }
    }
}
