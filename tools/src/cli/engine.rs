//! The flags by which an engine gets hold of a process that it starts: its pid, its terminal and its descriptors.

use super::Global;
use super::detach::{self, Readiness};
use crate::container::{Launch, Mode};
use crate::plan::TerminalUse;
use anyhow::{Result, ensure};
use client::protocol::WindowSize;
use std::path::PathBuf;

#[derive(Default, clap::Args)]
pub struct EngineFlags {
    /// Write the id of the host process that acts for the guest's to this file
    #[arg(long, value_name = "FILE")]
    pub pid_file: Option<PathBuf>,
    /// Send the master of the process's terminal to this Unix socket
    #[arg(long, value_name = "PATH")]
    pub console_socket: Option<PathBuf>,
    /// Pass this many descriptors after standard error on to the process
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub preserve_fds: usize,
}

impl EngineFlags {
    /// Runs a container's supervisor, in this process or in a child as `mode` says. No other thread may be running.
    pub fn launch(&self, global: &Global, launch: Launch, id: &str, mode: Mode) -> Result<u8> {
        self.launch_noting(global, launch, id, mode, &mut false)
    }

    /// Like `launch`. If that fails, `may_have_run` says whether a guest may have run all the same.
    pub fn launch_noting(
        &self,
        global: &Global,
        launch: Launch,
        id: &str,
        mode: Mode,
        may_have_run: &mut bool,
    ) -> Result<u8> {
        let preserved = detach::preserved(self.preserve_fds)?;
        let is_detached = !matches!(mode, Mode::Foreground { .. });
        self.run(is_detached, (launch.plan.terminal, launch.console_size), |announce| {
            if mode == Mode::Background {
                let has_null_streams =
                    launch.plan.restore.as_ref().is_some_and(|restore| restore.has_null_streams);
                detach::release_streams(launch.plan.has_first_process() && !has_null_streams)?;
            }
            launch.run(&global.state_root(), id, mode, &preserved, &mut || {
                announce().map(|()| *may_have_run = true)
            })
        })
    }

    /// Runs `work` in this process, or in a detached child. `work` must call its argument once the guest process
    /// exists.
    pub fn run(
        &self,
        is_detached: bool,
        terminal: (TerminalUse, WindowSize),
        work: impl FnOnce(&mut (dyn FnMut() -> Result<()> + Send)) -> Result<u8>,
    ) -> Result<u8> {
        let needs_console = is_detached && terminal.0 == TerminalUse::Always;
        ensure!(
            self.console_socket.is_some() || !needs_console,
            "a detached terminal needs --console-socket"
        );
        ensure!(
            self.console_socket.is_none() || needs_console,
            "--console-socket is only for a detached process with a terminal"
        );
        let pid_file = self.pid_file.as_ref().map(std::path::absolute).transpose()?;
        let work = |readiness: &mut Readiness| {
            self.console_socket.iter().try_for_each(|socket| detach::open_console(socket, terminal.1))?;
            work(&mut || {
                pid_file
                    .iter()
                    .try_for_each(|path| detach::write_pid_file(path, rustix::process::getpid()))?;
                readiness.announce()
            })
        };
        if is_detached {
            detach::detach(self.preserve_fds, work).map(|_| 0)
        } else {
            work(&mut Readiness::default())
        }
    }
}
