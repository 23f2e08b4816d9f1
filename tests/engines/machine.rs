//! Namespaces in which `machine.sh` has started an engine. Nothing in them outlives this.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use tempfile::TempDir;

/// In seconds, for one script.
const TIME_LIMIT: &str = "240";
const SCRIPTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/engines");

pub struct Machine {
    /// Its child is the namespaces' first process, which ends with its input.
    unshare: Child,
    scratch: TempDir,
}

impl Machine {
    pub fn start(engine: &str, runtime: &str) -> Self {
        assert!(rustix::process::geteuid().is_root(), "engines need root");
        // Short, since sockets go in it.
        let scratch = tempfile::Builder::new().prefix("engine").tempdir_in("/var/tmp").unwrap();
        let mut command = Command::new("unshare");
        command.args(["--net", "--ipc", "--uts", "--pid", "--mount-proc", "--kill-child", "setsid", "bash"]);
        command.arg(Path::new(SCRIPTS).join("machine.sh")).args([
            engine,
            runtime,
            env!("CARGO_BIN_EXE_cloison"),
        ]);
        command.env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").current_dir(&scratch);
        let mut machine =
            Self { unshare: command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap(), scratch };
        let mut lines = BufReader::new(machine.unshare.stdout.take().unwrap()).lines().map_while(Result::ok);
        assert!(lines.any(|line| line == "ready"), "{engine} did not start");
        machine
    }

    /// What a script prints, its errors included, and its exit status unless that is 0.
    pub fn shell(&self, script: &str) -> String {
        let (namespaces, log) =
            (format!("/proc/{}/ns", self.unshare.id()), self.scratch.path().join("printed"));
        let output = fs::File::create(&log).unwrap();
        let mut command = Command::new("/usr/bin/nsenter");
        command.args(
            ["net", "ipc", "uts", "mnt", "pid_for_children"]
                .iter()
                .zip(["net", "ipc", "uts", "mount", "pid"])
                .map(|(file, option)| format!("--{option}={namespaces}/{file}")),
        );
        command.args(["/usr/bin/timeout", "--signal=KILL", TIME_LIMIT, "/bin/bash", "-ec"]);
        command.arg(format!(". {}/environment; trap tidy EXIT\n{script}", self.scratch.path().display()));
        let status = command
            .env_clear()
            .stdin(Stdio::null())
            .stdout(output.try_clone().unwrap())
            .stderr(output)
            .status();
        let printed = String::from_utf8_lossy(&fs::read(&log).unwrap()).replace('\r', "");
        fs::remove_file(log).unwrap();
        match status.unwrap() {
            status if status.success() => printed.trim_end().into(),
            status => format!("{printed}{status}"),
        }
    }
}

fn subdirectories(path: &Path) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(path).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path())
}

fn remove_cgroup(path: &Path) {
    subdirectories(path).for_each(|child| remove_cgroup(&child));
    // A frozen process does not die.
    let _ = fs::write(path.join("freezer.state"), "THAWED");
    let started = Instant::now();
    while fs::remove_dir(path).is_err() && path.exists() && started.elapsed() < Duration::from_secs(5) {
        std::thread::sleep(Duration::from_millis(10));
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        drop(self.unshare.stdin.take());
        let (root, name) = (Path::new("/sys/fs/cgroup"), self.scratch.path().file_name().unwrap());
        subdirectories(root).chain([root.into()]).for_each(|hierarchy| remove_cgroup(&hierarchy.join(name)));
        let _ = self.unshare.wait();
    }
}
