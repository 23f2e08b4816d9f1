//! The `cloison` command. The same binary is the supervisor, the Sentry and the gofers.
//!
//! A verb turns its input into a `Plan`. The supervisor starts a gofer and a Sentry for it, each of which jails
//! itself, and then stands in for the guest towards whoever ran the command.

mod audit;
mod cgroup;
mod cli;
mod container;
mod control;
mod failure;
mod git;
mod host;
mod jail;
mod logging;
mod network;
mod oci;
mod plan;
mod policy;
mod review;
mod rlimits;
mod roles;
mod supervisor;
mod trust;
mod unsaved;
mod verbs;

use cli::{Cli, Verb};

fn main() {
    extern "C" fn run_and_exit() {
        std::process::exit(run().into())
    }
    rlimits::leave_small_stack(run_and_exit);
    run_and_exit()
}

/// Not inlined, since its frame is what a small stack has no room for.
#[inline(never)]
fn run() -> u8 {
    failure::exit_on_panic();
    let Cli { global, verb } = match Cli::from_arguments() {
        Ok(cli) => cli,
        Err(status) => return status,
    };
    if let Err(error) = logging::start(&global) {
        return logging::fail(error);
    }
    let starts_sandbox = matches!(verb, Verb::Do(_) | Verb::Run(_) | Verb::Create(_));
    let outcome = match verb {
        Verb::Do(arguments) => verbs::do_command::run(&global, *arguments),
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
        Verb::VerifyPack(arguments) => git::packs::verify(arguments),
        Verb::Policy(arguments) => verbs::policy::run(arguments),
        Verb::Create(arguments) => verbs::create::run(&global, arguments),
        Verb::Start(target) => verbs::start::run(&global, target),
        Verb::Exec(arguments) => verbs::exec::run(&global, arguments),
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
        .map_err(host::name_shortage)
        .map_err(|error| if starts_sandbox { rlimits::add_hint(error) } else { error })
        .unwrap_or_else(logging::fail)
}
