//! The command line, but for each verb's own arguments.

use crate::failure::OWN_FAILURE;
use crate::verbs;
use clap::{Args, Parser, Subcommand, ValueEnum};
use std::path::PathBuf;

const EXAMPLES: &str = "\
Examples:
  cloison do -- python3 -m pytest     Run the tests of the project in this directory
  cloison do bash                     Look around in a sandbox
  cloison run --bundle ./bundle web   Run an OCI bundle
  cloison doctor                      See what this host supports";

/// Runs programs on a kernel of their own
#[derive(Parser)]
#[command(name = "cloison", version, after_help = EXAMPLES)]
pub struct Cli {
    #[command(flatten)]
    pub global: Global,
    #[command(subcommand)]
    pub verb: Verb,
}

#[derive(Args)]
#[command(next_help_heading = "Global options")]
pub struct Global {
    /// How the guest's syscalls are caught
    #[arg(long, global = true, value_enum, default_value_t = PlatformName::Seccomp)]
    pub platform: PlatformName,
    /// Print each of the guest's syscalls with its result
    #[arg(long, global = true)]
    pub strace: bool,
    /// Print debugging messages, and each unsupported feature that the guest asks for
    #[arg(long, global = true)]
    pub debug: bool,
    /// Where the state of containers is kept [default: /run/cloison, or $XDG_RUNTIME_DIR/cloison]
    #[arg(long, global = true, value_name = "DIR")]
    pub root: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum PlatformName {
    Seccomp,
    Ptrace,
}

#[derive(Subcommand)]
pub enum Verb {
    /// Run a command in a sandbox that can change only the current directory
    Do(Box<verbs::do_command::Arguments>),
    /// Show the changes that wait in a review
    Diff(verbs::review::DiffArguments),
    /// Write a review's changes to the workspace
    Apply(verbs::review::ApplyArguments),
    /// Drop a review's changes
    Discard(verbs::review::DiscardArguments),
    /// Work with policy files
    Policy(verbs::policy::Arguments),
    /// Run an OCI bundle in the foreground
    Run(verbs::run::Arguments),
    /// Remove a container
    Delete(verbs::delete::Arguments),
    /// Say what this host supports, and what to change
    Doctor,
    /// Print a shell's completion script
    Completions(verbs::completions::Arguments),
}

impl Cli {
    /// The error is the exit status, once help or a complaint has been printed.
    pub fn from_arguments() -> Result<Self, u8> {
        Self::try_parse().map_err(|error| {
            let _ = error.print();
            if error.use_stderr() { OWN_FAILURE } else { 0 }
        })
    }
}

impl Global {
    pub fn backend(&self) -> platform::Backend {
        match self.platform {
            PlatformName::Seccomp => platform::Backend::Seccomp,
            PlatformName::Ptrace => platform::Backend::Ptrace,
        }
    }
}
