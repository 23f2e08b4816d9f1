//! Starting a process from outside the sandbox, signalling it and waiting for it.

use super::first_process::GivenStream;
use crate::auth::{Credentials, Ids};
use crate::base::Notify;
use crate::config::{Notice, ProcessConfig, Stream, Streams, WindowSize};
use crate::exec::{self, Failure, Request};
use crate::kernel::prelude::*;
use crate::kernel::seccomp::{Instruction, Program};
use crate::kernel::task::{Limits, NewTask, Process, Resources};
use crate::tty::Console;
use crate::vfs::{self, Access, FdTableUser, File, FsContext, Lookup, VfsPath};
use abi::file::{FileKind, OpenFlags};
use abi::process::WaitStatus;
use abi::resource::{Resource, Rlimit};
use abi::signal::{SigInfo, Signal, code};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

const DEFAULT_PATH: &[u8] = b"/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const MAX_PASSWD: usize = 1 << 20;

/// Each variant holds a one-line message that names the cause.
#[derive(Debug)]
pub enum SpawnError {
    /// A shell would exit with 127.
    NotFound(String),
    /// A shell would exit with 126.
    NotExecutable(String),
    Other(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Code(u8),
    Killed(Signal),
    /// Killed, with a core dump.
    Dumped(Signal),
}

/// A process that was started from outside the sandbox.
pub struct Child {
    pub(super) process: Arc<Process>,
    pub(super) unstarted: Mutex<Option<NewTask>>,
    pub(super) console: Option<Console>,
    pub(super) streams: Vec<GivenStream>,
    /// The supervisor itself sent `SIGSTOP`, so it needs no `Notice::Stopped`.
    pub(super) is_held: AtomicBool,
}

pub(super) fn failed(what: impl std::fmt::Display) -> impl FnOnce(Errno) -> SpawnError {
    move |error| SpawnError::Other(format!("{what}: {error}"))
}

/// Formats a name from the guest so that it is safe to print.
fn quoted(name: &[u8]) -> String {
    format!("{:?}", String::from_utf8_lossy(name))
}

impl super::Sandbox {
    /// Finds and loads a program. It runs once `Child::start` is called.
    pub async fn spawn(self, config: ProcessConfig, streams: Streams) -> Result<Child, SpawnError> {
        let is_init = config.is_init;
        let open = |task: &Task| {
            let is_job = streams.terminal.as_ref().is_some_and(|terminal| terminal.is_job);
            task.process.is_job.store(is_job && !is_init, SeqCst);
            let (console, given) = open_streams(task, streams)?;
            if is_init && console.is_some() {
                crate::fs::dev::add_console(task);
            }
            Ok((console, given))
        };
        let (new_task, (console, streams)) = self.load(config, open).await?;
        let process = new_task.task.process.clone();
        Ok(Child { process, unstarted: Some(new_task).into(), console, streams, is_held: false.into() })
    }

