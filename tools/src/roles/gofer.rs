//! The file gofer's process: it binds the exports, jails itself, and serves the Sentry.

use crate::control::{GoferCommand, Report};
use crate::host::access;
use crate::jail::{self, allowed, overmounts};
use crate::plan::{ExportPlan, Exports};
use abi::errno::{EIO, SysResult};
use anyhow::{Context, Result, bail};
use gofer::{
    Export, KeptAccess, Owners, Server, ServerPolicy,
    git_guard::{Git, Notice},
};
use rustix::fs::{FileType, Mode};
use rustix::thread::CapabilitySet;
use std::ffi::OsStr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock, mpsc};

/// The major number of /dev/null, /dev/zero and the like, which the Sentry provides itself.
const MEMORY_DEVICES: u32 = 1;

/// `MAXSYMLINKS`
const MAX_LINKS: u32 = 40;

/// The options of the tmpfs that holds guests' changes to git's hooks and settings, which must not reach the host.
const PRIVATE_FILES: [(&str, &str); 3] = [("mode", "700"), ("size", "1g"), ("nr_inodes", "100k")];

/// The gofer's socket to the supervisor.
struct SupervisorSocket {
    socket: OwnedFd,
    sending: Mutex<()>,
    server: OnceLock<&'static Server>,
    answers: OnceLock<Mutex<mpsc::Receiver<Answer>>>,
    /// The socket to the supervisor's `access::serve`, once it is needed.
    access_server: Mutex<Option<OwnedFd>>,
}

type Answer = (bool, Option<OwnedFd>);

impl SupervisorSocket {
    /// Blocks until the supervisor has room, so that no report is lost. If the supervisor has exited, this process is
    /// about to be killed.
    fn send(&self, report: &Report) {
        let _ = self.sending.lock().map(|_sending| gofer::wire::send(&self.socket, report, &[]));
    }

    /// Starts the thread that takes the supervisor's commands. It starts on demand, since most sandboxes never need it.
    fn listen(&'static self) -> &'static Mutex<mpsc::Receiver<Answer>> {
        self.answers.get_or_init(|| {
            let (answers, receiver) = mpsc::channel();
            let serve_commands = move || {
                let mut _pause = None;
                while let Ok((command, mut fds)) = gofer::wire::receive(&self.socket) {
                    match command {
                        // The check waits for running requests, and one of those may be waiting for an answer.
                        GoferCommand::CheckGit => {
                            let (pause, end) = mpsc::channel::<()>();
                            let check = move || self.server.wait().check_git(|| _ = end.recv());
                            _pause = std::thread::Builder::new().spawn(check).and(Ok(pause)).ok();
                        }
                        // The current change may be waiting for an answer too.
                        GoferCommand::StopChanges => {
                            let _ = std::thread::Builder::new().spawn(|| {
                                self.server.wait().stop_changes();
                                self.send(&Report::ChangesStopped)
                            });
                        }
                        GoferCommand::Resume => _pause = None,
                        GoferCommand::Answer(is_yes) => _ = answers.send((is_yes, fds.pop())),
                    }
                }
            };
            // If the thread cannot start, the supervisor's wait times out, and the host misses only the git files that
            // were written in place.
            let _ = std::thread::Builder::new().spawn(serve_commands);
            Mutex::new(receiver)
        })
    }

    fn ask(&'static self, question: &Report) -> Option<Answer> {
        let answers = self.listen().lock().ok()?;
        self.sending.lock().ok().and_then(|_sending| gofer::wire::send(&self.socket, question, &[]).ok())?;
        answers.recv().ok()
    }

    fn copy_access(&'static self, files: [BorrowedFd<'_>; 2]) -> SysResult<KeptAccess> {
        let mut server = self.access_server.lock().map_err(|_| EIO)?;
        if server.is_none() {
            *server = self.ask(&Report::NeedsAccessServer).and_then(|(_, socket)| socket);
        }
        access::ask(server.as_ref().ok_or(EIO)?, files)
    }
}

/// `caller` is the ids to map in this process's user namespace, if it has its own.
pub fn main(
    exports: &Exports,
    is_audited: bool,
    caller: Option<(u32, u32)>,
    supervisor: BorrowedFd<'_>,
    sentry: BorrowedFd<'_>,
) -> u8 {
    let server = set_up(exports, is_audited, caller, supervisor);
    jail::process::trim_memory();
    match server.and_then(|server| Ok(server.serve(sentry)?)) {
        // The last close of an inotify instance takes milliseconds, and the supervisor waits for the Sentry's exit. So
        // the gofer keeps its copy open until it is killed.
        Ok(()) => loop {
            std::thread::park();
        },
        Err(error) => super::report_failure(supervisor, error),
    }
}

