//! A bundle's root and mounts.

use super::spec::{Config, source_of};
use crate::cgroup::parse_size;
use crate::host;
use crate::jail::overmounts;
use crate::plan::{self, ExportPlan, Exports, MountPoint, OvermountKind};
use anyhow::{Context, Result, bail, ensure};
use gofer::Owners;
use oci_spec::runtime::{Mount, MountBuilder};
use rustix::fs::{Mode, OFlags};
use sentry::config::{MountConfig, MountSource};
use std::path::{Path, PathBuf};

pub const FLAGS: [&str; 9] = ["ro", "rro", "rw", "noexec", "exec", "nosuid", "suid", "nodev", "dev"];

/// Options that change nothing here: a bind is always recursive, and no mount ever propagates.
pub const WITHOUT_EFFECT: [&str; 24] = [
    "bind",
    "rbind",
    "defaults",
    "private",
    "rprivate",
    "slave",
    "rslave",
    "unbindable",
    "runbindable",
    "atime",
    "noatime",
    "relatime",
    "norelatime",
    "strictatime",
    "nostrictatime",
    "diratime",
    "nodiratime",
    "async",
    "nomand",
    "silent",
    "loud",
    "newinstance",
    "lazytime",
    "nolazytime",
];

pub fn plan(bundle: &Path, config: &Config) -> Result<(Exports, Vec<MountConfig>)> {
    let user = &config.process.user;
    let owners =
        if host::is_privileged() { Owners::Unchanged } else { host::caller_as(user.uid(), user.gid()) };
    let mut exports = Exports::default();
    let read_only = config.root.readonly().unwrap_or(false);
    let root = exports.add(ExportPlan::new(bundle.join(config.root.path()), !read_only, owners));
    let mut mounts = vec![MountConfig { read_only, ..plan::mount("/", MountSource::Host(root)) }];
    // The runtime must supply the standard devices, whether or not a mount asks for them.
    let default_dev = MountBuilder::default().destination("/dev").typ("tmpfs").build()?;
    let has_dev = config.mounts().iter().any(|mount| mount.destination() == default_dev.destination());
    for mount in (!has_dev).then_some(&default_dev).into_iter().chain(config.mounts()) {
        let target: PathBuf = Path::new("/").join(mount.destination()).components().collect();
        let planned = translate(bundle, mount, &target, owners, &mounts, &mut exports);
        let planned = planned.with_context(|| format!("mount {}", target.display()))?;
        let is_directory = !is_bind(mount) || source_of(bundle, mount).is_dir();
        reserve_mount_point(&mounts, &mut exports, &target, is_directory);
        mounts.push(planned);
    }
    let directory = &config.process.cwd;
    if directory.parent().is_some()
        && !mounts[1..].iter().any(|it| directory.starts_with(plan::target_of(it)))
    {
        reserve_mount_point(&mounts, &mut exports, directory, true);
    }
    exports.protect_nested(&mounts);
    let linux = &config.linux;
    for (paths, kind) in
        [(linux.readonly_paths(), OvermountKind::ReadOnly), (linux.masked_paths(), OvermountKind::Mask)]
    {
        paths.iter().flatten().for_each(|path| exports.overmount(&mounts, &Path::new("/").join(path), kind));
    }
    // In a writable export with no overmounts, the Sentry creates the mount points itself.
    for export in exports.list.iter_mut().filter(|export| export.writable && export.overmounts.is_empty()) {
        export.mount_points.clear();
    }
    Ok((exports, mounts))
}

fn is_bind(mount: &Mount) -> bool {
    mount.typ().as_deref() == Some("bind")
        || mount.options().iter().flatten().any(|option| option == "bind" || option == "rbind")
}

/// The export that a guest's path lies in, if any, and the path within it.
fn export_of<'a>(earlier: &[MountConfig], target: &'a Path) -> Option<(usize, &'a Path)> {
    let (mount, path) = earlier
        .iter()
        .rev()
        .find_map(|mount| Some((mount, target.strip_prefix(plan::target_of(mount)).ok()?)))?;
    let MountSource::Host(host) = &mount.source else { return None };
    Some((host.export.0 as usize, path))
}

