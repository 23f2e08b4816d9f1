//! Acts on the container, through its supervisor's socket or by running `cloison`.

use crate::streams::ChildStreams;
use crate::util::failed;
use client::Client;
use containerd_shim::monitor::{Topic, monitor_subscribe, wait_pid};
use containerd_shim::protos::types::mount::Mount;
use containerd_shim::{Error, Flags, Result, mount};
use rustix::fs::MemfdFlags;
use rustix::mount::UnmountFlags;
use serde_json::Value;
use std::ffi::OsStr;
use std::fs::File;
use std::io::Seek;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

const BINARY: &str = "cloison";
/// Holds a state directory for each of containerd's namespaces.
const ROOT: &str = "/run/containerd/cloison";

#[derive(Clone)]
pub struct Runtime {
    pub id: String,
    pub namespace: String,
    pub bundle: PathBuf,
}

/// The `cloison` beside the shim, or else that in `PATH`.
pub fn binary() -> PathBuf {
    let beside = std::env::current_exe().map(|own| own.with_file_name(BINARY)).ok();
    beside.filter(|path| path.exists()).unwrap_or(BINARY.into())
}

fn memory_file() -> Result<File> {
    Ok(rustix::fs::memfd_create("stream", MemfdFlags::CLOEXEC).map_err(failed("make a file"))?.into())
}

fn contents(mut file: File) -> Result<String> {
    file.rewind().and_then(|()| std::io::read_to_string(file)).map_err(failed("read cloison's output"))
}

/// Runs a command. The shim's monitor reaps every child, so the status comes from that.
fn succeeds(mut command: Command) -> Result<bool> {
    let exits = monitor_subscribe(Topic::Pid)?;
    let pid = command.spawn().map_err(failed("run cloison"))?.id();
    Ok(wait_pid(pid as i32, exits) == 0)
}

fn error_from_message(message: &str) -> Error {
    match message.trim().trim_start_matches("cloison: ") {
        "container not running" => Error::NotFoundError("process already finished".into()),
        message if message.starts_with("container does not exist") => Error::NotFoundError(message.into()),
        message => Error::Other(message.into()),
    }
}

impl Runtime {
    pub fn new(flags: &Flags) -> Self {
        // containerd starts a shim in its bundle, unless it names that.
        let bundle = std::env::current_dir().unwrap_or_default().join(&flags.bundle);
        Self { id: flags.id.clone(), namespace: flags.namespace.clone(), bundle }
    }

    fn root(&self) -> PathBuf {
        Path::new(ROOT).join(&self.namespace)
    }

    fn command(&self) -> Command {
        let mut command = Command::new(binary());
        command.arg("--root").arg(self.root());
        command
    }

    /// Sends a request to the container's supervisor.
    pub fn request<T>(&self, request: impl FnOnce(&Client) -> client::Result<T>) -> Result<T> {
        let client = Client::connect(&self.root().join(&self.id), Client::DEFAULT_TIMEOUT);
        client.and_then(|client| request(&client)).map_err(|error| error_from_message(&error.message))
    }

    /// Runs `cloison VERB... ID AFTER...`. It is for the verbs that run hooks, or must work without the supervisor.
    pub fn run_verb(&self, verb: &[&str], after: &[&str]) -> Result<()> {
        let errors = memory_file()?;
        let mut command = self.command();
        command.args(verb).args(["--", &self.id]).args(after).stdin(Stdio::null()).stdout(Stdio::null());
        command.stderr(errors.try_clone().map_err(failed("copy a descriptor"))?);
        if succeeds(command)? { Ok(()) } else { Err(error_from_message(&contents(errors)?)) }
    }

    /// Whether the engine uses the systemd driver, which shows in the form of the cgroup's path.
    fn wants_systemd(&self) -> bool {
        let config = std::fs::read(self.bundle.join("config.json")).unwrap_or_default();
        let config: Value = serde_json::from_slice(&config).unwrap_or_default();
        let path = config["linux"]["cgroupsPath"].as_str().unwrap_or_default();
        !path.contains('/') && path.split(':').count() == 3
    }

    /// Runs a verb that leaves a process behind, and returns its pid. `name` is for its files in the bundle.
    pub fn launch(&self, name: &str, verb: &[&OsStr], child_streams: ChildStreams) -> Result<u32> {
        let [log, pid_file] = ["log", "pid"].map(|suffix| self.bundle.join(format!("{name}.{suffix}")));
        let mut command = self.command();
        command.args(self.wants_systemd().then_some("--systemd-cgroup"));
        command.arg("--log").arg(&log).arg("--log-format=json").args(verb).arg("--pid-file").arg(&pid_file);
        command.args(
            child_streams
                .console_socket
                .iter()
                .flat_map(|path| ["--console-socket".as_ref(), path.as_os_str()]),
        );
        command
            .args(["--", &self.id])
            .stdin(child_streams.input)
            .stdout(child_streams.output)
            .stderr(child_streams.errors);
        if succeeds(command)? {
            return Ok(std::fs::read_to_string(pid_file).map_err(failed("read the pid file"))?.parse()?);
        }
        let log = std::fs::read_to_string(log).unwrap_or_default();
        let entry: Value = serde_json::from_str(log.lines().last().unwrap_or_default()).unwrap_or_default();
        Err(error_from_message(entry["msg"].as_str().unwrap_or("cloison failed, and did not say why")))
    }

    pub fn mount_root(&self, mounts: &[Mount]) -> Result<()> {
        let root = self.bundle.join("rootfs");
        std::fs::create_dir_all(&root).map_err(failed("make the root"))?;
        mounts.iter().try_for_each(|it| {
            let target = root.join(it.target.trim_start_matches('/'));
            mount::mount_rootfs(Some(&it.type_), Some(&it.source), &it.options, target)
        })
    }

    pub fn delete(&self) -> Result<()> {
        let deleted = self.run_verb(&["delete", "--force"], &[]);
        while rustix::mount::unmount(self.bundle.join("rootfs"), UnmountFlags::DETACH).is_ok() {}
        deleted
    }
}
