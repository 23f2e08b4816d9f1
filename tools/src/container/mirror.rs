//! Namespaces that mirror a container's, for the engines that enter them through /proc/PID.
//!
//! Engines take the supervisor for the container's first process. They join its network and UTS namespaces for other
//! containers of a pod, and `podman cp` joins its mount namespace and writes there, which must not be the host's.
//! /proc/PID shows the main thread, so that one enters the mirror namespaces, and another thread does the supervisor's
//! work.

use crate::jail::{files, overmounts};
use crate::plan::{self, IPC_SYSCTLS, Plan};
use anyhow::{Context, Result, anyhow};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, MountPropagationFlags, MoveMountFlags, UnmountFlags,
};
use rustix::process::Pid;
use rustix::thread::{LinkNameSpaceType, UnshareFlags};
use sentry::config::MountSource;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;

#[derive(Default)]
pub struct MirrorNamespaces {
    /// `None` if no engine will look, in which case only the network namespace is joined.
    contents: Option<Contents>,
    pub network_holder: Option<Pid>,
}

struct Contents {
    hostname: String,
    /// The sysctls of the IPC namespace, which a pod's other containers take from there.
    ipc_settings: Vec<(String, String)>,
    /// The first is the root. Empty if the container's root is not a host directory.
    binds: Vec<Bind>,
}

struct Bind {
    source: PathBuf,
    target: PathBuf,
    writable: bool,
    is_recursive: bool,
}

impl MirrorNamespaces {
    pub fn of(plan: &Plan) -> Self {
        let bind = |mount: &sentry::config::MountConfig| {
            let MountSource::Host(host) = &mount.source else { return None };
            let export = plan.exports.list.get(host.export.0 as usize)?;
            let (source, target) = (export.source.clone(), plan::target_of(mount).into());
            Some(Bind { source, target, writable: !mount.read_only, is_recursive: export.is_recursive })
        };
        let mounts = &plan.kernel.mounts;
        let has_root = mounts.first().and_then(bind).is_some();
        let binds = mounts.iter().filter(|_| has_root).filter_map(bind).collect();
        let settings = plan.kernel.settings.iter();
        let ipc_settings = settings.filter(|(name, _)| IPC_SYSCTLS.contains(&&**name)).cloned().collect();
        Self {
            contents: Some(Contents { hostname: plan.kernel.hostname.clone(), ipc_settings, binds }),
            network_holder: None,
        }
    }

    /// Moves this thread into the mirror namespaces, and runs `work` on a new thread that stays outside. `work` gets
    /// the pid to report as the container's.
    pub fn enter_and_run<T: Send>(&self, work: impl FnOnce(Pid) -> Result<T> + Send) -> Result<T> {
        let (sender, entered) = std::sync::mpsc::channel();
        std::thread::scope(|scope| {
            let worker = std::thread::Builder::new().spawn_scoped(scope, move || work(entered.recv()??));
            let worker = worker.context("cannot start a thread")?;
            let _ = sender.send(self.enter().context("cannot enter the container's namespaces"));
            worker.join().map_err(|_| anyhow!("the supervisor has failed"))?
        })
    }

    /// Runs `work` in the container's network namespace, if we may join that.
    pub fn in_network(&self, work: impl FnOnce() -> Result<()> + Send) -> Result<()> {
        let outcome =
            std::thread::scope(|scope| scope.spawn(|| self.join_network().and_then(|_| work())).join());
        outcome.map_err(|_| anyhow!("the supervisor has failed"))?
    }

    /// Joins the container's network namespace, and returns a process that is in it. An ordinary user's supervisor
    /// cannot join, and returns the network gofer.
    fn join_network(&self) -> Result<Pid> {
        let Some(holder) = self.network_holder else { return Ok(rustix::process::getpid()) };
        let namespace = File::open(format!("/proc/{holder}/ns/net"))?;
        match rustix::thread::move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)) {
            Err(Errno::PERM) => Ok(holder),
            result => Ok(result.map(|()| rustix::process::getpid())?),
        }
    }

    fn enter(&self) -> Result<Pid> {
        let pid = self.join_network()?;
        let Some(Contents { hostname, ipc_settings, binds }) = &self.contents else { return Ok(pid) };
        let mut namespaces = UnshareFlags::NEWUTS | UnshareFlags::NEWIPC;
        namespaces.set(UnshareFlags::NEWNS, !binds.is_empty());
        // SAFETY: the descriptor table, whose unsharing is what needs care, is not among these.
        match unsafe { rustix::thread::unshare_unsafe(namespaces) } {
            Err(Errno::PERM) => return Ok(pid),
            result => result?,
        }
        rustix::system::sethostname(hostname.as_bytes())?;
        for (name, value) in ipc_settings {
            // The root of a user namespace may not set them all. The Sentry has applied them for this container.
            set_sysctl(name, value).unwrap_or_else(|error| {
                log::warn!("{name} does not reach a pod's other containers: {error}")
            });
        }
        if let [root, others @ ..] = &binds[..] {
            change_root(root, others)?;
        }
        Ok(pid)
    }
}

/// It writes to a new procfs, since the caller's /proc/sys may be read-only.
fn set_sysctl(name: &str, value: &str) -> Result<()> {
    let path = plan::sysctl_path(name);
    if std::fs::read_to_string(&path)? == value {
        return Ok(());
    }
    let context = rustix::mount::fsopen("proc", FsOpenFlags::FSOPEN_CLOEXEC)?;
    rustix::mount::fsconfig_create(&context)?;
    let proc = rustix::mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?;
    let flags = OFlags::WRONLY | OFlags::CLOEXEC;
    let file = rustix::fs::openat(&proc, path.strip_prefix("/proc")?, flags, Mode::empty())?;
    Ok(rustix::io::write(file, value.as_bytes()).map(drop)?)
}

fn change_root(root: &Bind, others: &[Bind]) -> Result<()> {
    let attach = |bind: &Bind, place: OwnedFd| {
        let tree = files::bind_with(&bind.source, bind.is_recursive)?;
        files::restrict(tree.as_fd(), bind.writable)?;
        let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
        rustix::mount::move_mount(&tree, "", place, "", flags)?;
        anyhow::Ok(tree)
    };
    rustix::mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    // The new root is assembled on /proc/sys. Any directory would do that is not above a source.
    let tree = attach(root, File::open("/proc/sys")?.into())?;
    for bind in others {
        // A mount point in one of the Sentry's own file systems does not exist here.
        let _ = overmounts::open_in_root(&tree, &bind.target).map(|place| attach(bind, place));
    }
    rustix::process::fchdir(&tree)?;
    rustix::process::pivot_root(".", ".")?;
    Ok(rustix::mount::unmount(".", UnmountFlags::DETACH)?)
}
