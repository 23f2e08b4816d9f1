//! containerd's task API.

use crate::events::Events;
use crate::process::{KILLED, Process, State};
use crate::runtime::Runtime;
use crate::util::{failed, lock};
use crate::{metrics, oom};
use client::Client;
use containerd_shim::api::*;
use containerd_shim::monitor::{Topic, monitor_subscribe, wait_pid};
use containerd_shim::protos::events::task::*;
use containerd_shim::protos::protobuf::Message;
use containerd_shim::protos::shim::oci::CheckpointOptions;
use containerd_shim::protos::types::task::ProcessInfo;
use containerd_shim::{Error, ExitSignal, Result, Task, TtrpcContext, TtrpcResult, util};
use rustix::process::{Pid, Signal};
use serde_json::Value;
use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::fd::AsFd;
use std::os::unix::fs::DirBuilderExt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

pub struct Service {
    runtime: Runtime,
    events: Arc<Events>,
    exit: Arc<ExitSignal>,
    /// The processes, by their exec ids.
    processes: Arc<Mutex<HashMap<String, Arc<Process>>>>,
    execs: AtomicU64,
}

impl Service {
    pub fn new(runtime: Runtime, events: Events, exit: Arc<ExitSignal>) -> Self {
        Self { runtime, events: events.into(), exit, processes: Arc::default(), execs: 0.into() }
    }

    fn id(&self) -> String {
        self.runtime.id.clone()
    }

    fn find(&self, exec_id: &str) -> Result<Arc<Process>> {
        let process = lock(&self.processes).get(exec_id).cloned();
        process.ok_or_else(|| {
            Error::NotFoundError(format!("process {exec_id:?} of {} does not exist", self.id()))
        })
    }

    fn add(&self, process: Process) -> Result<Arc<Process>> {
        let (mut processes, process) = (lock(&self.processes), Arc::new(process));
        if processes.contains_key(&process.exec_id) {
            return Err(Error::FailedPreconditionError(format!(
                "process {:?} already exists",
                process.exec_id
            )));
        }
        processes.insert(process.exec_id.clone(), process.clone());
        Ok(process)
    }

    fn forget(&self, process: &Process) {
        lock(&self.processes).remove(&process.exec_id);
        for suffix in ["json", "log", "pid"] {
            let _ = std::fs::remove_file(self.runtime.bundle.join(format!("{}.{suffix}", process.name)));
        }
    }

    /// Runs the verb that leaves the process's host process behind, and starts a thread that publishes its exit.
    fn launch(&self, process: &Arc<Process>, state: &mut State, verb: &[&OsStr]) -> Result<()> {
        let (exits, name) = (monitor_subscribe(Topic::Pid)?, &process.name);
        let id = if process.is_first() { &self.runtime.id } else { &process.exec_id };
        let pid =
            state.streams.connect(&process.io, name, [id, &self.runtime.namespace], |child_streams| {
                self.runtime.launch(name, verb, child_streams)
            })?;
        state.pid = pid;
        let (events, container_id) = (self.events.clone(), self.id());
        let report_oom =
            move || events.publish(TaskOOM { container_id: container_id.clone(), ..Default::default() });
        let watcher = process.is_first().then(|| oom::OomWatcher::of(pid)).flatten().map(Arc::new);
        if let Some((watcher, report_oom)) = watcher.clone().zip(Some(report_oom.clone())) {
            std::thread::spawn(move || watcher.follow(report_oom));
        }
        let (events, container_id, process) = (self.events.clone(), self.id(), process.clone());
        let processes = self.processes.clone();
        std::thread::spawn(move || {
            let exit_status = wait_pid(pid as i32, exits) as u32;
            // containerd expects to hear of the first process last.
            if process.is_first() {
                let execs: Vec<_> = lock(&processes).values().filter(|it| !it.is_first()).cloned().collect();
                execs.iter().for_each(|exec| exec.wait_for_exec());
            }
            // Kubernetes says OOMKilled only if it hears of that first.
            if let Some(watcher) = watcher {
                watcher.check(report_oom);
                if watcher.has_reported() {
                    events.flush();
                }
            }
            let mut state = process.state();
            process.end(&mut state, exit_status);
            let id = if process.is_first() { container_id.clone() } else { process.exec_id.clone() };
            let exited_at = state.exited_at.clone();
            events.publish(TaskExit { container_id, id, pid, exit_status, exited_at, ..Default::default() });
        });
        Ok(())
    }

    fn change_status(
        &self,
        request: fn(&Client) -> client::Result<()>,
        status: Status,
        publish: impl FnOnce(),
    ) -> TtrpcResult<Empty> {
        let first = self.find("")?;
        let mut state = first.state();
        self.runtime.request(request)?;
        state.status = status;
        publish();
        Ok(Empty::new())
    }
}

