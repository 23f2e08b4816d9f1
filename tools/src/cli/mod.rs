//! The command line. Only this module prints or chooses an exit status.

mod detach;
mod engine;
mod flags;
mod logger;
mod verbs;

use crate::container::StateRoot;
use crate::failure::OWN_FAILURE;
use crate::host::{self, rlimits};
use crate::oci;
use crate::plan::SentryOptions;
use clap::{ArgAction, Args, Command, FromArgMatches, Parser, Subcommand, ValueEnum};
use std::ffi::OsString;
use std::path::PathBuf;

const EXAMPLES: &str = "\
Examples:
  cloison do -- python3 -m pytest     Run the tests of the project in this directory
  cloison do bash                     Look around in a sandbox
  cloison run --bundle ./bundle web   Run an OCI bundle
  cloison doctor                      See what this host supports";

/// What `--version` prints, in the form that Docker parses.
const LONG_VERSION: &str = concat!("version ", env!("CARGO_PKG_VERSION"));

/// Runs programs on a kernel of their own
#[derive(Parser)]
#[command(name = "cloison", version, long_version = LONG_VERSION, after_help = EXAMPLES)]
struct Cli {
    #[command(flatten)]
    global: Global,
    #[command(subcommand)]
    verb: Verb,
}

#[derive(Args)]
#[command(next_help_heading = "Global options")]
struct Global {
    /// How the guest's syscalls are caught
    #[arg(long, global = true, value_enum, default_value_t = PlatformName::Seccomp)]
    platform: PlatformName,
    /// Patch no code, and cache, guess and put off nothing. CLOISON_NO_FAST_PATHS=1 does the same
    #[arg(long, global = true)]
    no_fast_paths: bool,
    /// Print each of the guest's syscalls with its result
    #[arg(long, global = true, num_args = 0..=1, require_equals = true, value_name = "BOOL")]
    #[arg(action = ArgAction::Set, default_value = "false", default_missing_value = "true")]
    #[arg(hide_default_value = true, hide_possible_values = true)]
    strace: bool,
    /// Print debugging messages, and each unsupported feature that the guest asks for
    #[arg(long, global = true, num_args = 0..=1, require_equals = true, value_name = "BOOL")]
    #[arg(action = ArgAction::Set, default_value = "false", default_missing_value = "true")]
    #[arg(hide_default_value = true, hide_possible_values = true)]
    debug: bool,
    /// Where the state of containers is kept [default: /run/cloison, or $XDG_RUNTIME_DIR/cloison]
    #[arg(long, global = true, value_name = "DIR")]
    root: Option<PathBuf>,
    /// Where the policies are that containers may name [default: /etc/cloison/policies, or ~/.config/cloison/policies]
    #[arg(long, value_name = "DIR")]
    policy_dir: Option<PathBuf>,
    /// Append messages to this file, instead of standard error
    #[arg(long, value_name = "FILE")]
    log: Option<PathBuf>,
    /// The format of --log
    #[arg(long, value_enum, value_name = "FORMAT", default_value_t = LogFormat::Text)]
    log_format: LogFormat,
    /// Append what --debug and --strace print to this file, or to a new one in a directory that ends in /
    #[arg(long, value_name = "PATH")]
    debug_log: Option<String>,
    /// Have systemd make containers' cgroups
    #[arg(long)]
    systemd_cgroup: bool,
    /// As for runsc: `none` cuts containers off
    #[arg(long = "network", value_enum, value_name = "MODE", hide = true)]
    runsc_network: Option<RunscNetwork>,
    /// As for runc. Whether a cgroup can be had is always found out.
    #[arg(long = "rootless", value_parser = ["true", "false", "auto"], hide = true)]
    _rootless: Option<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum RunscNetwork {
    Sandbox,
    Host,
    None,
}

#[derive(Clone, Copy, ValueEnum)]
enum PlatformName {
    #[value(alias = "systrap", alias = "kvm")]
    Seccomp,
    Ptrace,
}

// Deferred, so that only the chosen verb's arguments are built.
#[derive(Subcommand)]
#[command(defer = true)]
enum Verb {
    /// Run a command in a sandbox that can change only the current directory
    Do(Box<verbs::do_command::Arguments>),
    /// Build an image from a Dockerfile, with each step in a sandbox
    Build(Box<verbs::build::Arguments>),
    /// List the reviews that wait
    Reviews(verbs::reviews::Arguments),
    /// Show the changes that wait in a review
    Diff(verbs::review::DiffArguments),
    /// Write a review's changes to the workspace
    Apply(verbs::review::ApplyArguments),
    /// Drop a review's changes
    Discard(verbs::review::DiscardArguments),
    /// Freeze a sandbox, cut it off, and save what it has done
    Quarantine(verbs::quarantine::Arguments),
    /// Summarise an audit log, and check that it is whole
    Audit(verbs::audit::Arguments),
    /// Test that a policy holds on this host, against decoys
    Verify(verbs::verify::Arguments),
    #[command(hide = true)]
    VerifyStage(verbs::verify::stage::Arguments),
    #[command(hide = true)]
    VerifyProbe(verbs::verify::probe::Arguments),
    #[command(hide = true)]
    VerifyPack {
        /// A file in `objects/pack` of a git directory
        index: PathBuf,
    },
    #[command(hide = true)]
    Supervise,
    #[command(hide = true)]
    CheckGit {
        /// The path of the journal that is the standard input
        journal: Option<PathBuf>,
    },
    #[command(hide = true)]
    ImageJob,
    #[command(hide = true)]
    PackReview {
        /// The review's directory
        directory: PathBuf,
    },
    /// Pull, push, list and remove images
    Image(verbs::image::Arguments),
    /// Save a sandbox, and list, remove, export and import snapshots
    Snapshot(verbs::snapshot::Arguments),
    /// Start copies of a named sandbox, with its processes, memory and files
    Fork(verbs::fork::Arguments),
    /// Serve sandboxes to E2B's SDKs
    Serve(Box<verbs::serve::Arguments>),
    /// Give an MCP client a sandbox as tools, over standard input and output
    Mcp(Box<verbs::mcp::Arguments>),
    /// Work with policy files
    Policy(verbs::policy::Arguments),
    /// Run an OCI bundle
    Run(verbs::run::Arguments),
    /// Make a container of an OCI bundle, ready to start
    Create(verbs::create::Arguments),
    /// Start a container that has been created
    Start(verbs::Target),
    /// Run another process in a named sandbox or a container
    Exec(verbs::exec::Arguments),
    /// Copy files between the host and a named sandbox or a container
    Cp(verbs::cp::Arguments),
    /// Send a signal to a container
    Kill(verbs::kill::Arguments),
    /// Remove a container
    Delete(verbs::delete::Arguments),
    /// Print a container's state as JSON
    State(verbs::Target),
    /// List the containers
    List(verbs::list::Arguments),
    /// List a container's processes
    Ps(verbs::ps::Arguments),
    /// Stop every process of a container
    Pause(verbs::Target),
    /// Let a paused container go on
    Resume(verbs::Target),
    /// Save a container in a directory
    Checkpoint(verbs::checkpoint::CheckpointArguments),
    /// Run an OCI bundle from a checkpoint
    Restore(verbs::checkpoint::RestoreArguments),
    /// Change a container's limits
    Update(verbs::update::Arguments),
    /// Print what a container uses, and when it runs out of memory
    Events(verbs::events::Arguments),
    /// Print what of the OCI specification is supported, as JSON
    Features,
    /// Write a config.json to start from
    Spec(verbs::spec::Arguments),
    /// Add cloison to an engine's configuration, or install its AppArmor profile
    Install(verbs::install::Arguments),
    /// Say what this host supports, and what to change
    Doctor,
    /// Print a shell's completion script
    Completions(verbs::completions::Arguments),
}

impl Cli {
    /// Parses the arguments. After it has printed help or a usage error, it fails with the status to exit with.
    fn from_arguments() -> Result<Self, u8> {
        let mut arguments = Vec::from_iter(std::env::args_os());
        // containerd gives this flag of `restore` a single dash. What follows `do` or `exec` may be a guest's command.
        if arguments.iter().take_while(|it| *it != "do" && *it != "exec").any(|it| it == "restore") {
            arguments
                .iter_mut()
                .filter(|it| *it == "-no-subreaper")
                .for_each(|it| *it = "--no-subreaper".into());
        }
        Self::parse_one_verb(&arguments).map_or_else(|| Self::try_parse_from(arguments), Ok).map_err(
            |error| {
                let _ = error.print();
                if error.use_stderr() { OWN_FAILURE } else { 0 }
            },
        )
    }

