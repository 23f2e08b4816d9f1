//! A logging program that a `binary://` address names, as nerdctl's does.
//!
//! It reads the output from descriptor 3 and the errors from 4, and closes 5 once it is ready. The address's query is its
//! arguments.

use crate::util::failed;
use containerd_shim::Result;
use containerd_shim::monitor::{Topic, monitor_subscribe, wait_pid};
use rustix::event::{PollFd, PollFlags, Timespec};
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::process::Command;
use std::thread::JoinHandle;

const READY_TIMEOUT: Timespec = Timespec { tv_sec: 30, tv_nsec: 0 };
/// The standard library passes only three descriptors without `unsafe`, so a shell moves them.
const MOVE_DESCRIPTORS: &str = r#"exec "$@" 3<&0 4<&1 5>&2 </dev/null >/dev/null 2>&1"#;

pub struct Logger {
    pub output: File,
    pub errors: File,
    /// Finishes when the program has exited, which it does at the end of both streams.
    pub exit: JoinHandle<()>,
}

impl Logger {
    /// `address` is without its scheme.
    pub fn start(address: &str, id: &str, namespace: &str) -> Result<Self> {
        let (path, query) = address.split_once('?').unwrap_or((address, ""));
        let path = percent_encoding::percent_decode_str(path).decode_utf8_lossy();
        let arguments = form_urlencoded::parse(query.as_bytes()).flat_map(|(name, value)| [name, value]);
        let exits = monitor_subscribe(Topic::Pid)?;
        let start = || {
            rustix::fs::access(&*path, rustix::fs::Access::EXEC_OK)?;
            let [(output_reader, output), (errors_reader, errors), (ready, ready_writer)] =
                [io::pipe()?, io::pipe()?, io::pipe()?];
            let pid = Command::new("/bin/sh")
                .args(["-c", MOVE_DESCRIPTORS, "sh", &path])
                .args(arguments.map(String::from))
                .env_clear()
                .envs([("CONTAINER_ID", id), ("CONTAINER_NAMESPACE", namespace)])
                .stdin(output_reader)
                .stdout(OwnedFd::from(errors_reader))
                .stderr(ready_writer)
                .spawn()?
                .id();
            let exit = std::thread::spawn(move || _ = wait_pid(pid as i32, exits));
            let wait =
                || rustix::event::poll(&mut [PollFd::new(&ready, PollFlags::IN)], Some(&READY_TIMEOUT));
            if rustix::io::retry_on_intr(wait)? == 0 {
                return Err(io::Error::from(io::ErrorKind::TimedOut));
            }
            Ok(Self { output: OwnedFd::from(output).into(), errors: OwnedFd::from(errors).into(), exit })
        };
        start().map_err(failed(format!("start the logger {path}")))
    }
}