    /// Makes a process that is ready to start. `open_streams` gives it its descriptors.
    pub(super) async fn load<T>(
        self,
        config: ProcessConfig,
        open_streams: impl FnOnce(&Task) -> SysResult<T>,
    ) -> Result<(NewTask, T), SpawnError> {
        let kernel = self.kernel;
        kernel.listeners.rearm_limits();
        let resources = Resources {
            credentials: credentials(kernel, &config).into(),
            files: FdTableUser::new(kernel.vfs),
            fs: FsContext::new(kernel.vfs, config.umask),
            namespaces: kernel.initial_namespaces.clone(),
            space: None,
        };
        let new_task = Task::from_outside(kernel, resources, limits(kernel, &config)?, config.is_init)
            .map_err(failed("cannot make a process"))?;
        let task = new_task.task.clone();
        task.process
            .oom_score_adjustment
            .store(config.oom_score_adjustment, std::sync::atomic::Ordering::Relaxed);
        match set_up(&task, config, open_streams).await {
            Ok(streams) => Ok((new_task, streams)),
            Err(error) => {
                task.finish().await;
                Err(error)
            }
        }
    }
}

pub(super) fn credentials(kernel: &Kernel, config: &ProcessConfig) -> Credentials {
    let (sets, mut groups) = (config.capabilities, config.groups.clone());
    let [bounding, effective, permitted, inheritable, ambient] =
        [sets.bounding, sets.effective, sets.permitted, sets.inheritable, sets.ambient]
            .map(Caps::from_bits_truncate);
    groups.sort_unstable();
    Credentials {
        uid: Ids::all(config.uid),
        gid: Ids::all(config.gid),
        groups,
        effective,
        permitted,
        inheritable,
        bounding,
        ambient: ambient & permitted & inheritable,
        secure_bits: 0,
        no_new_privileges: config.no_new_privileges,
        ..Credentials::root(&kernel.initial_user_namespace)
    }
}

fn limits(kernel: &Kernel, config: &ProcessConfig) -> Result<Limits, SpawnError> {
    let mut limits = Limits::inherited(&kernel.config.limits);
    for limit in &config.limits {
        let resource = Resource::ALL.get(limit.resource as usize).or_errno(EINVAL);
        let set = resource
            .and_then(|resource| limits.set(*resource, Rlimit { soft: limit.soft, hard: limit.hard }, true));
        set.map_err(failed(format!(
            "cannot set resource limit {} to {}:{}",
            limit.resource, limit.soft, limit.hard
        )))?;
    }
    Ok(limits)
}

async fn set_up<T>(
    task: &Task,
    mut config: ProcessConfig,
    open_streams: impl FnOnce(&Task) -> SysResult<T>,
) -> Result<T, SpawnError> {
    let enter_as = |who: &Task| {
        task.fs().change_directory(who, vfs::resolve(who, Fd::CWD, &config.directory, Lookup::empty())?)
    };
    let entered = match enter_as(task) {
        // runc enters it before it changes user, and images rely on that, as with `WORKDIR /root` and a later `USER`.
        Err(EACCES) => enter_as(&Task::for_kernel(task.kernel)),
        entered => entered,
    };
    entered.map_err(failed(format!("cannot enter the working directory {}", quoted(&config.directory))))?;
    let streams = open_streams(task).map_err(failed("cannot set up the standard streams"))?;
    add_filter(task).map_err(failed("cannot apply the seccomp profile"))?;
    if variable(&config, b"HOME=").is_none() {
        let home = home_directory(task).await.unwrap_or(b"/".to_vec());
        config.environment.push([b"HOME=", &home[..]].concat());
    }
    let command = config.program.as_ref().or(config.arguments.first());
    let command = command.ok_or_else(|| SpawnError::Other("no command was given".into()))?;
    let (path, location) = find_program(task, command, variable(&config, b"PATH=").unwrap_or(DEFAULT_PATH))?;
    let request = Request {
        location,
        name: exec::base_name(&path),
        path: Some(path),
        arguments: config.arguments.iter().collect(),
        environment: config.environment.iter().collect(),
    };
    let program = exec::load(task, request).await.map_err(|failure| cannot_execute(command, failure))?;
    task.commit_exec(program).await.map_err(|error| cannot_execute(command, error.into()))?;
    Ok(streams)
}

fn add_filter(task: &Task) -> SysResult<()> {
    let words = task.kernel.config.filter.iter();
    let instructions: Vec<Instruction> = words.map(|word| zerocopy::transmute!(*word)).collect();
    if !instructions.is_empty() {
        task.add_filter(Program::new(&instructions)?, Default::default())?;
    }
    Ok(())
}

fn open_streams(task: &Task, streams: Streams) -> SysResult<(Option<Console>, Vec<GivenStream>)> {
    let (console, terminal) = streams.terminal.map(|host| Console::attach(task, host)).transpose()?.unzip();
    let mut files: Vec<Arc<File>> = Vec::new();
    for stream in streams.descriptors {
        let file = match stream {
            Stream::Null => crate::fs::dev::open_null(&task.kernel.memory_files, task),
            Stream::Host(fd) => crate::fd::import(task, &task.kernel.host_files, fd)?,
            Stream::SameAs(index) => files.get(index).or_errno(EBADF)?.clone(),
            Stream::Terminal => terminal.clone().or_errno(ENOTTY)?,
        };
        task.files().insert(task, file.clone(), false)?;
        files.push(file);
    }
    let given = |file| match &terminal {
        Some(terminal) if Arc::ptr_eq(terminal, file) => GivenStream::Terminal,
        _ => GivenStream::of(file),
    };
    Ok((console, files.iter().map(given).collect()))
}

fn variable<'a>(config: &'a ProcessConfig, prefix: &[u8]) -> Option<&'a [u8]> {
    config.environment.iter().find_map(|entry| entry.strip_prefix(prefix))
}

async fn home_directory(task: &Task) -> Option<Vec<u8>> {
    let file = vfs::open(task, Fd::CWD, b"/etc/passwd", OpenFlags::NONBLOCK, 0).await.ok()?;
    let mut text = vec![0; MAX_PASSWD];
    let length = file.read_at(task, 0, &mut text).ok()?;
    let uid = task.credentials().uid.real.to_string();
    text[..length].split(|byte| *byte == b'\n').find_map(|line| {
        match line.split(|byte| *byte == b':').collect::<Vec<_>>()[..] {
            [_, _, id, _, _, home, ..] if id == uid.as_bytes() && !home.is_empty() => Some(home.to_vec()),
            _ => None,
        }
    })
}

