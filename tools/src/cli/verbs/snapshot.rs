//! `cloison snapshot`

use super::output::{Format, print, print_table, replace};
use crate::cli::Global;
use crate::container::Container;
use crate::failure::{Failure, OWN_FAILURE};
use crate::image::progress::size;
use crate::policy::values::Name;
use crate::snapshot::manifest::Root;
use crate::snapshot::{Manifest, Store};
use crate::text::escape_json;
use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use std::fs::File;
use std::io::IsTerminal;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

const JSON_VERSION: u32 = 1;

const EXAMPLES: &str = "\
Examples:
  cloison do --image task --no-workspace -d --name base -- ./start-services
  cloison snapshot save base ready
  cloison do --from ready -d --name try1
  cloison snapshot export ready - | ssh other cloison snapshot import - ready";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// Save a named sandbox with its processes, memory and files. It runs on
    Save {
        /// Replace a snapshot that has the name
        #[arg(short, long)]
        force: bool,
        /// The sandbox
        name: String,
        /// A name for the snapshot
        snapshot: Name,
    },
    /// List the snapshots
    #[command(alias = "ls")]
    List {
        /// Print only the names
        #[arg(short, long, conflicts_with_all = ["format", "json"])]
        quiet: bool,
        /// How to print them
        #[arg(long, value_enum, default_value_t = Format::Table)]
        format: Format,
        /// The same as --format json
        #[arg(long, conflicts_with = "format")]
        json: bool,
    },
    /// Remove snapshots. Sandboxes that were restored from them run on
    #[command(alias = "rm")]
    Remove {
        /// Their names
        #[arg(required = true)]
        snapshots: Vec<Name>,
    },
    // Without it, clap would suggest `remove`.
    #[command(hide = true)]
    Restore { snapshot: Option<Name> },
    /// Write a snapshot as one file
    Export {
        /// Its name
        snapshot: Name,
        /// The file, which is replaced if it exists, or - for standard output
        file: PathBuf,
    },
    /// Add a snapshot from a file that `export` has written
    Import {
        /// Replace a snapshot that has the name
        #[arg(short, long)]
        force: bool,
        /// The file, or - for standard input
        file: PathBuf,
        /// A name for the snapshot
        snapshot: Name,
    },
}

pub fn run(global: &Global, Arguments { verb }: Arguments) -> Result<u8> {
    let store = Store::open()?;
    match verb {
        Verb::Save { force, name, snapshot } => {
            let sandbox = Container::open(&global.state_root(), &name)?;
            ensure!(
                !sandbox.record()?.origin.is_bundle(),
                "{name} is an OCI container, which `cloison checkpoint` saves"
            );
            store
                .save(&sandbox.connect()?, &snapshot, force)
                .with_context(|| format!("cannot save {name}"))?
        }
        Verb::List { quiet, format, json } => return list(&store, quiet, json || format == Format::Json),
        Verb::Remove { snapshots } => {
            let errors = snapshots.iter().filter_map(|name| store.remove(name).err());
            let failures = errors.map(|error| log::error!("{}", Failure::from(error))).count();
            return Ok(if failures > 0 { OWN_FAILURE } else { 0 });
        }
        Verb::Restore { snapshot } => {
            anyhow::bail!(
                "to restore it, run: cloison do --from {}",
                snapshot.map_or("SNAPSHOT".into(), |it| it.0)
            )
        }
        Verb::Export { snapshot, file } => export(&store, &snapshot, &file)?,
        Verb::Import { force, file, snapshot } => import(&store, &file, &snapshot, force)?,
    }
    Ok(0)
}

fn export(store: &Store, name: &Name, path: &Path) -> Result<()> {
    let snapshot = store.get(name)?;
    let write = |file: &File| {
        ensure!(!file.is_terminal(), "the output is a terminal: redirect it, or name a file");
        snapshot.export(file)
    };
    if path == "-" {
        write(&std::io::stdout().as_fd().try_clone_to_owned()?.into())
    } else {
        replace(path, write)
    }
    .with_context(|| format!("cannot export {} to {}", name.0, path.display()))
}

fn import(store: &Store, path: &Path, name: &Name, force: bool) -> Result<()> {
    let read = || {
        let file = if path == "-" {
            std::io::stdin().as_fd().try_clone_to_owned()?.into()
        } else {
            File::open(path)?
        };
        ensure!(!file.is_terminal(), "the input is a terminal: redirect it, or name a file");
        store.import(file, name, force).map(drop)
    };
    read().with_context(|| format!("cannot import {}", path.display()))
}

fn image_name(manifest: &Manifest) -> Option<&str> {
    if let Root::Image { name, .. } = &manifest.settings.root { Some(name) } else { None }
}

fn list(store: &Store, quiet: bool, json: bool) -> Result<u8> {
    let warn = |name: &str, error| log::warn!("the snapshot {name}: {}", Failure::from(error));
    let all = store.list()?.into_iter().map(|(name, it)| (it.map_err(|error| warn(&name, error)).ok(), name));
    let all = Vec::from_iter(all);
    if quiet {
        return all.iter().try_fold(0, |_, (_, name)| print(crate::text::escape(name)));
    } else if json {
        let describe = |(manifest, name): &(Option<Manifest>, String)| {
            let manifest = manifest.as_ref();
            json!({
                "name": name,
                "sandbox": manifest.map(|it| &it.sandbox),
                "created": manifest.map(|it| &it.created),
                "image": manifest.and_then(image_name),
                "image_id": manifest.and_then(Manifest::image_id),
                "size": manifest.map(Manifest::size),
            })
        };
        let report =
            json!({"version": JSON_VERSION, "snapshots": Value::from_iter(all.iter().map(describe))});
        return print(escape_json(&format!("{report:#}")));
    }
    let row = |(manifest, name): (Option<Manifest>, String)| match manifest {
        Some(it) => {
            let image = image_name(&it).unwrap_or("-").into();
            [name, it.sandbox.clone(), image, format!("{:.19}Z", it.created), size(it.size())]
        }
        None => [name, "?".into(), "?".into(), "?".into(), "?".into()],
    };
    print_table(["NAME", "SANDBOX", "IMAGE", "CREATED", "SIZE"], all.into_iter().map(row))
}
