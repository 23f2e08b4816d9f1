//! `cloison create`

use crate::cli::Global;
use crate::cli::engine::EngineFlags;
use crate::cli::flags::NetworkFlags;
use crate::container::Mode;
use crate::oci;
use crate::policy::Policy;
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
    engine: EngineFlags,
    /// As for runc. They concern how that enters a container on the host's kernel.
    #[arg(long = "no-pivot", aliases = ["no-new-keyring", "no-subreaper"], action = clap::ArgAction::Count, hide = true)]
    _without_effect: u8,
    /// The container is to go on from the checkpoint in this directory. The shim passes it.
    #[arg(long, hide = true)]
    pub checkpoint: Option<PathBuf>,
    #[command(flatten)]
    network: NetworkFlags,
}

impl Arguments {
    pub fn launch(&self, global: &Global, mode: Mode) -> Result<u8> {
        let mut launch = oci::load_bundle(
            &global.oci_options(),
            &self.id,
            &std::path::absolute(&self.bundle)?,
            Policy::from(&self.network).egress(),
        )?;
        self.checkpoint.iter().try_for_each(|path| oci::use_checkpoint(&mut launch, path))?;
        self.engine.launch(global, launch, &self.id, mode)
    }
}

pub fn run(global: &Global, arguments: Arguments) -> Result<u8> {
    arguments.launch(global, Mode::Detached)
}
