//! `cloison run`

use crate::cli::Global;
use crate::oci::{self, state::Container};
use crate::supervisor::Sandbox;
use anyhow::Result;
use std::path::PathBuf;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  cloison run --bundle ./bundle web")]
pub struct Arguments {
    /// The directory that holds config.json
    #[arg(short, long, value_name = "DIR", default_value = ".")]
    bundle: PathBuf,
    /// A name for the container, unique on this host
    id: String,
    #[command(flatten)]
    network: crate::network::PolicyArguments,
}

pub fn run(global: &Global, arguments: Arguments) -> Result<u8> {
    let bundle = std::path::absolute(&arguments.bundle)?;
    let plan = oci::plan_bundle(global, &bundle, arguments.network.policy())?;
    let container = Container::create(global, &arguments.id)?;
    let outcome = Sandbox::create(plan).and_then(|sandbox| {
        container.record(&bundle, sandbox.pid())?;
        sandbox.run()
    });
    let removal = container.remove();
    outcome.and_then(|status| removal.map(|()| status))
}
