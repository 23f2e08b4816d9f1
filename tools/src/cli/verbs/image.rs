//! `cloison image`

use super::output::{print, print_table, replace};
use crate::failure::{Failure, OWN_FAILURE};
use crate::image::progress::{Progress, size};
use crate::image::{self, Image, Listed, Prune, Pull, Reference, Removed, Store, Version};
use crate::text::escape_json;
use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use std::fs::File;
use std::io::IsTerminal;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

const JSON_VERSION: u32 = 1;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// Bring an image into the store, and print its id
    Pull {
        /// A name in a registry, oci:DIR[:TAG] or docker-archive:FILE[:NAME]
        source: String,
        /// Show no progress
        #[arg(short, long)]
        quiet: bool,
    },
    /// Send an image to a registry, and print its name with its digest
    Push {
        /// A name, an id or a source
        image: String,
        /// The name that it gets in the registry [default: IMAGE]
        destination: Option<String>,
        /// Show no progress
        #[arg(short, long)]
        quiet: bool,
    },
    /// Read images from an archive of Docker's or an OCI archive
    Load {
        /// Read this file, instead of standard input
        #[arg(short, long, value_name = "FILE")]
        input: Option<PathBuf>,
        /// As for Docker. No progress is ever shown.
        #[arg(short = 'q', long = "quiet", hide = true)]
        _quiet: bool,
    },
    /// Write images as an archive that Docker, Podman and skopeo read
    Save {
        /// Write this file, instead of standard output
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
        /// Names, ids or sources
        #[arg(required = true)]
        images: Vec<String>,
    },
    /// List the images
    #[command(alias = "ls")]
    List {
        /// Also those that are only cached steps of builds
        #[arg(short, long)]
        all: bool,
        /// Print only the ids
        #[arg(short, long, conflicts_with = "json")]
        quiet: bool,
        /// Print them as JSON
        #[arg(long)]
        json: bool,
    },
    /// Print an image's id, names and configuration as JSON
    Inspect {
        /// A name, an id or a source
        image: String,
    },
    /// Give an image a name
    Tag {
        /// A name, an id or a source
        image: String,
        /// The new name
        name: String,
    },
    /// Remove a name, and the image if it has no other
    #[command(alias = "rm")]
    Remove {
        /// Also take the names off an image that has several, or is in use
        #[arg(short, long)]
        force: bool,
        /// Names or ids
        #[arg(required = true)]
        images: Vec<String>,
    },
    /// Remove the images that have no name and are not in use
    Prune {
        /// Also the cached steps and the cache mounts of builds
        #[arg(long)]
        build_cache: bool,
        /// Every image that is not in use, and the cached steps
        #[arg(short, long)]
        all: bool,
        /// As for Docker. Nothing is ever asked.
        #[arg(short = 'f', long = "force", hide = true)]
        _force: bool,
    },
}

pub fn run(Arguments { verb }: Arguments) -> Result<u8> {
    let store = Store::open()?;
    match verb {
        Verb::Pull { source, quiet } => print(store.get_showing(&source, Pull::Always, !quiet)?.id),
        Verb::Push { image, destination, quiet } => push(&store, &image, destination.as_deref(), quiet),
        Verb::Load { input, .. } => load(&store, input.as_deref()),
        Verb::Save { output, images } => save(&store, &images, output.as_deref()),
        Verb::List { all, quiet, json } => list(&store, all, quiet, json),
        Verb::Inspect { image } => inspect(&store, &store.get(&image, Pull::Never)?),
        Verb::Tag { image, name } => store.tag(&name, &store.get(&image, Pull::Never)?).map(|()| 0),
        Verb::Remove { force, images } => {
            images.iter().try_fold(0, |status, image| match store.remove(image, force) {
                Ok(removed) => print_removed(&removed).map(|()| status),
                Err(error) => {
                    log::error!("{}", Failure::from(error));
                    Ok(OWN_FAILURE)
                }
            })
        }
        Verb::Prune { build_cache, all, .. } => {
            let unnamed = if build_cache { Prune::Steps } else { Prune::Dangling };
            let removed = store.prune(if all { Prune::All } else { unnamed })?;
            print_removed(&removed)?;
            print(format_args!("Freed {}", size(removed.bytes)))
        }
    }
}

/// The tag that `text` is, if the image has it. An id or a source is none.
fn tag_of(store: &Store, text: &str, image: &Image) -> Result<Option<Reference>> {
    let Ok(name) = Reference::parse_tag(text) else { return Ok(None) };
    Ok(store.named(&name)?.filter(|named| named.id == image.id).map(|_| name))
}

