//! The audit events that the file gofer sends to the supervisor. They bypass the Sentry, so a compromised one cannot
//! forge them.

use serde::{Deserialize, Serialize};
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// A longer path is cut, so that an event fits in one report.
const MAX_PATH: usize = 16 << 10;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Event {
    pub act: Action,
    /// The host path. The guest chose its bytes.
    pub path: Vec<u8>,
    /// The rule that denied the action. `None` if it was allowed.
    pub denied_by: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Action {
    Read,
    /// To open for writing, or to truncate.
    Write,
    Create,
    Remove,
    RenameFrom,
    RenameTo,
    /// To make a hard link to the file.
    Link,
    SetAttributes,
}

impl Action {
    /// The action's name in the audit log.
    pub fn name(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Write => "write",
            Self::Create => "create",
            Self::Remove => "remove",
            Self::RenameFrom => "rename-from",
            Self::RenameTo => "rename-to",
            Self::Link => "link",
            Self::SetAttributes => "set-attributes",
        }
    }
}

impl Event {
    pub(super) fn new(act: Action, path: &Path, denied_by: Option<String>) -> Self {
        Self { act, path: path.as_os_str().as_bytes().iter().copied().take(MAX_PATH).collect(), denied_by }
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = match self.act {
            Action::Read => "read",
            Action::Write => "write",
            Action::Create => "create",
            Action::Remove => "remove",
            Action::RenameFrom => "rename",
            Action::RenameTo => "rename to",
            Action::Link => "link to",
            Action::SetAttributes => "change the attributes of",
        };
        let path = String::from_utf8_lossy(&self.path);
        match &self.denied_by {
            Some(rule) => write!(f, "refused to {verb} {path}: {rule}"),
            None => write!(f, "allowed to {verb} {path}"),
        }
    }
}
