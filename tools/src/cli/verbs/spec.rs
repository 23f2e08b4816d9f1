//! `cloison spec`

use anyhow::{Context, Result};
use std::io::Write;
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Arguments {
    /// The directory to write config.json in
    #[arg(short, long, value_name = "DIR", default_value = ".")]
    bundle: PathBuf,
    /// As for runc. The one configuration serves every user.
    #[arg(long = "rootless", hide = true)]
    _rootless: bool,
}

pub fn run(arguments: Arguments) -> Result<u8> {
    let path = arguments.bundle.join("config.json");
    std::fs::File::create_new(&path)
        .and_then(|mut file| writeln!(file, "{:#}", crate::oci::example()))
        .with_context(|| format!("cannot write {}", path.display()))
        .map(|()| 0)
}
