//! The requests that change a running sandbox's deadline and network filter.

use super::Client;
use crate::error::Result;
use crate::protocol::{Deadline, NetworkFilter, Request};
use std::time::Duration;

impl Client {
    /// Replaces the deadline. With a `snapshot`, the sandbox is saved under that name before it is killed.
    pub fn set_deadline(&self, after: Duration, snapshot: Option<&str>) -> Result<()> {
        let milliseconds = after.as_millis().try_into().unwrap_or(u64::MAX);
        self.call(&Request::SetDeadline(Deadline { milliseconds, snapshot: snapshot.map(Into::into) }))
    }

    /// Replaces the filter, and returns once it is in force. Connections that are open stay open.
    pub fn set_filter(&self, filter: NetworkFilter) -> Result<()> {
        self.call(&Request::SetFilter(filter.into()))
    }
}
