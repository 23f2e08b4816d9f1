//! Framing, and the matching of replies to requests.
//!
//! No thread is started, so a caller may still fork. Of the threads that wait for replies, one reads the socket and
//! files the replies of the others.

use crate::error::{Error, ErrorKind, Result};
use crate::protocol::{
    ClientFrame, Event, Greeting, MAX_DESCRIPTORS, MAX_FRAME, Request, RequestId, ServerFrame, VERSION,
};
use rustix::event::{PollFd, PollFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;
use std::collections::{HashMap, VecDeque};
use std::io::{IoSlice, Read};
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

const HEADER: usize = 4;
const READ_SIZE: usize = 64 << 10;
/// Older events are dropped if the caller does not take them.
const MAX_EVENTS: usize = 4096;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn malformed(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Failed, format!("a malformed message came: {cause}"))
}

fn encode(message: &impl Serialize, descriptors: usize) -> Result<Vec<u8>> {
    let invalid = |message: String| Error::new(ErrorKind::InvalidRequest, message);
    let mut frame = vec![0; HEADER];
    serde_json::to_writer(&mut frame, message).map_err(|error| invalid(error.to_string()))?;
    let length = frame.len() - HEADER;
    if length > MAX_FRAME {
        return Err(invalid(format!("a request may have at most {} MiB", MAX_FRAME >> 20)));
    }
    if descriptors > MAX_DESCRIPTORS {
        return Err(invalid(format!("a request may have at most {MAX_DESCRIPTORS} descriptors")));
    }
    frame[..HEADER].copy_from_slice(&(length as u32).to_le_bytes());
    Ok(frame)
}

fn body_length(header: [u8; HEADER]) -> Result<usize> {
    Some(u32::from_le_bytes(header) as usize)
        .filter(|length| *length <= MAX_FRAME)
        .ok_or_else(|| malformed("it is too long"))
}

