//! The environment of a sandbox's processes.

use super::trust;
use crate::policy::{Policy, toolchain::Installation, values::Variable};
use gofer::net::SecretConfig;
use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io::IsTerminal;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// The variables that a guest inherits, unless it runs in an image. Each is read by name, so that the rest of the environment is never copied to
/// the heap that the Sentry inherits.
pub const INHERITED_VARIABLES: [&str; 18] = [
    "PATH",
    "TERM",
    "TZ",
    "LANG",
    "LANGUAGE",
    "LC_ALL",
    "LC_ADDRESS",
    "LC_COLLATE",
    "LC_CTYPE",
    "LC_IDENTIFICATION",
    "LC_MEASUREMENT",
    "LC_MESSAGES",
    "LC_MONETARY",
    "LC_NAME",
    "LC_NUMERIC",
    "LC_PAPER",
    "LC_TELEPHONE",
    "LC_TIME",
];

pub struct Environment(BTreeMap<OsString, OsString>);

fn inherit(name: &OsStr) -> Option<(OsString, OsString)> {
    Some((name.into(), std::env::var_os(name)?))
}

impl Environment {
    fn with_default_path() -> Self {
        Self([("PATH".into(), DEFAULT_PATH.into())].into())
    }

    pub fn of_caller(home: &Path) -> Self {
        let mut environment = Self::with_default_path();
        environment.set("HOME", home);
        environment.0.extend(INHERITED_VARIABLES.map(OsStr::new).into_iter().filter_map(inherit));
        environment
    }

    /// The caller's `PATH` and locale would name files that an image lacks. `HOME` is left to the Sentry, which takes it
    /// from /etc/passwd for the user of each process.
    pub fn of_image(entries: &[String], hostname: &str) -> Self {
        let mut environment = Self::with_default_path();
        environment.set("HOSTNAME", hostname);
        if std::io::stdin().is_terminal() || std::io::stdout().is_terminal() {
            // Unlike the caller's own type, this one is in every image that has any.
            environment.set("TERM", "xterm");
        }
        let pairs = entries.iter().filter_map(|entry| entry.split_once('='));
        pairs.for_each(|(name, value)| environment.set(name, value));
        environment
    }

    pub fn of_snapshot(entries: &[client::Bytes]) -> Self {
        let variables = entries.iter().filter_map(|entry| Variable::parse(entry.as_os_str().into()).ok());
        Self(variables.filter_map(|Variable { name, value }| Some((name, value?))).collect())
    }

    pub fn set(&mut self, name: impl Into<OsString>, value: impl Into<OsString>) {
        self.0.insert(name.into(), value.into());
    }

    pub fn add_toolchain(&mut self, toolchain: &Installation, home: &Path) {
        let elsewhere =
            toolchain.default_directories.iter().filter(|(_, place)| !Path::new(place).starts_with(home));
        toolchain.variables.iter().chain(elsewhere).for_each(|(name, value)| self.set(name, value));
        let search_path = self.0.entry("PATH".into()).or_default();
        for directory in
            toolchain.paths.iter().filter(|path| path.ends_with("bin") || path.ends_with("shims"))
        {
            if !std::env::split_paths(search_path).any(|known| known == *directory) {
                search_path.extend([":".as_ref(), directory.as_os_str()]);
            }
        }
    }

    pub fn add_secrets(&mut self, secret_config: &SecretConfig, has_new_authority: bool) {
        secret_config.placeholders().for_each(|(name, value)| self.set(name, value));
        for name in trust::VARIABLES.into_iter().filter(|_| has_new_authority) {
            self.set(name, trust::bundle_path(secret_config));
        }
    }

    /// The `NAME=value` entries, with the policy's own variables over the others.
    pub fn finish(mut self, policy: &Policy) -> Vec<Vec<u8>> {
        for Variable { name, value } in &policy.env {
            self.0.extend(value.clone().map(|value| (name.clone(), value)).or_else(|| inherit(name)));
        }
        self.0.into_iter().map(|(name, value)| [name.as_bytes(), b"=", value.as_bytes()].concat()).collect()
    }
}
