//! `cloison install`

mod apparmor;
mod containerd;
mod docker;

use super::output::print;
use anyhow::{Context, Result};
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// What engines call the runtime.
const NAME: &str = "cloison";

#[derive(clap::Args)]
#[command(after_help = "Example:\n  sudo cloison install docker && sudo systemctl reload docker")]
pub struct Arguments {
    #[arg(value_enum, value_name = "TARGET")]
    engine: Engine,
    /// The file to change [default: /etc/docker/daemon.json, /etc/containerd/config.toml, or one in /etc/apparmor.d]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Print the new configuration, and change nothing
    #[arg(long)]
    dry_run: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Engine {
    Docker,
    Containerd,
    /// The profile that lets cloison make user namespaces on Ubuntu
    Apparmor,
}

/// Takes an engine's configuration and the path of cloison, and returns the new configuration, or `None` if it needs no
/// change.
type Edit = fn(&str, &str) -> Result<Option<String>>;

pub fn run(Arguments { engine, config, dry_run }: Arguments) -> Result<u8> {
    let (default, edit, advice): (_, Edit, _) = match engine {
        Engine::Docker => ("/etc/docker/daemon.json", docker::edit, "systemctl reload docker"),
        Engine::Containerd => {
            ("/etc/containerd/config.toml", containerd::edit, "systemctl restart containerd")
        }
        Engine::Apparmor => return apparmor::install(&own_path()?, config, dry_run),
    };
    let path = config.unwrap_or(default.into());
    let old = match fs::read_to_string(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
        text => text.with_context(|| format!("cannot read {}", path.display()))?,
    };
    let binary = &own_path()?;
    let new = edit(old.trim_start_matches('\u{feff}'), binary).with_context(|| path.display().to_string())?;
    let new = new
        .map(|new| if old.contains("\r\n") { new.replace("\r\n", "\n").replace('\n', "\r\n") } else { new });
    match new {
        _ if dry_run => print(new.unwrap_or(old).trim_end()),
        None => print(format_args!("{} has the runtime {NAME} already", path.display())),
        Some(new) => {
            replace(&path, &new).with_context(|| format!("cannot write {}", path.display()))?;
            print(format_args!("Added the runtime {NAME} to {}. To apply it: {advice}", path.display()))
        }
    }
}

fn own_path() -> Result<String> {
    let binary = std::env::current_exe().context("cannot find cloison's own path")?;
    Ok(binary.to_str().context("cloison's own path is not UTF-8")?.into())
}

/// Replaces a file atomically. It follows symbolic links, and keeps the owner and mode.
fn replace(path: &Path, text: &str) -> io::Result<()> {
    let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
    fs::create_dir_all(path.parent().unwrap_or(&path))?;
    let draft = path.with_file_name(format!(".{NAME}-{}", std::process::id()));
    let mut file = File::create_new(&draft)?;
    let mut write = || {
        if let Ok(old) = path.metadata() {
            std::os::unix::fs::fchown(&file, Some(old.uid()), Some(old.gid()))?;
            file.set_permissions(old.permissions())?;
        }
        file.write_all(text.as_bytes())?;
        file.sync_all()?;
        fs::rename(&draft, &path)
    };
    write().inspect_err(|_| _ = fs::remove_file(&draft))
}
