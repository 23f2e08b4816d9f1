//! Saving a sandbox.

use serde::{Deserialize, Serialize};

/// It comes with the descriptor of a directory, which gets the snapshot's files.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Save {
    /// What the audit log calls the snapshot.
    pub name: Option<String>,
    /// If the save succeeds, the sandbox ends without having run on.
    pub exit: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Forked {
    /// The sandbox's policy, with absolute paths.
    pub policy: serde_json::Value,
}
