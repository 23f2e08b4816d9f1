//! containerd's shim for the runtime `io.containerd.cloison.v1`. There is one for each container.
//!
//! It mounts the root, connects the streams, reaps, and publishes events. The rest is up to the container's supervisor.
//!
//! The modules are declared in layer order, lowest first. Each may use only those before it.
#![forbid(unsafe_code)]

/// Small helpers for locks and errors.
mod util;

/// Logging programs.
mod logger;

/// A process's FIFOs and log file.
mod streams;

/// Events for containerd.
mod events;

/// OOM kills.
mod oom;

/// Statistics.
mod metrics;

/// A process of the container.
mod process;

/// Acting on the container.
mod runtime;

/// What the runtime supports.
mod info;

/// containerd's task API.
mod service;

use containerd_shim::publisher::RemotePublisher;
use containerd_shim::{Config, DeleteResponse, ExitSignal, Flags, Result, StartOpts};
use runtime::Runtime;
use std::process::ExitCode;
use std::sync::Arc;

const RUNTIME: &str = "io.containerd.cloison.v1";

struct Shim {
    runtime: Runtime,
    exit: Arc<ExitSignal>,
}

impl containerd_shim::Shim for Shim {
    type T = service::Service;

    fn new(_runtime: &str, flags: &Flags, _config: &mut Config) -> Self {
        Self { runtime: Runtime::new(flags), exit: Arc::default() }
    }

    fn start_shim(&mut self, options: StartOpts) -> Result<String> {
        let id = options.id.clone();
        let (pid, address) = containerd_shim::spawn(options, &id, Vec::new())?;
        containerd_shim::util::write_address(&address)?;
        containerd_shim::cgroup::adjust_oom_score(pid)?;
        Ok(address)
    }

    /// Cleans up after a shim that has gone.
    fn delete_shim(&mut self) -> Result<DeleteResponse> {
        let address = std::fs::read_to_string(self.runtime.bundle.join("address")).unwrap_or_default();
        address.strip_prefix("unix://").map(std::fs::remove_file);
        self.runtime.delete()?;
        let exited_at = Some(containerd_shim::util::timestamp()?).into();
        Ok(DeleteResponse { exit_status: process::KILLED, exited_at, ..Default::default() })
    }

    fn wait(&mut self) {
        self.exit.wait();
    }

    fn create_task_service(&self, publisher: RemotePublisher) -> Self::T {
        let events = events::Events::new(publisher, &self.runtime.namespace);
        service::Service::new(self.runtime.clone(), events, self.exit.clone())
    }
}

fn main() -> ExitCode {
    match containerd_shim::parse(&Vec::from_iter(std::env::args_os().skip(1))) {
        Ok(Flags { version: true, .. }) => {
            println!("{} {}", env!("CARGO_PKG_NAME"), env!("CARGO_PKG_VERSION"))
        }
        Ok(Flags { info: true, .. }) => {
            if let Err(error) = info::print(RUNTIME) {
                eprintln!("{RUNTIME}: {error}");
                return ExitCode::FAILURE;
            }
        }
        _ => containerd_shim::run::<Shim>(RUNTIME, None),
    }
    ExitCode::SUCCESS
}