fn set_up(
    Exports { list: plans, rules, git, report_changes, .. }: &Exports,
    is_audited: bool,
    caller: Option<(u32, u32)>,
    supervisor: BorrowedFd<'_>,
) -> Result<&'static Server> {
    jail::process::die_with_parent(supervisor)?;
    if let Some((uid, gid)) = caller {
        jail::map_root("self", uid, gid, false)?;
    }
    let failure = |plan: &ExportPlan| format!("cannot mount {}", plan.source.display());
    let open = |plan: &ExportPlan| {
        jail::files::bind_with(&plan.source, plan.is_recursive).with_context(|| failure(plan))
    };
    let mut slaves = if plans.iter().any(|plan| plan.is_slave) {
        let open_slaves = || plans.iter().filter(|plan| plan.is_slave).map(open).collect();
        jail::enter_namespaces_keeping::<Vec<_>>(open_slaves)?
    } else {
        jail::enter_namespaces().and(Ok(Vec::new()))?
    };
    rustix::process::umask(Mode::empty());
    let mut anchors = Vec::new();
    let bind = |plan: &ExportPlan| {
        let root = if plan.is_slave { slaves.remove(0) } else { open(plan)? };
        export(plan, root, &mut anchors).with_context(|| failure(plan))
    };
    let mut exports = plans.iter().map(bind).collect::<Result<Vec<_>>>()?;
    let store = plans.iter().any(|plan| plan.guards_git).then(|| jail::files::tmpfs(&PRIVATE_FILES));
    let store = store.transpose().context("cannot make a tmpfs for git's private files")?;
    let own_descriptors =
        jail::files::bind(Path::new("/proc/self/fd")).context("cannot bind /proc/self/fd")?;
    jail::files::enter_empty_root()?;
    let slaves = Vec::from_iter(exports.iter().filter(|it| it.is_slave).map(|it| it.root.as_fd()));
    jail::slaves::attach(&slaves).context("cannot receive the host's mounts")?;
    anchors
        .into_iter()
        .try_for_each(overmounts::Anchor::attach)
        .context("cannot hold read-only paths in place")?;
    rustix::process::fchdir(&own_descriptors)?;
    // Closing the descriptor would unmount it, which waits for an RCU grace period.
    std::mem::forget(own_descriptors);

    // The Sentry decides what a guest may do, so the modes of the files must not stop the gofer.
    let mut capabilities = CapabilitySet::DAC_OVERRIDE | CapabilitySet::FOWNER;
    if plans.iter().any(|plan| plan.writable && plan.owners == Owners::Unchanged) {
        capabilities |= CapabilitySet::CHOWN | CapabilitySet::FSETID;
        // Without it, only setcap(8) fails.
        capabilities |= rustix::thread::capabilities(None)?.permitted & CapabilitySet::SETFCAP;
    }
    jail::keep_only(capabilities)?;
    let roots = exports.iter().zip(plans).map(|(export, plan)| (export.root.as_fd(), plan.writable));
    let originals =
        exports.iter().filter_map(|export| Some((export.layer.as_ref()?.original().root.as_fd(), false)));
    let layers = exports.iter().filter_map(|export| export.layer.as_ref());
    let work = layers.flat_map(|layer| [(layer.work(), true), (layer.originals(), true)]);
    jail::files::allow_only(
        roots.chain(originals).chain(work).chain(store.iter().map(|store| (store.as_fd(), true))),
    )?;
    jail::raise_limits()?;
    let socket: &SupervisorSocket = Box::leak(Box::new(SupervisorSocket {
        socket: supervisor.try_clone_to_owned()?,
        sending: Mutex::new(()),
        server: OnceLock::new(),
        answers: OnceLock::new(),
        access_server: Mutex::new(None),
    }));
    exports
        .iter_mut()
        .for_each(|export| export.copy_access = Some(Arc::new(|files| socket.copy_access(files))));
    let policy = ServerPolicy {
        rules: rules.clone(),
        git: store.map(|store| Git::new(git.clone(), store)).transpose()?,
        git_listener: Some(Box::new(|notice| {
            socket.listen();
            socket.send(&Report::Git(notice))
        })),
        git_journal: Some(Box::new(|| socket.ask(&Report::Git(Notice::NeedsJournal))?.1)),
        approve_git_change: Some(Box::new(|proposal| {
            socket.ask(&Report::Git(Notice::Proposal(proposal))).is_some_and(|(is_yes, _)| is_yes)
        })),
        listener: Some(Box::new(|event| socket.send(&Report::File(event)))),
        report_changes: *report_changes,
        wait_for_audit_log: is_audited
            .then(|| Box::new(|| socket.ask(&Report::NeedsAuditLog).is_some_and(|it| it.0)) as _),
    };
    let server = Box::leak(Box::new(Server::new(exports, policy)?));
    let server = *socket.server.get_or_init(|| server);
    // With a longer time slice than the Sentry's workers, the gofer would be preempted at each reply, which costs two
    // more context switches.
    platform::host::prefer_low_latency();
    let has_sockets = plans.iter().any(|plan| plan.shares_sockets);
    jail::seccomp::install_filter(if has_sockets { allowed::GOFER_WITH_SOCKETS } else { allowed::GOFER })?;
    if is_audited {
        socket.listen();
    }
    // `apply` relies on what the search finds, so a snapshot is not taken at its word.
    for (index, plan) in plans.iter().enumerate() {
        if plan.layer.as_ref().is_some_and(|layer| layer.is_restored) {
            server.discover_for_layer(index).context("cannot search the workspace for repositories")?;
        }
    }
    Ok(server)
}

