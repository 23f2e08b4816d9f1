//! `cloison checkpoint` and `cloison restore`, as runc has them.

use super::{Target, create, start};
use crate::cli::Global;
use crate::container::{Container, Mode};
use crate::snapshot::Directory;
use anyhow::{Context, Result, ensure};
use client::protocol::Save;
use std::os::fd::AsFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

/// The flags that both verbs have.
#[derive(clap::Args)]
struct ImageFlags {
    /// The directory of the checkpoint's files
    #[arg(long, value_name = "DIR", default_value = "checkpoint")]
    image_path: PathBuf,
    /// As for runc. Connections to the outside are reset all the same.
    #[arg(long, hide = true)]
    tcp_established: bool,
    /// As for runc. They have CRIU save what is always saved here, or leave out what is never.
    #[arg(long = "file-locks", action = clap::ArgAction::Count, hide = true)]
    #[arg(aliases = ["ext-unix-sk", "shell-job", "auto-dedup", "link-remap", "skip-in-flight", "tcp-skip-in-flight"])]
    _switches: u8,
    /// As for runc. No logs are written, each checkpoint is whole, and cgroups and the network come from the bundle.
    #[arg(long = "work-path", aliases = ["parent-path", "manage-cgroups-mode", "empty-ns"], hide = true)]
    _settings: Vec<std::ffi::OsString>,
    #[arg(long, hide = true)]
    pre_dump: bool,
    #[arg(long, hide = true)]
    lazy_pages: bool,
    #[arg(long, hide = true)]
    page_server: Option<String>,
}

impl ImageFlags {
    fn check(&self) -> Result<()> {
        let flags = [
            ("pre-dump", self.pre_dump),
            ("lazy-pages", self.lazy_pages),
            ("page-server", self.page_server.is_some()),
        ];
        for (flag, is_given) in flags {
            ensure!(!is_given, "--{flag} is not supported");
        }
        if self.tcp_established {
            log::warn!("--tcp-established: only connections within the container are kept");
        }
        Ok(())
    }
}

#[derive(clap::Args)]
pub struct CheckpointArguments {
    /// The container
    id: String,
    /// Do not end and delete the container afterwards
    #[arg(long)]
    leave_running: bool,
    #[command(flatten)]
    image: ImageFlags,
}

#[derive(clap::Args)]
pub struct RestoreArguments {
    /// Return once the container runs. It stays until it is deleted
    #[arg(short, long)]
    detach: bool,
    #[command(flatten)]
    image: ImageFlags,
    #[command(flatten)]
    creation: create::Arguments,
}

pub fn checkpoint(
    global: &Global,
    CheckpointArguments { id, leave_running, image }: CheckpointArguments,
) -> Result<u8> {
    image.check()?;
    let (container, path) = (Container::open(&global.state_root(), &id)?, &image.image_path);
    ensure!(
        container.record()?.origin.is_bundle(),
        "{id} is not an OCI container: use `cloison snapshot save`"
    );
    let save = || {
        let client = container.connect()?;
        std::fs::DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        let name = Some(std::path::absolute(path)?.to_string_lossy().into());
        anyhow::Ok(client.save(Directory::open(path)?.as_fd(), Save { name, exit: !leave_running })?)
    };
    save().with_context(|| format!("cannot save {id} in {}", path.display()))?;
    if leave_running { Ok(0) } else { container.destroy().map(|()| 0) }
}

pub fn restore(
    global: &Global,
    RestoreArguments { detach, image, mut creation }: RestoreArguments,
) -> Result<u8> {
    image.check()?;
    creation.checkpoint = Some(image.image_path);
    if !detach {
        return creation.launch(global, Mode::Foreground { keep: false });
    }
    creation.launch(global, Mode::Detached)?;
    start::run(global, Target { id: creation.id })
}
