//! `cloison create`

use crate::cli::Global;
use crate::cli::engine::EngineFlags;
use crate::cli::flags::NetworkFlags;
use crate::container::Mode;
use crate::oci;
use crate::policy::Policy;
use anyhow::Result;
use rustix::thread::CpuSet;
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

/// As under runc, only its cpuset confines a container, and not the cores that the engine is pinned to.
fn reset_affinity() {
    let mut all = CpuSet::new();
    (0..CpuSet::MAX_CPU).for_each(|cpu| all.set(cpu));
    rustix::thread::sched_setaffinity(None, &all)
        .unwrap_or_else(|error| log::debug!("cannot reset the CPU affinity: {error}"));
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
        reset_affinity();
        self.engine.launch(global, launch, &self.id, mode)
    }
}

pub fn run(global: &Global, arguments: Arguments) -> Result<u8> {
    arguments.launch(global, Mode::Detached)
}