fn push(store: &Store, source: &str, destination: Option<&str>, quiet: bool) -> Result<u8> {
    let image = store.get(source, Pull::Never)?;
    let name = match destination {
        Some(name) => Reference::parse_tag(name)?,
        None => tag_of(store, source, &image)?
            .with_context(|| format!("{source} is no tag, so add a destination"))?,
    };
    let digest = image::push(store, &image, &name, &Progress::new(!quiet))
        .with_context(|| format!("cannot push {}", name.familiar()))?;
    print(format_args!("{}@{digest}", name.familiar_repository()))
}

fn load(store: &Store, input: Option<&Path>) -> Result<u8> {
    let archive = match input {
        Some(path) => File::open(path).with_context(|| format!("cannot open {}", path.display()))?,
        None => std::io::stdin().as_fd().try_clone_to_owned()?.into(),
    };
    ensure!(!archive.is_terminal(), "the input is a terminal: redirect it, or use --input");
    let report = |image: &Image, names: &[Reference]| match names {
        [] => print(format_args!("Loaded image ID: {}", image.id)),
        _ => names.iter().try_fold(0, |_, name| print(format_args!("Loaded image: {}", name.familiar()))),
    };
    store
        .load(archive, |image, names| report(image, names).map(drop))
        .context("cannot load the archive")
        .map(|()| 0)
}

fn save(store: &Store, sources: &[String], output: Option<&Path>) -> Result<u8> {
    let mut images: Vec<(Image, Option<Reference>)> = Vec::new();
    for source in sources {
        let image = store.get(source, Pull::Never)?;
        let name = tag_of(store, source, &image)?;
        if !images.iter().any(|other| other.0.id == image.id && other.1 == name) {
            images.push((image, name));
        }
    }
    let write = |file: &File| {
        ensure!(!file.is_terminal(), "the output is a terminal: redirect it, or use --output");
        image::save(store, &images, file)
    };
    match output {
        Some(path) => replace(path, write).with_context(|| format!("cannot write {}", path.display()))?,
        None => write(&std::io::stdout().as_fd().try_clone_to_owned()?.into()).context("cannot save")?,
    }
    Ok(0)
}

fn familiar(name: &str) -> String {
    Reference::parse(name).map_or_else(|_| name.into(), |reference| reference.familiar())
}

fn print_removed(Removed { names, images, .. }: &Removed) -> Result<()> {
    let names = names.iter().map(|name| format!("Untagged {}", familiar(name)));
    names.chain(images.iter().map(|id| format!("Removed {id}"))).try_for_each(|line| print(line).map(drop))
}

fn describe(Listed { id, names, created, size, .. }: &Listed) -> Value {
    let names: Vec<_> =
        names.iter().map(|it| json!({"name": familiar(&it.key), "digest": it.digest})).collect();
    json!({"id": id, "names": names, "created": created, "size": size})
}

fn print_json(value: &Value) -> Result<u8> {
    print(escape_json(&format!("{value:#}")))
}

fn list(store: &Store, all: bool, quiet: bool, json: bool) -> Result<u8> {
    let mut images = store.list()?;
    images.retain(|image| all || !image.is_build_step || !image.names.is_empty());
    if json {
        return print_json(
            &json!({"version": JSON_VERSION, "images": Value::from_iter(images.iter().map(describe))}),
        );
    } else if quiet {
        return images.iter().try_fold(0, |_, image| print(image.id.short()));
    }
    let none = || "<none>".to_string();
    let rows = images.iter().flat_map(|image| {
        let references = image.names.iter().filter_map(|name| Reference::parse(&name.key).ok());
        let mut names: Vec<_> = references
            .map(|it| {
                (it.familiar_repository(), if let Version::Tag(tag) = it.version { tag } else { none() })
            })
            .collect();
        if names.is_empty() {
            names.push((none(), none()));
        }
        let created = format!("{:.10}", image.created.as_deref().unwrap_or("?"));
        let row = move |(repository, tag)| {
            [repository, tag, image.id.short().into(), created.clone(), size(image.size)]
        };
        names.into_iter().map(row)
    });
    print_table(["REPOSITORY", "TAG", "IMAGE ID", "CREATED", "SIZE"], rows)
}

fn inspect(store: &Store, image: &Image) -> Result<u8> {
    let mut report = json!({"version": JSON_VERSION, "id": image.id, "digest": image.digest});
    let listed = store.list()?.iter().find(|it| it.id == image.id).map(describe).unwrap_or_default();
    ["names", "created", "size"].into_iter().for_each(|key| report[key] = listed[key].clone());
    report["config"] = serde_json::from_slice(&image.raw_config()?)?;
    print_json(&report)
}
