//! `cloison image`

use super::output::{print, print_table};
use crate::failure::{Failure, OWN_FAILURE};
use crate::image::progress::size;
use crate::image::{Image, Listed, Prune, Pull, Reference, Removed, Store, Version};
use crate::text::escape_json;
use anyhow::Result;
use serde_json::{Value, json};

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
        /// Also the cached steps of builds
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
        Verb::Pull { source } => print(store.get(&source, Pull::Always)?.id),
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