impl Task for Service {
    fn create(&self, _: &TtrpcContext, request: CreateTaskRequest) -> TtrpcResult<CreateTaskResponse> {
        let CreateTaskRequest { bundle, rootfs, terminal, stdin, stdout, stderr, checkpoint, .. } = request;
        let io = TaskIO { stdin, stdout, stderr, terminal, ..Default::default() };
        let process = self.add(Process::new(String::new(), "init".into(), io.clone()))?;
        let (mut state, mut verb) =
            (process.state(), Vec::from(["create", "--bundle", &bundle].map(OsStr::new)));
        if !checkpoint.is_empty() {
            verb.extend(["--checkpoint", &checkpoint].map(OsStr::new));
        }
        if let Err(error) =
            self.runtime.mount_root(&rootfs).and_then(|()| self.launch(&process, &mut state, &verb))
        {
            self.forget(&process);
            self.runtime.delete().unwrap_or_else(|error| log::warn!("cannot clean up: {error}"));
            return Err(error.into());
        }
        let (container_id, io, pid) = (self.id(), Some(io).into(), state.pid);
        self.events.publish(TaskCreate {
            container_id,
            bundle,
            rootfs,
            io,
            checkpoint,
            pid,
            ..Default::default()
        });
        Ok(CreateTaskResponse { pid, ..Default::default() })
    }

    fn exec(&self, _: &TtrpcContext, request: ExecProcessRequest) -> TtrpcResult<Empty> {
        let ExecProcessRequest { exec_id, terminal, stdin, stdout, stderr, spec, .. } = request;
        self.find("")?;
        let name = format!("exec-{}", self.execs.fetch_add(1, Relaxed));
        let mut spec: Value = serde_json::from_slice(&spec.value).map_err(Error::from)?;
        spec.as_object_mut().map(|spec| spec.insert("terminal".into(), terminal.into()));
        std::fs::write(self.runtime.bundle.join(format!("{name}.json")), spec.to_string())
            .map_err(failed("write the process's file"))?;
        let io = TaskIO { stdin, stdout, stderr, terminal, ..Default::default() };
        self.add(Process::new(exec_id.clone(), name, io))?;
        self.events.publish(TaskExecAdded { container_id: self.id(), exec_id, ..Default::default() });
        Ok(Empty::new())
    }

    fn start(
        &self,
        _: &TtrpcContext,
        StartRequest { exec_id, .. }: StartRequest,
    ) -> TtrpcResult<StartResponse> {
        let (process, container_id) = (self.find(&exec_id)?, self.id());
        let mut state = process.state();
        if state.status != Status::CREATED {
            return Err(Error::FailedPreconditionError("the process has been started already".into()).into());
        }
        if process.is_first() {
            self.runtime.run_verb(&["start"], &[])?;
            self.events.publish(TaskStart { container_id, pid: state.pid, ..Default::default() });
        } else {
            let file = self.runtime.bundle.join(format!("{}.json", process.name));
            let verb = ["exec".as_ref(), "--detach".as_ref(), "--process".as_ref(), file.as_os_str()];
            self.launch(&process, &mut state, &verb)?;
            self.events.publish(TaskExecStarted {
                container_id,
                exec_id,
                pid: state.pid,
                ..Default::default()
            });
        }
        state.status = Status::RUNNING;
        Ok(StartResponse { pid: state.pid, ..Default::default() })
    }

    fn state(
        &self,
        _: &TtrpcContext,
        StateRequest { id, exec_id, .. }: StateRequest,
    ) -> TtrpcResult<StateResponse> {
        let process = self.find(&exec_id)?;
        let (TaskIO { stdin, stdout, stderr, terminal, .. }, state) = (process.io.clone(), process.state());
        Ok(StateResponse {
            id: if process.is_first() { id } else { exec_id.clone() },
            bundle: self.runtime.bundle.to_string_lossy().into(),
            pid: state.pid,
            status: state.status.into(),
            stdin,
            stdout,
            stderr,
            terminal,
            exit_status: state.exit_status,
            exited_at: state.exited_at.clone(),
            exec_id,
            ..Default::default()
        })
    }

    fn wait(&self, _: &TtrpcContext, request: WaitRequest) -> TtrpcResult<WaitResponse> {
        let process = self.find(&request.exec_id)?;
        let state = process.wait();
        Ok(WaitResponse {
            exit_status: state.exit_status,
            exited_at: state.exited_at.clone(),
            ..Default::default()
        })
    }

    fn kill(&self, _: &TtrpcContext, request: KillRequest) -> TtrpcResult<Empty> {
        let process = self.find(&request.exec_id)?;
        if process.is_first() {
            let verb: &[_] = if request.all { &["kill", "--all"] } else { &["kill"] };
            self.runtime.run_verb(verb, &[&request.signal.to_string()])?;
            return Ok(Empty::new());
        }
        let state = process.state();
        let pid = Pid::from_raw(state.pid as i32).filter(|_| state.status == Status::RUNNING);
        let pid = pid.ok_or(Error::NotFoundError("process already finished".into()))?;
        let signal = Signal::from_named_raw(request.signal as i32);
        let signal = signal.ok_or(Error::InvalidArgument(format!("unknown signal {}", request.signal)))?;
        rustix::process::kill_process(pid, signal).map_err(failed("signal the process"))?;
        Ok(Empty::new())
    }

