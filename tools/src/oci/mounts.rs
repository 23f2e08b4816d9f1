//! A bundle's root and mounts.

use super::mount_options::MountOptions;
use super::spec::{Config, source_of};
use super::{labels, pod};
use crate::host;
use crate::jail::overmounts;
use crate::plan::{self, ExportPlan, Exports, MountPoint, OvermountKind};
use anyhow::{Context, Result, bail, ensure};
use gofer::Owners;
use oci_spec::runtime::{Mount, MountBuilder};
use rustix::fs::{Mode, OFlags, StatVfs, StatVfsMountFlags};
use sentry::config::{MountConfig, MountSource};
use std::path::{Path, PathBuf};

/// What decides how a volume is exported.
struct Volumes<'a> {
    bundle: &'a Path,
    owners: Owners,
    selinux_label: Option<&'a str>,
    pod_uid: Option<String>,
}

impl Volumes<'_> {
    fn export(&self, mount: &Mount, options: &MountOptions, config: &mut MountConfig) -> Result<ExportPlan> {
        let source = source_of(self.bundle, mount);
        let resolved = source.canonicalize().with_context(|| source.display().to_string())?;
        if let Some(label) = self.selinux_label {
            config.read_only |= !labels::may_write(label, &source)?;
        }
        Ok(ExportPlan {
            is_recursive: !options.omits_submounts,
            is_slave: options.is_slave && resolved.is_dir(),
            shares_sockets: self.pod_uid.as_ref().is_some_and(|uid| pod::is_empty_dir(&resolved, uid)),
            ..ExportPlan::new(source, !config.read_only, self.owners)
        })
    }
}

pub fn plan(bundle: &Path, config: &Config) -> Result<(Exports, Vec<MountConfig>)> {
    let user = &config.process.user;
    let owners =
        if host::is_privileged() { Owners::Unchanged } else { host::caller_as(user.uid(), user.gid()) };
    let selinux_label = labels::enforced(config.process.selinux_label.as_deref())?;
    let volumes = Volumes { bundle, owners, selinux_label, pod_uid: pod::uid(config) };
    let mut exports = Exports::default();
    let read_only = config.root.readonly().unwrap_or(false);
    let root = exports.add(ExportPlan::new(bundle.join(config.root.path()), !read_only, owners));
    let mut mounts = vec![MountConfig { read_only, ..plan::mount("/", MountSource::Host(root)) }];
    // The runtime must supply the standard devices, whether or not a mount asks for them.
    let default_dev = MountBuilder::default().destination("/dev").typ("tmpfs").build()?;
    let has_dev = config.mounts().iter().any(|mount| mount.destination() == default_dev.destination());
    for mount in (!has_dev).then_some(&default_dev).into_iter().chain(config.mounts()) {
        let target: PathBuf = Path::new("/").join(mount.destination()).components().collect();
        let planned = translate(&volumes, mount, &target, &mounts, &mut exports);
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
        let follows_dangling_links = Path::new("/").join(path) == target;
        let point = MountPoint { path: path.into(), is_directory, follows_dangling_links };
        exports.list[export].mount_points.push(point);
    }
}

/// As under runc, a tmpfs without a mode takes that of the directory that it covers.
fn covered_mode(earlier: &[MountConfig], exports: &Exports, target: &Path) -> Option<u32> {
    let (export, path) = export_of(earlier, target)?;
    let root =
        rustix::fs::open(&exports.list[export].source, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()?;
    Some(rustix::fs::fstat(overmounts::open_in_root(&root, path).ok()?).ok()?.st_mode & 0o7777)
}

/// As in Linux, a bind starts with the flags of the mount that its source is on. The host itself enforces `ro`.
fn inherit_flags(source: &Path, config: &mut MountConfig) {
    const NOSYMFOLLOW: StatVfsMountFlags = StatVfsMountFlags::from_bits_retain(0x2000);
    let Ok(StatVfs { f_flag, .. }) = rustix::fs::statvfs(source) else { return };
    [config.no_exec, config.no_suid, config.no_symfollow] =
        [StatVfsMountFlags::NOEXEC, StatVfsMountFlags::NOSUID, NOSYMFOLLOW].map(|flag| f_flag.contains(flag));
}

fn translate(
    volumes: &Volumes,
    mount: &Mount,
    target: &Path,
    earlier: &[MountConfig],
    exports: &mut Exports,
) -> Result<MountConfig> {
    ensure!(mount.uid_mappings().is_none(), "uidMappings is not supported");
    let mut config = plan::mount(target, MountSource::Proc);
    if is_bind(mount) {
        inherit_flags(&source_of(volumes.bundle, mount), &mut config);
    }
    let options = MountOptions::parse(mount.options().as_deref().unwrap_or_default(), &mut config)?;
    let MountOptions { mode, uid, gid, size, is_copied_up, .. } = options;
    let tmpfs = |exports: &Exports| {
        let mode = mode.or_else(|| covered_mode(earlier, exports, target)).unwrap_or(0o1777);
        MountSource::Tmpfs { mode, uid, gid, size: size.filter(|size| *size > 0) }
    };
    config.source = match mount.typ().as_deref().unwrap_or_default() {
        _ if is_bind(mount) => {
            MountSource::Host(exports.add(volumes.export(mount, &options, &mut config)?))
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
