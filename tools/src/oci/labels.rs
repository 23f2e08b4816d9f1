//! AppArmor profiles and SELinux labels. No guest runs under either.
//!
//! An engine's default of each keeps a container from the host's files, kernel interfaces and processes, and no guest
//! reaches those. SELinux also decides which volumes a container may use, so the host's policy is asked about each.

use anyhow::{Context, Result, ensure};
use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;

/// Podman and CRI-O add a hyphen and their version.
const DEFAULT_PROFILES: [&str; 6] = [
    "unconfined",
    "docker-default",
    "nerdctl-default",
    "cri-containerd.apparmor.d",
    "containers-default",
    "crio-default",
];
/// The types that engines choose by themselves.
const DEFAULT_TYPES: [&str; 6] =
    ["container_t", "container_init_t", "container_kvm_t", "svirt_lxc_net_t", "spc_t", "unconfined_t"];
/// Those of them that may use the host's own files.
const PRIVILEGED_TYPES: [&str; 2] = ["spc_t", "unconfined_t"];
/// The types that all of a tree has: an engine relabels a whole volume, and these file systems have just one label.
const VOLUME_TYPES: [&str; 6] =
    ["container_file_t", "container_ro_file_t", "svirt_sandbox_file_t", "nfs_t", "cifs_t", "fusefs_t"];
const SELINUX: &str = "/sys/fs/selinux";
/// `SELINUX_AVD_FLAGS_PERMISSIVE`
const PERMISSIVE: u32 = 1;

pub fn check_profile(profile: &str) -> Result<()> {
    let is_version = |text: &str| text.starts_with(|first: char| first.is_ascii_digit());
    let is_it = |name: &&str| {
        profile
            .strip_prefix(name)
            .is_some_and(|rest| rest.is_empty() || rest.strip_prefix('-').is_some_and(is_version))
    };
    ensure!(
        profile.is_empty() || DEFAULT_PROFILES.iter().any(is_it),
        "process.apparmorProfile {profile} is not supported"
    );
    Ok(())
}

/// The label, if the host would enforce it.
pub fn enforced(label: Option<&str>) -> Result<Option<&str>> {
    let is_enforcing = || read_number("enforce").is_ok_and(|mode| mode == 1);
    let Some(label) = label.filter(|label| !label.is_empty() && is_enforcing()) else { return Ok(None) };
    ensure!(has_type(label, &DEFAULT_TYPES), "process.selinuxLabel {label} is not supported");
    Ok(Some(label))
}

/// Fails if the policy does not let `label` read `source`, and otherwise says whether it may write it.
pub fn may_write(label: &str, source: &Path) -> Result<bool> {
    let [may_read, may_write] = ask(label, source).context("cannot ask SELinux about it")?;
    ensure!(
        may_read,
        "SELinux does not let {label} read all of {}: relabel it, as `:z` does, or pass `--security-opt label=disable`",
        source.display()
    );
    Ok(may_write)
}

fn has_type(label: &str, types: &[&str]) -> bool {
    label.split(':').nth(2).is_some_and(|kind| types.contains(&kind))
}

/// Whether the policy's answer about a directory holds for the files below it, which the gofer serves unchecked.
fn speaks_for_tree(label: &str, directory: &str) -> bool {
    has_type(label, &PRIVILEGED_TYPES) || has_type(directory, &VOLUME_TYPES)
}

fn read_number(file: &str) -> Result<u32> {
    Ok(std::fs::read_to_string(Path::new(SELINUX).join(file))?.trim().parse()?)
}

/// security_compute_av(3), for reading and for writing.
fn ask(label: &str, source: &Path) -> Result<[bool; 2]> {
    let mut target = [0; 4096];
    let length = rustix::fs::getxattr(source, "security.selinux", &mut target)?;
    let target = str::from_utf8(&target[..length])?.trim_end_matches('\0');
    let class = match source.metadata()? {
        status if status.is_dir() => "dir",
        status if status.is_file() => "file",
        _ => "chr_file",
    };
    if class == "dir" && !speaks_for_tree(label, target) {
        return Ok([false; 2]);
    }
    let question = format!("{label} {target} {}", read_number(&format!("class/{class}/index"))?);
    let mut access = File::options().read(true).write(true).open(Path::new(SELINUX).join("access"))?;
    access.write_all(question.as_bytes())?;
    let mut decision = String::new();
    access.read_to_string(&mut decision)?;
    let allows = |permission| {
        let number = read_number(&format!("class/{class}/perms/{permission}"))?;
        allows(&decision, number).context("its answer is not valid")
    };
    Ok([allows("read")?, allows("write")?])
}

/// A decision's first field is the permissions that are allowed, numbered from 1, and its sixth is flags.
fn allows(decision: &str, permission: u32) -> Option<bool> {
    let field = |index| u32::from_str_radix(decision.split_whitespace().nth(index)?, 16).ok();
    Some(field(0)?.checked_shr(permission.checked_sub(1)?)? & 1 != 0 || field(5)? & PERMISSIVE != 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_engines_own_profile_is_accepted() {
        let accepted = ["", "nerdctl-default", "containers-default-0.50.1", "crio-default"];
        assert!(accepted.iter().all(|name| check_profile(name).is_ok()));
        assert!(
            ["docker-default-strict", "unconfined2", "mine"].iter().all(|name| check_profile(name).is_err())
        );
    }

    #[test]
    fn a_directory_of_the_hosts_own_is_only_for_a_privileged_label() {
        let (confined, etc) = ("system_u:system_r:container_t:s0:c1,c2", "system_u:object_r:etc_t:s0");
        assert!(!speaks_for_tree(confined, etc));
        assert!(speaks_for_tree(confined, "system_u:object_r:container_file_t:s0"));
        assert!(speaks_for_tree("system_u:system_r:spc_t:s0", etc));
    }

    #[test]
    fn a_decision_is_read_as_the_kernel_writes_it() {
        assert_eq!(
            [2, 3].map(|number| allows("40012 ffffffff 0 ffffffff 12 0", number)),
            [Some(true), Some(false)]
        );
        assert_eq!(allows("0 ffffffff 0 ffffffff 12 1", 3), Some(true));
        assert_eq!([allows("", 1), allows("1 0 0 0 0 0", 0)], [None, None]);
    }
}