fn write(socket: &UnixStream, mut frame: &[u8], mut fds: &[BorrowedFd<'_>]) -> Result<()> {
    while !frame.is_empty() {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !fds.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(fds));
        }
        let send = || rustix::net::sendmsg(socket, &[IoSlice::new(frame)], &mut control, SendFlags::NOSIGNAL);
        match retry_on_intr(send) {
            Ok(count) => (frame, fds) = (&frame[count..], &[]),
            Err(Errno::PIPE | Errno::CONNRESET) => return Err(Error::not_running()),
            Err(Errno::AGAIN) => return Err(Error::timed_out()),
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

/// Sends one frame on a blocking socket that has no `Client` yet.
pub fn send_frame(socket: &UnixStream, message: &impl Serialize) -> Result<()> {
    write(socket, &encode(message, 0)?, &[])
}

/// Waits for one frame on a blocking socket that has no `Client` yet, and reads nothing beyond it.
pub fn receive_frame<T: DeserializeOwned>(mut socket: &UnixStream) -> Result<T> {
    let mut read = |bytes: &mut [u8]| {
        socket.read_exact(bytes).map_err(|error| match error.kind() {
            std::io::ErrorKind::WouldBlock => Error::timed_out(),
            std::io::ErrorKind::UnexpectedEof | std::io::ErrorKind::ConnectionReset => Error::not_running(),
            _ => error.into(),
        })
    };
    let mut header = [0; HEADER];
    read(&mut header)?;
    let mut body = vec![0; body_length(header)?];
    read(&mut body)?;
    serde_json::from_slice(&body).map_err(malformed)
}

pub(crate) struct Connection {
    socket: UnixStream,
    pub greeting: Greeting,
    /// Keeps frames whole.
    sending: Mutex<()>,
    state: Mutex<State>,
    /// Notified each time that the reading thread has filed what it read.
    filed: Condvar,
}

#[derive(Default)]
struct State {
    last_id: RequestId,
    /// An entry for each `Pending`, which is `None` until its reply has come.
    replies: HashMap<RequestId, Option<Result<Value>>>,
    events: VecDeque<Event>,
    /// The start of the next frame.
    partial: Vec<u8>,
    is_being_read: bool,
    /// Why nothing more will come.
    closed: Option<Error>,
}

impl State {
    fn file_frames(&mut self) -> Result<()> {
        let mut rest = &self.partial[..];
        while let Some((header, after)) = rest.split_first_chunk()
            && let Some((body, after)) = after.split_at_checked(body_length(*header)?)
        {
            let ServerFrame { event, id, result, error, .. } =
                serde_json::from_slice(body).map_err(malformed)?;
            if let Some(slot) = id.and_then(|id| self.replies.get_mut(&id)) {
                *slot = Some(error.map_or(Ok(result), Err));
            }
            // An event that cannot be read is one that a later release has added.
            self.events.extend(event.and_then(|event| serde_json::from_value(event).ok()));
            self.events.drain(..self.events.len().saturating_sub(MAX_EVENTS));
            rest = after;
        }
        self.partial.drain(..self.partial.len() - rest.len());
        Ok(())
    }
}

impl Connection {
    /// Waits for the greeting. `timeout` also bounds each later send.
    pub fn new(socket: UnixStream, timeout: Duration) -> Result<Arc<Self>> {
        socket.set_read_timeout(Some(timeout))?;
        socket.set_write_timeout(Some(timeout))?;
        let ServerFrame { greeting, error, .. } = receive_frame(&socket)?;
        let greeting = greeting.ok_or_else(|| error.unwrap_or_else(|| malformed("it is not a greeting")))?;
        let version = &greeting["version"];
        if *version != VERSION {
            return Err(incompatible(&format!("it speaks version {version} of the protocol, not {VERSION}")));
        }
        let greeting = serde_json::from_value(greeting).map_err(malformed)?;
        Ok(Arc::new(Self {
            socket,
            greeting,
            sending: Mutex::new(()),
            state: Mutex::default(),
            filed: Condvar::new(),
        }))
    }

    /// Reserves an id for a request that is about to be sent.
    pub fn expect<T>(self: &Arc<Self>) -> Pending<T> {
        let mut state = lock(&self.state);
        state.last_id += 1;
        let id = state.last_id;
        state.replies.insert(id, None);
        Pending { connection: self.clone(), id, result: PhantomData }
    }

    pub fn send(&self, id: Option<RequestId>, request: &Request, fds: &[BorrowedFd<'_>]) -> Result<()> {
        let frame = encode(&ClientFrame { id, request }, fds.len())?;
        let _sending = lock(&self.sending);
        // After a part of a frame, the supervisor could not make sense of another.
        write(&self.socket, &frame, fds).inspect_err(|_| _ = self.socket.shutdown(std::net::Shutdown::Write))
    }

    pub fn take_events(&self) -> Vec<Event> {
        lock(&self.state).events.drain(..).collect()
    }

    /// Returns the bytes that have come, which are none if the time ran out.
    fn read(&self, timeout: Option<Duration>) -> Result<Vec<u8>> {
        let timeout = timeout.and_then(|timeout| timeout.try_into().ok());
        match rustix::event::poll(&mut [PollFd::new(&self.socket, PollFlags::IN)], timeout.as_ref()) {
            Ok(0) | Err(Errno::INTR) => return Ok(Vec::new()),
            ready => ready?,
        };
        let mut bytes = Vec::with_capacity(READ_SIZE);
        match rustix::net::recv(&self.socket, rustix::buffer::spare_capacity(&mut bytes), RecvFlags::DONTWAIT)
        {
            Ok((0, _)) | Err(Errno::CONNRESET) => Err(Error::not_running()),
            Ok(_) | Err(Errno::AGAIN | Errno::INTR) => Ok(bytes),
            Err(error) => Err(error.into()),
        }
    }

    fn reply(&self, id: RequestId, timeout: Option<Duration>) -> Result<Option<Value>> {
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let (mut state, mut is_late) = (lock(&self.state), false);
        loop {
            if let Some(Some(reply)) = state.replies.get(&id) {
                return reply.clone().map(Some);
            }
            if let Some(error) = &state.closed {
                return Err(error.clone());
            }
            if is_late {
                return Ok(None);
            }
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            is_late = left == Some(Duration::ZERO);
            if state.is_being_read {
                state = match left {
                    Some(left) => {
                        self.filed.wait_timeout(state, left).unwrap_or_else(PoisonError::into_inner).0
                    }
                    None => self.filed.wait(state).unwrap_or_else(PoisonError::into_inner),
                };
                continue;
            }
            state.is_being_read = true;
            drop(state);
            let bytes = self.read(left);
            state = lock(&self.state);
            state.is_being_read = false;
            state.closed =
                bytes.map(|bytes| state.partial.extend(bytes)).and_then(|()| state.file_frames()).err();
            self.filed.notify_all();
        }
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

pub(crate) fn incompatible(cause: &str) -> Error {
    let message = format!(
        "another release of cloison started this sandbox, and {cause}: only list, state, kill and delete can reach it"
    );
    Error::new(ErrorKind::Incompatible, message)
}

/// The reply to a request that has been sent. Dropping it gives the reply up.
pub struct Pending<T> {
    connection: Arc<Connection>,
    pub(crate) id: RequestId,
    result: PhantomData<fn() -> T>,
}

impl<T: DeserializeOwned> Pending<T> {
    /// Returns `None` if the reply has not come within `timeout`. With no timeout, it waits for as long as it takes.
    pub fn wait(&self, timeout: Option<Duration>) -> Result<Option<T>> {
        let reply = self.connection.reply(self.id, timeout)?;
        reply.map(|value| serde_json::from_value(value).map_err(malformed)).transpose()
    }

    /// The same, but a reply that is late is an error.
    pub(crate) fn finish(&self, timeout: Option<Duration>) -> Result<T> {
        self.wait(timeout)?.ok_or_else(Error::timed_out)
    }
}

impl<T> Drop for Pending<T> {
    fn drop(&mut self) {
        let reply = lock(&self.connection.state).replies.remove(&self.id);
        if reply.flatten().is_none() {
            // If this fails, the connection has ended, and the supervisor has forgotten the request anyway.
            let _ = self.connection.send(None, &Request::Cancel { id: self.id }, &[]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    const TIMEOUT: Duration = Duration::from_secs(60);

    fn greet(greeting: Value) -> (Result<Arc<Connection>>, UnixStream) {
        let (client, server) = UnixStream::pair().unwrap();
        send_frame(&server, &json!({"greeting": greeting})).unwrap();
        (Connection::new(client, TIMEOUT), server)
    }

    #[test]
    fn another_version_is_refused_whatever_else_its_greeting_has() {
        let error = greet(json!({"version": 2, "features": {}})).0.err().unwrap();
        assert_eq!(error.kind, ErrorKind::Incompatible);
        assert!(error.message.contains("version 2"), "{error}");
    }

    #[test]
    fn replies_come_in_any_order_and_additions_are_ignored() {
        let (connection, server) =
            greet(json!({"version": VERSION, "features": [], "name": "box", "new": 1}));
        let connection = connection.unwrap();
        let [first, second, third] = [(); 3].map(|()| connection.expect::<u32>());
        assert_eq!(first.wait(Some(Duration::ZERO)).unwrap(), None);
        for frame in [
            json!({"event": {"new": 1}}),
            json!({"id": second.id, "error": {"kind": "new", "message": "no"}}),
            json!({"event": {"message": "hello"}}),
            json!({"id": first.id, "result": 7, "new": 1}),
        ] {
            send_frame(&server, &frame).unwrap();
        }
        drop(server);
        assert_eq!(first.finish(Some(TIMEOUT)).unwrap(), 7);
        assert_eq!(second.finish(Some(TIMEOUT)).unwrap_err().kind, ErrorKind::Failed);
        assert_eq!(third.finish(Some(TIMEOUT)).unwrap_err().kind, ErrorKind::NotRunning);
        assert!(matches!(&connection.take_events()[..], [Event::Message(line)] if line == "hello"));
    }
}
