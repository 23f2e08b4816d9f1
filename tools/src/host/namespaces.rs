//! Why a host refuses the namespaces and mounts of the jail, and what its user can change.

use super::{has_capabilities, sysctl};
use crate::text::shell_quote;
use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags};
use rustix::thread::CapabilitySet;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// Marks the error of a step that a host's policy may forbid.
pub const SEE_DOCTOR: &str = " (see `cloison doctor`)";

/// What bears on this process's right to make namespaces and to mount in them.
#[derive(Default)]
struct Host {
    /// The kind of namespace whose limit is 0.
    disabled_kind: Option<&'static str>,
    has_sys_admin: bool,
    /// Mapping uid 0 needs `CAP_SETFCAP`.
    is_root_without_setfcap: bool,
    /// Debian's `kernel.unprivileged_userns_clone` is 0.
    is_for_root_only: bool,
    /// Ubuntu's `kernel.apparmor_restrict_unprivileged_userns` is 1.
    needs_profile: bool,
    /// As in `docker-default (enforce)`.
    apparmor_label: String,
    has_seccomp_filter: bool,
    is_in_container: bool,
    is_in_chroot: bool,
    /// Quoted for a shell.
    binary: String,
}

impl Host {
    fn read() -> Self {
        let label = std::fs::read_to_string("/proc/self/attr/apparmor/current").unwrap_or_default();
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let root = rustix::fs::statx(CWD, "/", AtFlags::empty(), StatxFlags::empty());
        let binary = std::env::current_exe().unwrap_or("cloison".into());
        Self {
            disabled_kind: ["user", "pid", "mnt", "net", "ipc", "uts"]
                .into_iter()
                .find(|kind| sysctl(&format!("user.max_{kind}_namespaces")) == Some(0)),
            // Ubuntu gives the maker of a user namespace this profile, which denies its capabilities.
            has_sys_admin: has_capabilities(CapabilitySet::SYS_ADMIN)
                && !label.contains("unprivileged_userns"),
            is_root_without_setfcap: rustix::process::geteuid().is_root()
                && !has_capabilities(CapabilitySet::SETFCAP),
            is_for_root_only: sysctl("kernel.unprivileged_userns_clone") == Some(0),
            needs_profile: sysctl("kernel.apparmor_restrict_unprivileged_userns") == Some(1),
            apparmor_label: label.trim().into(),
            has_seccomp_filter: status.lines().any(|line| line == "Seccomp:\t2"),
            is_in_container: ["/.dockerenv", "/run/.containerenv"].iter().any(|it| Path::new(it).exists())
                || std::env::var_os("KUBERNETES_SERVICE_HOST").is_some(),
            is_in_chroot: root.is_ok_and(|it| !it.stx_attributes.contains(StatxAttributes::MOUNT_ROOT)),
            binary: shell_quote(binary.as_os_str().as_bytes()),
        }
    }

    /// A setting that is sure to stop a sandbox.
    fn certain_cause(&self) -> Option<String> {
        let lacks_profile = self.needs_profile && !self.apparmor_label.starts_with("cloison");
        Some(if let Some(kind) = self.disabled_kind {
            format!("{kind} namespaces are off: run `sysctl -w user.max_{kind}_namespaces=16384`")
        } else if self.is_in_chroot {
            "Linux allows no user namespace in a chroot".into()
        } else if self.has_sys_admin {
            return None;
        } else if self.is_for_root_only {
            "only root may make user namespaces: run `sysctl -w kernel.unprivileged_userns_clone=1`".into()
        } else if self.is_root_without_setfcap {
            "root needs CAP_SETFCAP for a user namespace: add it, or run as another user".into()
        } else if lacks_profile && self.is_in_container {
            "AppArmor restricts user namespaces: run `sudo cloison install apparmor` on the host, and give the \
             container the profile cloison"
                .into()
        } else if lacks_profile {
            format!("AppArmor restricts user namespaces: run `sudo {} install apparmor`", self.binary)
        } else {
            return None;
        })
    }

    /// What may have stopped a sandbox. Neither a filter nor a profile can be read from inside.
    fn suspects(&self) -> Option<String> {
        let filter = self.has_seccomp_filter.then(|| ("a seccomp filter".to_owned(), "seccomp"));
        let profile = self.apparmor_label.strip_suffix(" (enforce)");
        let profile = profile.map(|name| (format!("the AppArmor profile {name}"), "apparmor"));
        let (names, options): (Vec<_>, Vec<_>) = filter.into_iter().chain(profile).unzip();
        let mut text = format!("{} may forbid namespaces or mounts", names.join(" or "));
        if self.is_in_container {
            let options = options.iter().map(|name| format!("--security-opt {name}=unconfined"));
            text += &format!(": start the container with `{}`", Vec::from_iter(options).join(" "));
        }
        (!names.is_empty()).then_some(text)
    }

    fn obstacle(&self) -> Option<String> {
        self.certain_cause().or_else(|| self.suspects())
    }
}

/// If `message` is of a step that the host may forbid, returns it with the likely cause in place of `SEE_DOCTOR`.
pub fn explain(message: &str) -> Option<String> {
    let obstacle = message.contains(SEE_DOCTOR).then(|| Host::read().obstacle())??;
    Some(format!("{}: {obstacle}", message.replace(SEE_DOCTOR, "")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn on_ubuntu_the_command_that_installs_the_profile_is_named() {
        let ubuntu = |label: &str| Host {
            needs_profile: true,
            apparmor_label: label.into(),
            binary: "/opt/cloison".into(),
            ..Host::default()
        };
        assert!(ubuntu("unconfined").obstacle().unwrap().ends_with("`sudo /opt/cloison install apparmor`"));
        assert!(Host { is_in_container: true, ..ubuntu("") }.obstacle().unwrap().contains("on the host"));
        assert_eq!(ubuntu("cloison (unconfined)").obstacle(), None);
        assert_eq!(Host { has_sys_admin: true, ..ubuntu("unconfined") }.obstacle(), None);
    }

    #[test]
    fn a_filter_and_a_profile_are_suspected_only_if_nothing_is_certain() {
        let docker = Host {
            has_seccomp_filter: true,
            apparmor_label: "docker-default (enforce)".into(),
            is_in_container: true,
            ..Host::default()
        };
        let options = "`--security-opt seccomp=unconfined --security-opt apparmor=unconfined`";
        assert!(docker.obstacle().unwrap().ends_with(options));
        assert!(Host { is_root_without_setfcap: true, ..docker }.obstacle().unwrap().contains("CAP_SETFCAP"));
    }
}
