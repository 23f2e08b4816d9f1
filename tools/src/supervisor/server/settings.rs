//! The requests that change a running sandbox's deadline and network filter.

use super::connection::Awaited;
use super::requests::{Outcome, wrong_state};
use super::{ControlServer, invalid};
use crate::plan::network::parse_filter;
use crate::policy::values::{LONGEST_TIME, Name};
use crate::supervisor::Sandbox;
use crate::supervisor::deadline::{Deadline, LastSave};
use anyhow::{Result, ensure};
use client::protocol::{self, NetworkFilter};
use serde_json::Value;
use std::os::unix::net::UnixStream;
use std::time::Duration;

impl ControlServer<'_> {
    pub(super) fn set_deadline(&mut self, sandbox: &mut Sandbox, request: protocol::Deadline) -> Result<()> {
        let timeout = Duration::from_millis(request.milliseconds);
        ensure!(timeout <= LONGEST_TIME, invalid("a deadline can be at most ten years away"));
        let mut save = None;
        if let Some(name) = request.snapshot {
            let name = name.parse::<Name>().map_err(|error| invalid(format!("snapshot: {error}")))?;
            let (socket, far_end) = UnixStream::pair()?;
            self.add_connection(far_end.into(), false)?;
            save = Some(LastSave { socket, name });
        }
        ensure!(
            sandbox.deadline.as_ref().is_none_or(Deadline::cancel),
            wrong_state("the deadline has passed")
        );
        // A sandbox must not run on with no deadline.
        let deadline =
            Deadline::start(sandbox.sentry.process.pid(), timeout, save).inspect_err(|_| sandbox.kill());
        (sandbox.deadline, sandbox.supervision.timeout) = (Some(deadline?), Some(timeout));
        Ok(())
    }

    /// Replies to the requests for the first `count` filters.
    pub(in crate::supervisor) fn complete_filters(&mut self, count: u64) {
        while self.filters_set < count {
            self.filters_set += 1;
            self.complete(Awaited::Filter(self.filters_set), Ok(()));
        }
    }
}

impl Sandbox {
    pub(super) fn set_filter(&mut self, request: NetworkFilter) -> Result<Outcome> {
        let filter = parse_filter(&request).map_err(|error| invalid(error.to_string()))?;
        // Without a network gofer there is nothing to narrow.
        let number = self.network.as_mut().map(|network| network.set_filter(filter)).transpose()?;
        self.events.audit.iter_mut().for_each(|log| log.filter(request.clone()));
        self.saves.keep_filter(request.without_headers());
        Ok(number.map_or(Outcome::Done(Value::Null), |number| Outcome::Waits(Awaited::Filter(number))))
    }
}
