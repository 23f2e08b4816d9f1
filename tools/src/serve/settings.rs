//! What the operator has chosen.

use super::ceiling::Ceiling;
use super::registry::Registry;
use crate::Launcher;
use std::path::PathBuf;
use std::sync::Arc;

pub struct Settings {
    /// Holds what the server stores. It has mode 0700, and lasts through a reboot.
    pub directory: PathBuf,
    /// Its binary is this program.
    pub launcher: Launcher,
    pub ceiling: Ceiling,
    /// `--template`: what `base` stands for. It is the operator's, so the ceiling's list of images does not apply.
    pub default_template: Option<String>,
    /// Where clients reach the server, such as `http://127.0.0.1:49980`.
    pub url: String,
    /// What follows `PORT-ID.` in the host name of a guest's port, such as `localhost:49980`.
    pub domain: String,
    pub key: String,
    /// For a server that is one of several replicas.
    pub registry: Option<Arc<Registry>>,
}

impl Settings {
    pub fn records_directory(&self) -> PathBuf {
        self.directory.join("sandboxes")
    }

    pub fn audit_directory(&self) -> PathBuf {
        self.ceiling.policy.audit.clone().unwrap_or_else(|| self.directory.join("audit"))
    }
}