fn export(plan: &ExportPlan, mut root: OwnedFd, anchors: &mut Vec<overmounts::Anchor>) -> Result<Export> {
    let status = rustix::fs::fstat(&root)?;
    match FileType::from_raw_mode(status.st_mode) {
        FileType::Directory | FileType::RegularFile => {}
        FileType::CharacterDevice if rustix::fs::major(status.st_rdev) == MEMORY_DEVICES => {}
        _ => bail!("a host socket, FIFO or device cannot be shared"),
    }
    let prepare = |root: &OwnedFd| {
        plan.mount_points.iter().try_for_each(|point| {
            make_mount_point(
                root,
                &point.path,
                point.is_directory,
                &mut point.follows_dangling_links.then_some(MAX_LINKS),
            )
            .with_context(|| format!("cannot make {} in it", point.path.display()))
        })
    };
    if plan.overmounts.is_empty() || !FileType::from_raw_mode(status.st_mode).is_dir() {
        prepare(&root)?;
    } else {
        anchors.push(overmounts::apply(&mut root, &plan.overmounts, prepare)?);
    }
    jail::files::restrict(root.as_fd(), plan.writable && plan.layer.is_none())?;
    let mut served = Export::new(root, plan.source.clone(), plan.public, plan.owners);
    if let Some(layer) = &plan.layer {
        let mount = jail::files::bind(&layer.directory)?;
        jail::files::restrict(mount.as_fd(), true)?;
        served = served
            .under_layer(mount, std::fs::File::options().read(true).write(true).open(&layer.journal)?)?;
    }
    (served.guards_git, served.writable) = (plan.guards_git, plan.writable);
    (served.is_slave, served.shares_sockets) = (plan.is_slave, plan.shares_sockets);
    served.breaks_hard_links = plan.breaks_hard_links && plan.layer.is_none();
    Ok(served)
}

/// Creates a mount point and its missing parents. Symbolic links on the way belong to the image, and resolve within it.
/// With `links_left`, the target of a dangling one is created.
fn make_mount_point(
    root: &OwnedFd,
    path: &Path,
    is_directory: bool,
    links_left: &mut Option<u32>,
) -> rustix::io::Result<()> {
    let open_in_root = |path: &Path| overmounts::open_in_root(root, path);
    let missing: Vec<_> = path.ancestors().take_while(|path| open_in_root(path).is_err()).collect();
    for step in missing.into_iter().rev() {
        let (Some(parent), Some(name)) = (step.parent(), step.file_name()) else { continue };
        let (directory, is_directory) = (open_in_root(parent)?, is_directory || step != path);
        let made = if let Ok(target) = rustix::fs::readlinkat(&directory, name, Vec::new()) {
            let Some(left) = links_left else { return Ok(()) };
            *left = left.checked_sub(1).ok_or(rustix::io::Errno::LOOP)?;
            make_mount_point(
                root,
                &parent.join(OsStr::from_bytes(target.as_bytes())),
                is_directory,
                links_left,
            )
        } else if is_directory {
            rustix::fs::mkdirat(directory, name, Mode::from_raw_mode(0o755))
        } else {
            rustix::fs::mknodat(directory, name, FileType::RegularFile, Mode::from_raw_mode(0o644), 0)
        };
        // Another container of the same image may be starting.
        if made != Err(rustix::io::Errno::EXIST) {
            made?;
        }
    }
    Ok(())
}
