//! Builds an image from a Dockerfile. Each step that changes files does so in a sandbox, whose changes become a layer.
//!
//! The modules are declared lowest first.

mod pattern;

mod ignore;

mod context;

mod dockerfile;

mod plan;

mod execute;

pub mod properties;

pub use dockerfile::words::{Expander, Variables};
pub use execute::sandbox::Sandbox;
pub use execute::{Event, Settings, add_layer, configuration};
pub use pattern::{absolute, has_wildcard};
pub use plan::step;

use crate::image::{self, Image, Pull, Store};
use anyhow::{Context as _, Result, bail, ensure};
use context::Context;
use ignore::Ignored;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

const DEFAULT_NAMES: [&str; 3] = ["Dockerfile", "dockerfile", "Containerfile"];
/// Of a Dockerfile or a .dockerignore.
const MAX_SIZE: u64 = 4 << 20;
/// Arguments that reach each `RUN` without an `ARG`, in capitals or not. They are in no key of the cache, and in no history.
const PROXY_ARGUMENTS: [&str; 5] = ["HTTP_PROXY", "HTTPS_PROXY", "FTP_PROXY", "NO_PROXY", "ALL_PROXY"];

pub struct Request {
    pub context: PathBuf,
    /// By default the context's own. `-` is standard input.
    pub file: Option<PathBuf>,
    pub arguments: Vec<(String, String)>,
    pub labels: Vec<(String, String)>,
    /// By default the last stage.
    pub target: Option<String>,
    pub pull: Pull,
}

fn read_limited(file: impl Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.take(MAX_SIZE + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_SIZE, "it is larger than {} MiB", MAX_SIZE >> 20);
    Ok(bytes)
}

/// Reads a file that is found by its name alone, so that a link cannot make it one outside its directory.
fn read_in(directory: &Context, name: &str) -> Result<Option<Vec<u8>>> {
    let read = || {
        directory
            .resolve(name.as_bytes())?
            .map(|(real, _)| read_limited(directory.open_file(&real)?))
            .transpose()
    };
    read().with_context(|| name.to_string())
}

/// The Dockerfile's name for messages, its bytes, and the .dockerignore that is named after it, if there is one.
fn read_dockerfile(context: &Context, request: &Request) -> Result<(String, Vec<u8>, Option<Vec<u8>>)> {
    let Some(path) = &request.file else {
        for name in DEFAULT_NAMES {
            if let Some(bytes) = read_in(context, name)? {
                return Ok((name.into(), bytes, read_in(context, &format!("{name}.dockerignore"))?));
            }
        }
        bail!("{} has no Dockerfile: name one with --file", request.context.display());
    };
    if path == Path::new("-") {
        return Ok(("Dockerfile".into(), read_limited(std::io::stdin()).context("standard input")?, None));
    }
    let name = path.display().to_string();
    let bytes = File::open(path).map_err(Into::into).and_then(read_limited).context(name.clone())?;
    let directory = Context::open(&Path::new(".").join(path.parent().unwrap_or(path)))?;
    let own_name = path.file_name().unwrap_or_default().display();
    Ok((name, bytes, read_in(&directory, &format!("{own_name}.dockerignore"))?))
}

pub fn build(store: &Store, request: &Request, settings: &Settings) -> Result<Image> {
    let mut context = Context::open(&request.context)?;
    let (name, text, own_rules) = read_dockerfile(&context, request)?;
    let rules_name = format!("{}.dockerignore", if own_rules.is_some() { &name } else { "" });
    let rules = own_rules
        .map_or_else(|| read_in(&context, ".dockerignore"), |rules| Ok(Some(rules)))?
        .unwrap_or_default();
    dockerfile::check_text(&rules).context(rules_name.clone())?;
    context.ignored = Ignored::parse(&String::from_utf8_lossy(&rules)).context(rules_name)?;

    let mut given = Variables::default();
    request.arguments.iter().for_each(|(name, value)| given.set(name, value));
    let fetch = |source: &str| {
        // Neither a Dockerfile nor a base's ONBUILD may read the host's files outside the context.
        ensure!(
            !image::is_file(source) || request.arguments.iter().any(|(_, value)| value == source),
            "{source:.200} is a file of the host's: name it with `cloison image tag`, or pass it in --build-arg"
        );
        store.get(source, request.pull)
    };
    let plan =
        dockerfile::parse(&text).and_then(|it| plan::plan(&it, &given, request.target.as_deref(), &fetch));
    let mut plan = plan.context(name.clone())?;
    let (proxies, unused): (Vec<_>, Vec<_>) =
        (given.0.into_iter().filter(|(name, _)| !plan.declared.contains(name)))
            .partition(|(name, _)| PROXY_ARGUMENTS.contains(&name.to_ascii_uppercase().as_str()));
    unused.iter().for_each(|(name, _)| {
        log::warn!("--build-arg {name} is not used: no stage that is built has ARG {name}")
    });
    if let Some(target) = plan.stages.last_mut() {
        request
            .labels
            .iter()
            .for_each(|(name, value)| target.scope.insert("Labels", name, value.as_str().into()));
    }
    let proxies = Variables(proxies).entries();
    execute::Builder { store, context: &context, settings, file_name: &name, proxies }.execute(plan.stages)
}

/// Takes one step of a build that has no Dockerfile, and an empty context. `sources` are what `Origin::Stage` counts. Of the
/// result's configuration, only the layers and the time count.
pub fn take_action(
    store: &Store,
    settings: &Settings,
    action: &step::Action,
    parent: &Arc<Image>,
    sources: Vec<Image>,
) -> Result<Arc<Image>> {
    let empty = store.lease()?.new_directory()?;
    let context = &Context::open(empty.path())?;
    execute::Builder { store, context, settings, file_name: "", proxies: Vec::new() }
        .take_action(action, parent, sources)
}