    fn delete(&self, _: &TtrpcContext, request: DeleteRequest) -> TtrpcResult<DeleteResponse> {
        let process = self.find(&request.exec_id)?;
        {
            let mut state = process.state();
            match state.status {
                Status::STOPPED => {}
                Status::CREATED if process.is_first() => {}
                Status::CREATED => process.end(&mut state, KILLED),
                _ => return Err(Error::FailedPreconditionError("the process is running".into()).into()),
            }
        }
        if process.is_first() {
            self.runtime.delete()?;
        }
        let mut state = process.wait();
        std::mem::take(&mut state.streams).finish();
        self.forget(&process);
        let (pid, exit_status, exited_at) = (state.pid, state.exit_status, state.exited_at.clone());
        if process.is_first() {
            let (container_id, exited_at) = (self.id(), exited_at.clone());
            self.events.publish(TaskDelete {
                container_id,
                pid,
                exit_status,
                exited_at,
                ..Default::default()
            });
        }
        Ok(DeleteResponse { pid, exit_status, exited_at, ..Default::default() })
    }

    fn pause(&self, _: &TtrpcContext, _: PauseRequest) -> TtrpcResult<Empty> {
        let event = TaskPaused { container_id: self.id(), ..Default::default() };
        self.change_status(Client::pause, Status::PAUSED, || self.events.publish(event))
    }

    fn resume(&self, _: &TtrpcContext, _: ResumeRequest) -> TtrpcResult<Empty> {
        let event = TaskResumed { container_id: self.id(), ..Default::default() };
        self.change_status(Client::resume, Status::RUNNING, || self.events.publish(event))
    }

    fn checkpoint(&self, _: &TtrpcContext, request: CheckpointTaskRequest) -> TtrpcResult<Empty> {
        // Clients send runc's options, whatever the runtime.
        let options = CheckpointOptions::parse_from_bytes(&request.options.value).map_err(Error::from)?;
        let (first, path) = (self.find("")?, request.path);
        let _state = first.state();
        let made = std::fs::DirBuilder::new().recursive(true).mode(0o700).create(&path);
        let directory = made
            .and_then(|()| std::fs::File::open(&path))
            .map_err(failed("make the checkpoint's directory"))?;
        let save = client::protocol::Save { name: Some(path.clone()), exit: options.exit };
        self.runtime.request(|client| client.save(directory.as_fd(), save))?;
        self.events.publish(TaskCheckpointed {
            container_id: self.id(),
            checkpoint: path,
            ..Default::default()
        });
        Ok(Empty::new())
    }

    fn pids(&self, _: &TtrpcContext, _: PidsRequest) -> TtrpcResult<PidsResponse> {
        let processes = match self.runtime.request(Client::processes) {
            // A container that has ended has no processes.
            Err(Error::NotFoundError(_)) => Vec::new(),
            processes => processes?,
        };
        let processes = processes
            .iter()
            .map(|it| ProcessInfo { pid: it.host_pid as u32, ..Default::default() })
            .collect();
        Ok(PidsResponse { processes, ..Default::default() })
    }

    fn stats(&self, _: &TtrpcContext, _: StatsRequest) -> TtrpcResult<StatsResponse> {
        let stats = serde_json::to_value(self.runtime.request(Client::stats)?).map_err(Error::from)?;
        let stats = Some(util::convert_to_any(metrics::translate(&stats))?).into();
        Ok(StatsResponse { stats, ..Default::default() })
    }

    fn update(&self, _: &TtrpcContext, request: UpdateTaskRequest) -> TtrpcResult<Empty> {
        let resources = serde_json::from_slice(&request.resources.value).map_err(Error::from)?;
        self.runtime.request(|client| client.update(resources))?;
        Ok(Empty::new())
    }

    fn resize_pty(&self, _: &TtrpcContext, request: ResizePtyRequest) -> TtrpcResult<Empty> {
        self.find(&request.exec_id)?.state().streams.resize(request.height, request.width)?;
        Ok(Empty::new())
    }

    fn close_io(&self, _: &TtrpcContext, request: CloseIORequest) -> TtrpcResult<Empty> {
        self.find(&request.exec_id)?.state().streams.close_input();
        Ok(Empty::new())
    }

    fn connect(&self, _: &TtrpcContext, _: ConnectRequest) -> TtrpcResult<ConnectResponse> {
        let task_pid = self.find("").map_or(0, |first| first.state().pid);
        Ok(ConnectResponse { shim_pid: std::process::id(), task_pid, ..Default::default() })
    }

    fn shutdown(&self, _: &TtrpcContext, _: ShutdownRequest) -> TtrpcResult<Empty> {
        if self.find("").is_err() {
            self.events.flush();
            self.exit.signal();
        }
        Ok(Empty::new())
    }
}
