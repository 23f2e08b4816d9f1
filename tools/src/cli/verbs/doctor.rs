//! `cloison doctor`. Only a real `cloison do` decides whether something works, so the two cannot disagree.

use crate::host::{namespaces::SEE_DOCTOR, sysctl};
use crate::jail::files::landlock_version;
use anyhow::{Context, Result};
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

const OLDEST_KERNEL: (u32, u32) = (5, 15);

enum Finding {
    Good(String),
    /// Sandboxes can run, but slower, or with fewer layers or flags. The text says what to change.
    Weak(String),
    /// No sandbox runs. The text says what to change.
    Bad(String),
}

use Finding::*;

fn kernel() -> Finding {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().unwrap_or(0));
    if (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)) >= OLDEST_KERNEL {
        Good(format!("Linux {release}"))
    } else {
        Weak(format!("Linux {release}: upgrade to {}.{} or later", OLDEST_KERNEL.0, OLDEST_KERNEL.1))
    }
}

fn landlock() -> Finding {
    match landlock_version() {
        None => {
            Weak("not enabled, so the jail has one layer less: add landlock to the kernel's lsm= list".into())
        }
        Some(1) => Weak("version 1, too old for the gofer: upgrade to Linux 5.19".into()),
        Some(version) => Good(format!("version {version}")),
    }
}

fn at_least(name: &str, wanted: u64) -> Finding {
    match sysctl(name) {
        Some(value) if value >= wanted => Good(value.to_string()),
        value => {
            Weak(format!("{}, which slows file lookups: run `sysctl -w {name}={wanted}`", value.unwrap_or(0)))
        }
    }
}

fn descriptors() -> Finding {
    match rustix::process::getrlimit(rustix::process::Resource::Nofile).maximum {
        Some(limit @ ..4096) => Weak(format!("at most {limit}: raise the hard limit (ulimit -Hn) to 4096")),
        limit => Good(limit.map_or("unlimited".into(), |limit| format!("at most {limit}"))),
    }
}

/// Runs `cloison do` with these flags in an empty workspace, and returns the cause if it fails.
fn try_sandbox(flags: &[&str]) -> Result<Result<(), String>> {
    let workspace = tempfile::tempdir().context("cannot make a temporary directory")?;
    let mut command = Command::new("/proc/self/exe");
    command.arg("do").args(flags).current_dir(&workspace).stdin(Stdio::null());
    if Path::new("/bin/sh").exists() {
        command.args(["--", "/bin/sh", "-c", "(: >file)"]);
    } else {
        let binary = std::env::current_exe().context("cannot find cloison's own path")?;
        command.arg("--ro").arg(&binary).arg("--").arg(&binary).arg("--version");
    }
    let output = command.output().context("cannot run cloison again")?;
    // Warnings come before the error.
    let errors = String::from_utf8_lossy(&output.stderr);
    let cause =
        errors.lines().next_back().map(|line| line.trim_start_matches("cloison: ").replace(SEE_DOCTOR, ""));
    Ok(if output.status.success() { Ok(()) } else { Err(cause.unwrap_or(output.status.to_string())) })
}

fn back_end(name: &str) -> Result<Finding> {
    Ok(try_sandbox(&["--platform", name])?.map_or_else(Bad, |()| Good("a sandbox runs".into())))
}

fn limit(platform: &str, flag: &str, value: &str) -> Result<Finding> {
    let outcome = try_sandbox(&["--platform", platform, flag, value])?;
    Ok(outcome.map_or_else(Weak, |()| Good("a cgroup enforces it".into())))
}

/// Exits with 1 unless `cloison do` works with its default flags.
pub fn run() -> Result<u8> {
    let (seccomp, ptrace) = match (back_end("seccomp")?, back_end("ptrace")?) {
        (Bad(cause), ptrace @ Good(_)) if !cause.contains("--platform ptrace") => {
            (Bad(format!("{cause}: use --platform ptrace")), ptrace)
        }
        (seccomp @ Good(_), Bad(cause)) => (seccomp, Weak(cause)),
        both => both,
    };
    let status = u8::from(matches!(seccomp, Bad(_)));
    let working = [("seccomp", &seccomp), ("ptrace", &ptrace)].into_iter().find(|it| matches!(it.1, Good(_)));
    let mut limits = Vec::new();
    if let Some((platform, _)) = working {
        for (flag, value) in [("--memory", "256M"), ("--cpus", "1")] {
            limits.push((flag, limit(platform, flag, value)?));
        }
    }
    let findings = [
        ("kernel", kernel()),
        ("Landlock", landlock()),
        ("inotify instances", at_least("fs.inotify.max_user_instances", 128)),
        ("inotify watches", at_least("fs.inotify.max_user_watches", 65536)),
        ("descriptors", descriptors()),
        ("--platform seccomp", seccomp),
        ("--platform ptrace", ptrace),
    ];
    for (subject, finding) in findings.into_iter().chain(limits) {
        let (verdict, text) = match finding {
            Good(text) => ("ok", text),
            Weak(text) => ("warning", text),
            Bad(text) => ("FAILED", text),
        };
        writeln!(std::io::stdout(), "{verdict:8} {subject:19} {text}").context("cannot write")?;
    }
    Ok(status)
}
