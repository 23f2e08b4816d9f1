//! The files that the command sees.

use super::{Arguments, user::User};
use crate::host;
use crate::plan::{ExportPlan, Exports, mount, path_bytes};
use anyhow::{Context, Result, ensure};
use sentry::config::{MountConfig, MountSource};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

/// Where programs, libraries and their settings live.
const SYSTEM_DIRECTORIES: [&str; 11] =
    ["/usr", "/etc", "/opt", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/nix", "/gnu"];

/// Whether an empty home directory at this path would hide something that programs need.
pub fn is_reserved(path: &Path) -> bool {
    let mut needed = SYSTEM_DIRECTORIES.iter().chain(&["/dev", "/proc", "/sys"]);
    ["/", "/tmp", "/var", "/var/tmp"].iter().any(|own| path == Path::new(own))
        || needed.any(|needed| path.starts_with(needed))
}

pub fn plan(arguments: &Arguments, workspace: &Path, user: &User) -> Result<(Exports, Vec<MountConfig>)> {
    let mut exports = Exports::default();
    let tmpfs =
        |target: &Path, mode, uid, gid| mount(target, MountSource::Tmpfs { mode, uid, gid, size: None });
    let mut mounts = match &arguments.rootfs {
        Some(rootfs) => {
            let root = exports.add(ExportPlan::new(rootfs, false, host::caller_as(0, 0)));
            vec![mount("/", MountSource::ThrowAway(root))]
        }
        None => {
            let system = SYSTEM_DIRECTORIES
                .iter()
                .filter_map(|path| system_directory(path.as_ref(), user, &mut exports));
            [tmpfs("/".as_ref(), 0o755, 0, 0)].into_iter().chain(system).collect()
        }
    };
    mounts.extend([
        mount("/proc", MountSource::Proc),
        MountConfig { read_only: true, ..mount("/sys", MountSource::Sys) },
        mount("/dev", MountSource::Dev),
        mount("/dev/pts", MountSource::DevPts),
        mount("/dev/mqueue", MountSource::MessageQueues),
    ]);
    mounts.extend(["/dev/shm", "/tmp", "/var/tmp"].map(|path| tmpfs(path.as_ref(), 0o1777, 0, 0)));
    mounts.push(tmpfs("/run".as_ref(), 0o755, 0, 0));
    mounts.extend(
        user.databases.iter().map(|(path, contents)| mount(path, MountSource::Text(contents.clone()))),
    );
    mounts.extend(arguments.network.guest_files(super::HOSTNAME));

    let mut shares = vec![(workspace.to_owned(), workspace.to_owned(), true)];
    for (requests, writable) in [(&arguments.rw, true), (&arguments.ro, false)] {
        for request in requests {
            let (source, target) = parse_share(request)?;
            shares.push((source, target, writable));
        }
    }
    let mut own = vec![tmpfs(&user.home, 0o700, user.uid, user.gid)];
    // The home directory is private unless it was asked for, and then it must not be covered.
    own.retain(|_| !shares.iter().any(|(_, target, _)| user.home.starts_with(target)));
    for (source, target, writable) in shares {
        let export = exports.add(ExportPlan::new(source, writable, host::caller_as(user.uid, user.gid)));
        own.push(MountConfig {
            read_only: !writable,
            no_suid: true,
            ..mount(target, MountSource::Host(export))
        });
    }
    // What holds another mount must come first.
    own.sort_by_key(|mount| Path::new(OsStr::from_bytes(&mount.target)).components().count());
    mounts.extend(own);
    exports.protect_nested(&mounts);
    Ok((exports, mounts))
}

/// `None` if this host has no such directory.
fn system_directory(path: &Path, user: &User, exports: &mut Exports) -> Option<MountConfig> {
    let status = path.symlink_metadata().ok()?;
    if status.is_symlink() {
        return Some(mount(path, MountSource::Symlink(path_bytes(path.read_link().ok()?))));
    }
    // Root's files stay root's, whoever a root caller runs the command as.
    let owners =
        if host::is_privileged() { host::caller_as(0, 0) } else { host::caller_as(user.uid, user.gid) };
    let export = ExportPlan { public: true, ..ExportPlan::new(path, false, owners) };
    status.is_dir().then(|| mount(path, MountSource::ThrowAway(exports.add(export))))
}

/// Splits `SRC[:DST]`. A destination is absolute, which tells it from a colon within a name.
fn parse_share(request: &OsStr) -> Result<(PathBuf, PathBuf)> {
    let bytes = request.as_bytes();
    let (source, target) = match bytes.windows(2).rposition(|pair| pair == b":/") {
        Some(colon) => (&bytes[..colon], Some(Path::new(OsStr::from_bytes(&bytes[colon + 1..])))),
        None => (bytes, None),
    };
    let given = Path::new(OsStr::from_bytes(source));
    let source = given.canonicalize().with_context(|| format!("cannot mount {}", given.display()))?;
    let goes_up = |path: &Path| path.components().any(|part| part == Component::ParentDir);
    let target = match target {
        Some(target) => target.to_owned(),
        None if goes_up(given) => source.clone(),
        None => std::path::absolute(given)?,
    };
    ensure!(!goes_up(&target), "cannot mount on {}: the path has \"..\"", target.display());
    Ok((source, target.components().collect()))
}