    /// Parses as if the first verb that is named were the only one. With all of them, clap copies the global options to
    /// each, which leaves the heap of every sandbox's processes full of holes.
    fn parse_one_verb(arguments: &[OsString]) -> Option<Self> {
        let name =
            arguments.iter().skip(1).filter_map(|it| it.to_str()).find(|it| Verb::has_subcommand(it))?;
        let verb = Verb::augment_subcommands(Command::new("")).find_subcommand(name)?.clone();
        let command = Global::augment_args(Command::new("cloison")).subcommand(verb);
        Self::from_arg_matches_mut(&mut command.try_get_matches_from(arguments).ok()?).ok()
    }
}

impl Global {
    fn state_root(&self) -> StateRoot {
        StateRoot(self.root.clone())
    }

    fn sentry_options(&self) -> SentryOptions {
        SentryOptions { backend: self.backend(), has_fast_paths: self.has_fast_paths(), strace: self.strace }
    }

    fn oci_options(&self) -> oci::Options {
        oci::Options {
            sentry: self.sentry_options(),
            policy_directory: self.policy_dir.clone(),
            systemd_cgroup: self.systemd_cgroup,
            no_network: self.runsc_network == Some(RunscNetwork::None),
        }
    }

    fn has_fast_paths(&self) -> bool {
        let is_unset = |value: OsString| value.is_empty() || value == "0";
        !self.no_fast_paths && std::env::var_os("CLOISON_NO_FAST_PATHS").is_none_or(is_unset)
    }

