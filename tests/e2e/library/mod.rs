//! Sandboxes that a program starts and drives through the library, with no command line.

use crate::harness::*;
use cloison::client::protocol::{Exit, ExitStatus, ProcessSpec};
use cloison::client::{Client, ErrorKind, Result, Streams};
use cloison::{Backend, Launcher, Policy};
use std::io::read_to_string;

/// Set for the copy of this program that runs a test's body: the path of the `cloison` binary.
const BINARY: &str = "CLOISON_TEST_BINARY";

/// Like `test!`, but the body runs in a process of the scene's caller, in its workspace, and is given a `Launcher`.
macro_rules! library_test {
    ($name:ident, $body:expr) => {
        mod $name {
            use super::*;

            #[test]
            fn seccomp() {
                in_each_caller("seccomp", |scene| run_again(scene, module_path!()), $body);
            }

            #[test]
            fn ptrace() {
                in_each_caller("ptrace", |scene| run_again(scene, module_path!()), $body);
            }
        }
    };
}

mod files;
mod freezer;
/// Like `library_test!`, on the default back end alone.
macro_rules! seccomp_library_test {
    ($name:ident, $body:expr) => {
        mod $name {
            use super::*;

            #[test]
            fn seccomp() {
                in_each_caller("seccomp", |scene| run_again(scene, module_path!()), $body);
            }
        }
    };
}

mod changes;
mod held;
mod processes;
mod protocol;
mod sandboxes;

fn in_each_caller(platform: &'static str, run_again: fn(&Scene), body: fn(&Launcher)) {
    let Some(binary) = std::env::var_os(BINARY) else { return Scene::for_each_caller(platform, run_again) };
    let backend = if platform == "ptrace" { Backend::Ptrace } else { Backend::Seccomp };
    let launcher = Launcher { state_root: Some("../state".into()), backend, ..Launcher::new(binary) };
    // The body has a thread of its own, so the process has at least two.
    std::thread::scope(|scope| scope.spawn(|| body(&launcher)).join()).unwrap();
    // Each sandbox must have gone with its client.
    eventually(|| launcher.list().unwrap().is_empty());
}

fn run_again(scene: &Scene, module: &str) {
    let name = format!("{}::{}", module.split_once("::").unwrap().1, scene.platform);
    let output = run(scene.host(TEST_PROGRAM).args(["--exact", &name]).env(BINARY, &scene.binary)).output();
    assert!(output.contains("1 passed"), "{output}");
}

fn start(launcher: &Launcher) -> Client {
    launcher.start(&Policy::default()).unwrap()
}

fn shell_spec(script: &str) -> ProcessSpec {
    ProcessSpec::new(["sh", "-ec", script])
}

/// How a process ends, and what it writes to standard output and then to standard error.
fn outcome(sandbox: &Client, spec: ProcessSpec) -> (Exit, String) {
    let (streams, pipes) = Streams::pipes().unwrap();
    let process = sandbox.exec(spec, streams).unwrap();
    drop(pipes.stdin);
    let output = read_to_string(pipes.stdout).unwrap() + &read_to_string(pipes.stderr).unwrap();
    (process.wait().unwrap(), output.trim_end().into())
}

/// The output of a script that must succeed.
#[track_caller]
fn shell(sandbox: &Client, script: &str) -> String {
    let (exit, output) = outcome(sandbox, shell_spec(script));
    assert_eq!(exit.status, ExitStatus::Exited(0), "{output}");
    output
}

#[track_caller]
fn assert_error<T>(result: Result<T>, kind: ErrorKind, cause: &str) {
    let error = result.err().expect("it succeeded");
    assert!(error.kind == kind && error.message.contains(cause), "{error:?}");
}