/// Searches `search_path` as a shell does: the first match that can be executed, or else the first that exists.
fn find_program(task: &Task, command: &[u8], search_path: &[u8]) -> Result<(Vec<u8>, VfsPath), SpawnError> {
    let resolve =
        |path: Vec<u8>| vfs::resolve(task, Fd::CWD, &path, Lookup::empty()).map(|location| (path, location));
    if command.contains(&b'/') {
        return match resolve(command.to_vec()) {
            // Container engines derive their exit status from the error text, and not all recognise that of `EISDIR`.
            Ok((_, location)) if location.is_directory() => {
                Err(cannot_execute(command, Failure { error: EACCES, cause: Some(EISDIR.to_string()) }))
            }
            found => found.map_err(|error| cannot_execute(command, error.into())),
        };
    }
    let paths = search_path
        .split(|byte| *byte == b':')
        .map(|directory| [if directory.is_empty() { b"." } else { directory }, b"/", command].concat());
    let mut fallback = None;
    for found in paths
        .filter_map(|path| resolve(path).ok())
        .filter(|found| found.1.inode().kind() == FileKind::Regular)
    {
        if found.1.check_access(task, Access::EXECUTE).is_ok() {
            return Ok(found);
        }
        fallback.get_or_insert(found);
    }
    fallback.ok_or_else(|| {
        SpawnError::NotFound(format!("exec {}: executable file not found in $PATH", quoted(command)))
    })
}

fn cannot_execute(command: &[u8], Failure { error, cause }: Failure) -> SpawnError {
    let message =
        format!("exec {}: {}{error}", quoted(command), cause.map(|cause| cause + ": ").unwrap_or_default());
    match error {
        ENOENT => SpawnError::NotFound(message),
        EAGAIN | ESRCH => SpawnError::Other(message),
        _ => SpawnError::NotExecutable(message),
    }
}

impl Child {
    /// In the sandbox's initial PID namespace.
    pub fn pid(&self) -> Pid {
        self.process.pid
    }

    pub fn start(&self) {
        self.unstarted.lock().take().into_iter().for_each(crate::syscalls::start);
    }

    /// Signals the process.
    pub fn signal(&self, signal: Signal) {
        self.noting_hold(signal, || {
            _ = self.process.send_signal(SigInfo::from_sender(signal, code::USER, 0, 0))
        });
        // A killed process that was never started must be started, since only a running task can exit.
        if self.process.state.lock().exit.is_some() {
            self.start();
        }
    }

    /// Signals its process group, as a terminal would.
    pub fn signal_group(&self, signal: Signal) {
        self.noting_hold(signal, || self.process.group().signal(signal));
    }

    fn noting_hold(&self, signal: Signal, send: impl FnOnce()) {
        self.is_held.fetch_or(signal == Signal::STOP, SeqCst);
        send();
        self.is_held.fetch_and(signal != Signal::CONT, SeqCst);
    }

    /// Calls `tell` when the process stops or wants different terminal input, until the process ends.
    pub async fn tell_notices(&self, tell: impl Fn(Notice)) {
        let is_job = self.process.is_job.load(SeqCst);
        let Some(console) = self.console.as_ref().filter(|console| is_job || console.is_shared()) else {
            return;
        };
        let (notify, all) = (Arc::new(Notify::default()), abi::poll::Events::all());
        let _watches =
            [&self.process.ended, &self.process.child_events].map(|it| it.watch(all, notify.clone()));
        let _watch = console.watch_wanted_input(notify.clone());
        let (mut told_stop, mut told_wanted) = (None, Default::default());
        while self.process.exit_status().is_none() {
            let wanted = console.wanted_input();
            if std::mem::replace(&mut told_wanted, wanted) != wanted {
                tell(Notice::Wants(wanted.0));
            }
            let stop =
                || (is_job && !self.is_held.load(SeqCst)).then(|| self.process.blocking_stop()).flatten();
            if stop().is_some_and(|stop| Some(stop) != told_stop) {
                console.drain().await;
                told_stop = stop();
                told_stop.inspect(|_| tell(Notice::Stopped));
            }
            notify.notified().await;
        }
    }

    pub fn resize_terminal(&self, size: WindowSize) {
        self.console.iter().for_each(|console| console.resize(size));
    }

    /// Waits for the process to end and for its terminal's last output to be relayed.
    pub async fn wait(&self) -> Exit {
        let notify = Arc::new(Notify::default());
        let _watch = self.process.ended.watch(abi::poll::Events::all(), notify.clone());
        let exit = loop {
            match self.process.exit_status() {
                Some(WaitStatus::Exited(code)) => break Exit::Code(code),
                Some(WaitStatus::Killed(signal)) => break Exit::Killed(signal),
                Some(WaitStatus::Dumped(signal)) => break Exit::Dumped(signal),
                _ => notify.notified().await,
            }
        };
        if let Some(console) = &self.console {
            console.drain().await;
        }
        exit
    }
}
