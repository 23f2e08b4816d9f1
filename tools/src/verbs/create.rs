//! `cloison create`

use crate::cli::Global;
use crate::container::{Handover, Mode};
use crate::oci;
use anyhow::Result;
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Arguments {
    /// The directory that holds config.json
    #[arg(short, long, value_name = "DIR", default_value = ".")]
    bundle: PathBuf,
    /// A name for the container, unique on this host
    pub id: String,
    #[command(flatten)]
    handover: Handover,
    /// As for runc. They concern how that enters a container on the host's kernel.
    #[arg(long = "no-pivot", aliases = ["no-new-keyring", "no-subreaper"], action = clap::ArgAction::Count, hide = true)]
    _without_effect: u8,
    #[command(flatten)]
    network: crate::network::PolicyArguments,
}

impl Arguments {
    pub fn launch(&self, global: &Global, mode: Mode) -> Result<u8> {
        let launch =
            oci::load_bundle(global, &self.id, &std::path::absolute(&self.bundle)?, self.network.policy())?;
        launch.run(global, &self.id, mode, &self.handover)
    }
}

pub fn run(global: &Global, arguments: Arguments) -> Result<u8> {
    arguments.launch(global, Mode::Detached)
}