    fn backend(&self) -> platform::Backend {
        match self.platform {
            PlatformName::Seccomp => platform::Backend::Seccomp,
            PlatformName::Ptrace => platform::Backend::Ptrace,
        }
    }
}

/// Runs the command that this process's arguments name, and exits.
pub fn main() {
    extern "C" fn run_and_exit() {
        std::process::exit(run().into())
    }
    rlimits::switch_stack_if_small(run_and_exit);
    run_and_exit()
}

/// Not inlined, since its frame is too large for the small stack that `main` may start on.
#[inline(never)]
fn run() -> u8 {
    logger::exit_on_panic();
    let Cli { global, verb } = match Cli::from_arguments() {
        Ok(cli) => cli,
        Err(status) => return status,
    };
    if let Err(error) = logger::start(&global) {
        return logger::fail(error);
    }
    let starts_sandbox =
        matches!(verb, Verb::Do(_) | Verb::Fork(_) | Verb::Run(_) | Verb::Create(_) | Verb::Restore(_));
    let outcome = match verb {
        Verb::Do(arguments) => verbs::do_command::run(&global, *arguments),
        Verb::Build(arguments) => verbs::build::run(&global, *arguments),
        Verb::Run(arguments) => verbs::run::run(&global, arguments),
        Verb::Delete(arguments) => verbs::delete::run(&global, arguments),
        Verb::Reviews(arguments) => verbs::reviews::run(arguments),
        Verb::Diff(arguments) => verbs::review::diff(arguments),
        Verb::Apply(arguments) => verbs::review::apply(arguments),
        Verb::Discard(arguments) => verbs::review::discard(arguments),
        Verb::Quarantine(arguments) => verbs::quarantine::run(&global, arguments),
        Verb::Audit(arguments) => verbs::audit::run(arguments),
        Verb::Verify(arguments) => verbs::verify::run(&global, arguments),
        Verb::VerifyStage(arguments) => verbs::verify::stage::run(&global, arguments),
        Verb::VerifyProbe(arguments) => verbs::verify::probe::run(arguments),
        Verb::VerifyPack { index } => crate::git::packs::verify(index).map(|()| 0),
        Verb::Supervise => verbs::supervise::run(&global),
        Verb::CheckGit { journal } => crate::git::check::take_over(journal).map(|()| 0),
        Verb::ImageJob => crate::image::jailed::main(),
        Verb::Image(arguments) => verbs::image::run(arguments),
        Verb::Snapshot(arguments) => verbs::snapshot::run(&global, arguments),
        Verb::Fork(arguments) => verbs::fork::run(&global, arguments),
        Verb::Serve(arguments) => verbs::serve::run(&global, *arguments),
        Verb::Mcp(arguments) => verbs::mcp::run(&global, *arguments),
        Verb::PackReview { directory } => {
            crate::review::snapshot::pack_ignoring_modes(&directory).map(|()| 0)
        }
        Verb::Checkpoint(arguments) => verbs::checkpoint::checkpoint(&global, arguments),
        Verb::Restore(arguments) => verbs::checkpoint::restore(&global, arguments),
        Verb::Policy(arguments) => verbs::policy::run(arguments),
        Verb::Create(arguments) => verbs::create::run(&global, arguments),
        Verb::Start(target) => verbs::start::run(&global, target),
        Verb::Exec(arguments) => verbs::exec::run(&global, arguments),
        Verb::Cp(arguments) => verbs::cp::run(&global, arguments),
        Verb::Kill(arguments) => verbs::kill::run(&global, arguments),
        Verb::State(target) => verbs::list::state(&global, target),
        Verb::List(arguments) => verbs::list::run(&global, arguments),
        Verb::Ps(arguments) => verbs::ps::run(&global, arguments),
        Verb::Pause(target) => verbs::pause::pause(&global, target),
        Verb::Resume(target) => verbs::pause::resume(&global, target),
        Verb::Update(arguments) => verbs::update::run(&global, arguments),
        Verb::Events(arguments) => verbs::events::run(&global, arguments),
        Verb::Features => verbs::features::run(),
        Verb::Spec(arguments) => verbs::spec::run(arguments),
        Verb::Install(arguments) => verbs::install::run(arguments),
        Verb::Doctor => verbs::doctor::run(),
        Verb::Completions(arguments) => verbs::completions::run(arguments),
    };
    outcome
        .map_err(host::explain_host_limit)
        .map_err(|error| if starts_sandbox { rlimits::add_hint(error) } else { error })
        .unwrap_or_else(logger::fail)
}
