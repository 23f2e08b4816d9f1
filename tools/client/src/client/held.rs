//! Requests about held processes.

use super::Client;
use super::transfer::{Transfer, Upload};
use crate::error::Result;
use crate::events::{EventStream, Output};
use crate::protocol::{HeldOperation, HeldProcess, Hold, Request, WindowSize};

/// The processes whose pipes or terminal are inside the sandbox. A pid that is not among them gives `NoSuchProcess`.
#[derive(Clone, Copy)]
pub struct Held<'a>(&'a Client);

impl Client {
    pub fn held(&self) -> Held<'_> {
        Held(self)
    }
}

impl Held<'_> {
    /// Returns the pid, and all of the output. The process waits for a stream that is not being read.
    pub fn start(self, hold: Hold) -> Result<(i32, EventStream<Output>)> {
        let (pid, socket) = self.0.call_with_socket(&Request::Hold(hold.into()))?;
        Ok((pid, EventStream::new(socket, Output::decode)))
    }

    pub fn list(self) -> Result<Vec<HeldProcess>> {
        self.0.call(&Request::ListHeld)
    }

    /// The output from now on. What comes while no stream is attached is discarded.
    pub fn attach(self, pid: i32) -> Result<EventStream<Output>> {
        let request = Request::Held { pid, operation: HeldOperation::Attach };
        Ok(EventStream::new(self.0.call_with_socket::<u64>(&request)?.1, Output::decode))
    }

    /// A writer to its standard input or terminal, which stays open after `finish`. `EPIPE` if it has none, or that is closed.
    pub fn input(self, pid: i32) -> Result<Upload> {
        let request = Request::Held { pid, operation: HeldOperation::Input };
        Transfer::start(self.0.timeout, |data| self.0.send(&request, &[data])).map(Upload)
    }

    /// `EINVAL` if it has a terminal.
    pub fn close_input(self, pid: i32) -> Result<()> {
        self.call(pid, HeldOperation::CloseInput)
    }

    /// `ENOTTY` if it has no terminal.
    pub fn resize(self, pid: i32, size: WindowSize) -> Result<()> {
        self.call(pid, HeldOperation::Resize(size))
    }

    pub fn signal(self, pid: i32, signal: i32) -> Result<()> {
        self.call(pid, HeldOperation::Signal(signal))
    }

    fn call(self, pid: i32, operation: HeldOperation) -> Result<()> {
        self.0.call::<u64>(&Request::Held { pid, operation }).map(drop)
    }
}