/// The Sentry cannot make a mount point in a read-only export, so the gofer does, beforehand.
fn reserve_mount_point(earlier: &[MountConfig], exports: &mut Exports, target: &Path, is_directory: bool) {
    if let Some((export, path)) = export_of(earlier, target) {
        exports.list[export].mount_points.push(MountPoint { path: path.into(), is_directory });
    }
}

/// As under runc, a tmpfs without a mode takes that of the directory that it covers.
fn covered_mode(earlier: &[MountConfig], exports: &Exports, target: &Path) -> Option<u32> {
    let (export, path) = export_of(earlier, target)?;
    let root =
        rustix::fs::open(&exports.list[export].source, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()?;
    Some(rustix::fs::fstat(overmounts::open_in_root(&root, path).ok()?).ok()?.st_mode & 0o7777)
}

fn translate(
    bundle: &Path,
    mount: &Mount,
    target: &Path,
    owners: Owners,
    earlier: &[MountConfig],
    exports: &mut Exports,
) -> Result<MountConfig> {
    ensure!(mount.uid_mappings().is_none(), "uidMappings is not supported");
    let mut config = plan::mount(target, MountSource::Proc);
    let (mut mode, mut uid, mut gid, mut size) = (None, 0, 0, None);
    let mut is_copied_up = false;
    for option in mount.options().iter().flatten() {
        let invalid = || format!("invalid option {option}");
        match option.split_once('=').unwrap_or((option, "")) {
            (name @ ("ro" | "rro" | "rw" | "rrw"), "") => config.read_only = name.ends_with("ro"),
            (name @ ("noexec" | "rnoexec" | "exec" | "rexec"), "") => config.no_exec = name.contains("no"),
            (name @ ("nosuid" | "rnosuid" | "suid" | "rsuid"), "") => config.no_suid = name.contains("no"),
            (name @ ("nodev" | "rnodev" | "dev" | "rdev"), "") => config.no_dev = name.contains("no"),
            ("mode", value) => mode = Some(u32::from_str_radix(value, 8).with_context(invalid)? & 0o7777),
            ("uid", value) => uid = value.parse().with_context(invalid)?,
            ("gid", value) => gid = value.parse().with_context(invalid)?,
            ("size", value) => size = Some(parse_size(value).with_context(invalid)?).filter(|size| *size > 0),
            (name @ ("tmpcopyup" | "notmpcopyup"), "") => is_copied_up = name == "tmpcopyup",
            ("ptmxmode", _) => {}
            (name, "") if WITHOUT_EFFECT.contains(&name) => {}
            _ => bail!("the option {option} is not supported"),
        }
    }
    let tmpfs = |exports: &Exports| {
        let mode = mode.or_else(|| covered_mode(earlier, exports, target)).unwrap_or(0o1777);
        MountSource::Tmpfs { mode, uid, gid, size }
    };
    config.source = match mount.typ().as_deref().unwrap_or_default() {
        _ if is_bind(mount) => {
            let source = source_of(bundle, mount);
            source.metadata().with_context(|| source.display().to_string())?;
            MountSource::Host(exports.add(ExportPlan::new(source, !config.read_only, owners)))
        }
        "tmpfs" if target == Path::new("/dev") => MountSource::Dev,
        "tmpfs" if is_copied_up => MountSource::CopiedUp(tmpfs(exports).into()),
        "tmpfs" => tmpfs(exports),
        "proc" => MountSource::Proc,
        "sysfs" => MountSource::Sys,
        "devpts" => MountSource::DevPts,
        "mqueue" => MountSource::MessageQueues,
        "cgroup" | "cgroup2" => MountSource::Cgroup,
        other => bail!("the type \"{other}\" is not supported"),
    };
    Ok(config)
}
