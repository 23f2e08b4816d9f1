//! `cloison doctor`

use crate::host::sysctl;
use crate::jail::files::landlock_version;
use anyhow::{Context, Result};
use std::io::Write;
use std::process::{Command, Stdio};

const OLDEST_KERNEL: (u32, u32) = (5, 15);

enum Finding {
    Good(String),
    /// Sandboxes run, but slower or with fewer layers. The text says what to change.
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
        Bad(format!("Linux {release}: upgrade to {}.{} or later", OLDEST_KERNEL.0, OLDEST_KERNEL.1))
    }
}

fn namespaces() -> Finding {
    for kind in ["user", "pid", "mnt", "net", "ipc", "uts"] {
        let name = format!("user.max_{kind}_namespaces");
        if sysctl(&name) == Some(0) {
            return Bad(format!("{kind} namespaces are off: run `sysctl -w {name}=16384`"));
        }
    }
    if crate::host::is_privileged() {
        Good("not restricted by a sysctl".into())
    } else if sysctl("kernel.unprivileged_userns_clone") == Some(0) {
        Bad("only root may make them: run `sysctl -w kernel.unprivileged_userns_clone=1`".into())
    } else if sysctl("kernel.apparmor_restrict_unprivileged_userns") == Some(1) {
        Weak(
            "AppArmor restricts them: if sandboxes fail, give cloison a profile with the rule `userns,`"
                .into(),
        )
    } else {
        Good("not restricted by a sysctl".into())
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

fn tracing() -> Finding {
    match sysctl("kernel.yama.ptrace_scope") {
        Some(scope @ 2..) => Bad(format!("Yama's scope {scope} hides it: set kernel.yama.ptrace_scope to 1")),
        _ => Good("a process may reach its children's".into()),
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

/// Checks a back end by running a sandbox on it.
fn sandbox(platform: &str) -> Result<Finding> {
    let output = Command::new("/proc/self/exe")
        .args([
            "--platform",
            platform,
            "do",
            "--workspace",
            "/usr",
            "--ro",
            "/usr",
            "--",
            "/bin/sh",
            "-c",
            ":",
        ])
        .stdin(Stdio::null())
        .output()
        .context("cannot run cloison again")?;
    let errors = String::from_utf8_lossy(&output.stderr);
    let cause = errors.lines().next().unwrap_or("it fails").trim_start_matches("cloison: ");
    Ok(if output.status.success() {
        Good("a sandbox runs".into())
    } else {
        Bad(cause.replace(" (see `cloison doctor`)", ""))
    })
}

/// Exits with 1 unless `cloison do` works with its default flags.
pub fn run() -> Result<u8> {
    let (seccomp, ptrace) = match (sandbox("seccomp")?, sandbox("ptrace")?) {
        (Bad(cause), ptrace @ Good(_)) => (Bad(format!("{cause}: use --platform ptrace")), ptrace),
        (seccomp @ Good(_), Bad(cause)) => (seccomp, Weak(cause)),
        both => both,
    };
    let status = u8::from(matches!(seccomp, Bad(_)));
    let findings = [
        ("kernel", kernel()),
        ("namespaces", namespaces()),
        ("guest memory", tracing()),
        ("Landlock", landlock()),
        ("inotify instances", at_least("fs.inotify.max_user_instances", 128)),
        ("inotify watches", at_least("fs.inotify.max_user_watches", 65536)),
        ("descriptors", descriptors()),
        ("--platform seccomp", seccomp),
        ("--platform ptrace", ptrace),
    ];
    for (subject, finding) in findings {
        let (verdict, text) = match finding {
            Good(text) => ("ok", text),
            Weak(text) => ("warning", text),
            Bad(text) => ("FAILED", text),
        };
        writeln!(std::io::stdout(), "{verdict:8} {subject:19} {text}").context("cannot write")?;
    }
    Ok(status)
}
