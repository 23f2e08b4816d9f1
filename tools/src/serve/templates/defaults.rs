//! The recipes of the templates that the SDKs ask for by default.

use super::names::BASE;
use super::recipe::{Instruction, Recipe, Step};
use crate::policy::Policy;

const BASE_IMAGE: &str = "python:3.12";
const BASE_COMMAND: &str = "command -v sudo || \
    { apt-get update && apt-get install --yes --no-install-recommends sudo iproute2 && rm -r /var/lib/apt/lists/*; }";
/// matplotlib's import fills its cache of fonts, and a later one is quick.
const INTERPRETER_COMMANDS: [(&str, Option<&str>); 2] = [
    (
        "python3 -c 'import ipykernel, matplotlib, pandas' 2>/dev/null || { \
        PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --no-cache-dir ipykernel bash_kernel matplotlib pandas e2b-charts && \
        python3 -m bash_kernel.install; }",
        Some("0"),
    ),
    ("python3 -c 'import matplotlib.pyplot'", None),
];
/// What these recipes may reach besides what the operator allows. No request has a say in them.
const HOSTS: [&str; 3] = ["deb.debian.org", "pypi.org", "files.pythonhosted.org"];

fn run((command, user): (&str, Option<&str>)) -> Step {
    let instruction = Instruction::Run { command: command.into(), user: user.map(Into::into) };
    Step { text: format!("RUN {command}"), instruction, force: false }
}

/// The recipe of one of the two names, and the policy for its steps. A client's programs get no more than the ceiling.
pub fn recipe(name: &str, ceiling: &Policy, base_is_a_clients: bool) -> (Recipe, Policy) {
    let recipe = match name {
        BASE => Recipe {
            from_image: Some(BASE_IMAGE.into()),
            steps: vec![run((BASE_COMMAND, Some("0")))],
            ..Recipe::default()
        },
        _ => Recipe {
            from_template: Some(BASE.into()),
            steps: INTERPRETER_COMMANDS.map(run).into(),
            ..Recipe::default()
        },
    };
    let mut policy = Policy { secret: Vec::new(), ..ceiling.clone() };
    if !base_is_a_clients {
        policy.allow_host.extend(HOSTS.iter().flat_map(|host| host.parse::<crate::policy::Rule>()));
    }
    (recipe, policy)
}
