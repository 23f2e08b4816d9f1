//! The `cloison` command. The same binary is the supervisor, the Sentry and the gofers.
//!
//! A verb turns its input into a `Plan`. The supervisor starts a gofer and a Sentry for it, each of which jails
//! itself, and then stands in for the guest towards whoever ran the command.

mod cli;
mod control;
mod failure;
mod host;
mod jail;
mod logging;
mod network;
mod oci;
mod plan;
mod policy;
mod review;
mod roles;
mod supervisor;
mod verbs;

use cli::{Cli, Verb};
use std::process::ExitCode;

fn main() -> ExitCode {
    let Cli { global, verb } = match Cli::from_arguments() {
        Ok(cli) => cli,
        Err(status) => return status.into(),
    };
    logging::start(&global);
    let outcome = match verb {
        Verb::Do(arguments) => verbs::do_command::run(&global, *arguments),
        Verb::Run(arguments) => verbs::run::run(&global, arguments),
        Verb::Delete(arguments) => verbs::delete::run(&global, arguments),
        Verb::Diff(arguments) => verbs::review::diff(arguments),
        Verb::Apply(arguments) => verbs::review::apply(arguments),
        Verb::Discard(arguments) => verbs::review::discard(arguments),
        Verb::Policy(arguments) => verbs::policy::run(arguments),
        Verb::Doctor => verbs::doctor::run(),
        Verb::Completions(arguments) => verbs::completions::run(arguments),
    };
    ExitCode::from(outcome.unwrap_or_else(|error| {
        let failure = failure::Failure::from(error);
        logging::print_line(&format!("cloison: {failure}"));
        failure.status
    }))
}
