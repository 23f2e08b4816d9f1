//! Carries out a plan's steps, or finds their results in the cache.

mod copy;
mod run;
pub mod sandbox;
mod secret_leaks;
mod tool;
mod tree;

use super::context::Context;
use super::plan::step::{Action, MountKind, Origin, Source, Step};
use super::plan::{Base, Stage};
use crate::failure::Failure;
use crate::image::{Digest, Image, Store};
use crate::launcher::Launcher;
use crate::policy::{DEFAULT_DISK, Policy};
use anyhow::{Context as _, Result, ensure};
use sandbox::Sandbox;
use secret_leaks::SecretLeakScanner;
use sentry::archive::BLOCK;
use serde_json::{Value, json};
use std::io::{BufReader, Cursor, Read, Write};
use std::sync::Arc;
use tree::{BUFFER_SIZE, Tree};

/// Raise it when the same step would give another layer.
const CACHE_VERSION: u32 = 1;

pub struct Settings<'a> {
    pub launcher: Launcher,
    /// The network, the secrets, the limits and the audit log of each step.
    pub policy: Policy,
    pub uses_cache: bool,
    pub report: &'a (dyn Fn(Event) + Sync),
}

/// The text may come from a Dockerfile or a guest.
pub enum Event<'a> {
    Step {
        number: usize,
        count: usize,
        text: &'a str,
    },
    /// The step's result has been found in the cache.
    Cached,
    /// A line from the step's command.
    Output(&'a str),
}

pub struct Builder<'a> {
    pub store: &'a Store,
    pub context: &'a Context,
    pub settings: &'a Settings<'a>,
    /// The Dockerfile's, for messages.
    pub file_name: &'a str,
    /// `NAME=value` entries for each `RUN`, which do not decide its result.
    pub proxies: Vec<String>,
}

/// The files after a step. Of the image's configuration, only the layers and the time of creation count.
type Files = Arc<Image>;

/// A stage that has been built.
#[derive(Clone)]
struct Built {
    files: Files,
    history: Vec<Value>,
}

type Stages = [Built];

pub fn configuration(created: Option<&str>, layers: &[Digest]) -> Value {
    let mut whole = json!({"architecture": "amd64", "os": "linux", "config": {}, "rootfs": {"type": "layers", "diff_ids": layers}});
    created.into_iter().for_each(|created| whole["created"] = created.into());
    whole
}

impl Built {
    /// Docker refuses an image whose history does not account for each layer.
    fn of_image(image: Image, whole: &Value) -> Self {
        let mut history = whole["history"].as_array().cloned().unwrap_or_default();
        if history.iter().filter(|entry| entry["empty_layer"] != true).count() != image.layers().len() {
            history = vec![json!({}); image.layers().len()];
        }
        Self { files: image.into(), history }
    }
}

impl Builder<'_> {
    /// Builds each stage in turn, and returns the last one's image.
    pub fn execute(&self, stages: Vec<Stage>) -> Result<Image> {
        let count = stages.iter().map(|stage| stage.from_line.iter().len() + stage.steps.len()).sum();
        let (mut number, mut done, mut last) = (0, Vec::<Built>::new(), None);
        let mut announce = |text: &str| {
            number += 1;
            (self.settings.report)(Event::Step { number, count, text });
        };
        for Stage { base, from_line, steps, scope } in stages {
            from_line.iter().for_each(|text| announce(text));
            let mut built = match base {
                Base::Scratch => self.scratch()?,
                Base::Image(image, whole) => Built::of_image(*image, &whole),
                Base::Stage(index) => done[index].clone(),
            };
            for step in &steps {
                announce(&step.text);
                self.take_step(step, &mut built, &done).map_err(|error| {
                    let Failure { status, message } = error.into();
                    Failure {
                        status,
                        message: format!(
                            "{}: line {}: {:.80}: {message}",
                            self.file_name, step.line, step.text
                        ),
                    }
                })?;
            }
            done.push(built);
            last = Some(scope);
        }
        let (Built { files, history }, scope) = done.pop().zip(last).context("there is no stage")?;
        let mut whole = configuration(files.config().created().as_deref(), files.layers());
        (whole["config"], whole["history"]) = (scope.config(), history.into());
        scope.author.into_iter().for_each(|author| whole["author"] = author.into());
        self.store.add_image(whole.to_string().as_bytes())
    }

    /// `sources` are what `Origin::Stage` counts.
    pub fn take_action(&self, action: &Action, parent: &Files, sources: Vec<Image>) -> Result<Files> {
        let stages = Vec::from_iter(sources.into_iter().map(|image| Built::of_image(image, &Value::Null)));
        self.result_of(action, parent, &stages)
    }

    fn scratch(&self) -> Result<Built> {
        let image = self.store.add_image(configuration(None, &[]).to_string().as_bytes())?;
        // So that it is not listed as an image of the user's.
        self.store.cache_step("scratch", &image)?;
        Ok(Built::of_image(image, &Value::Null))
    }

    fn take_step(&self, step: &Step, built: &mut Built, stages: &Stages) -> Result<()> {
        let layers = built.files.layers().len();
        if let Some(action) = &step.action {
            built.files = self.result_of(action, &built.files, stages)?;
        }
        // No time is the build's own, so one that is all cached gives the same image.
        let mut entry = json!({"created_by": step.text});
        built
            .files
            .config()
            .created()
            .as_deref()
            .into_iter()
            .for_each(|created| entry["created"] = created.into());
        if built.files.layers().len() == layers {
            entry["empty_layer"] = true.into();
        }
        built.history.push(entry);
        Ok(())
    }

    /// The digests of what an action reads from the context.
    fn context_digests(&self, action: &Action) -> Result<Vec<String>> {
        let (tree, mut found) = (Tree::Context(self.context), Vec::new());
        match action {
            Action::Copy(copy) if matches!(copy.origin, Origin::Context) => {
                for source in &copy.sources {
                    let Source::Path { pattern, below, .. } = source else { continue };
                    found.push(tree.select(pattern, below.as_deref(), &copy.excluded)?);
                }
            }
            Action::Run(run) => {
                for mount in &run.mounts {
                    let MountKind::Bind { origin: Origin::Context, source } = &mount.kind else { continue };
                    found.push(vec![tree.get(&source.as_bytes()[1..])?]);
                }
            }
            _ => {}
        }
        found.iter().map(|files| tree::digest(self.context, files)).collect()
    }

    fn result_of(&self, action: &Action, parent: &Files, stages: &Stages) -> Result<Files> {
        let downloads = if let Action::Copy(copy) = action { self.download(copy)? } else { Vec::new() };
        let of_origin = |origin| {
            if let Origin::Stage(index) = origin { Some(stages[index].files.layers()) } else { None }
        };
        let origins: Vec<_> = action.origins().into_iter().map(of_origin).collect();
        let (digests, downloaded) =
            (self.context_digests(action)?, Vec::from_iter(downloads.iter().map(|it| &it.digest)));
        let network = matches!(action, Action::Run(run) if run.has_network).then(|| self.settings.network());
        let key = json!([CACHE_VERSION, parent.layers(), action, origins, digests, downloaded, network])
            .to_string();
        if self.settings.uses_cache
            && let Some(image) = self.store.cached_step(&key)?
        {
            (self.settings.report)(Event::Cached);
            return Ok(image.into());
        }
        let files = match action {
            Action::Run(run) => self.run(run, parent, stages)?,
            Action::Copy(copy) => {
                let sandbox =
                    Sandbox::for_files(self.settings, parent, copy.owner.as_deref().unwrap_or("0:0"))?;
                self.copy(&sandbox, copy, &self.tree(copy.origin, stages)?, &downloads)?;
                self.commit(&sandbox, parent, None)?
            }
            Action::MakeDirectory { path, user } => {
                let sandbox = Sandbox::for_files(self.settings, parent, user)?;
                copy::make_directory(sandbox.layer(), path)?;
                self.commit(&sandbox, parent, None)?
            }
        };
        // If the context has changed meanwhile, the layer may not hold what the key says.
        let is_current = self.context_digests(action).is_ok_and(|now| now == digests);
        self.store.cache_step(if is_current { &key } else { files.id.as_str() }, &files)?;
        Ok(files)
    }

    /// Copies to the host's disk what a sandbox sends. A file with holes gives far more bytes than it took there.
    fn copy_within_limit(&self, input: impl Read, output: &mut impl Write) -> Result<()> {
        let limit = self.settings.policy.disk.unwrap_or(DEFAULT_DISK);
        let mut input = BufReader::with_capacity(BUFFER_SIZE, input.take(limit.saturating_add(1)));
        ensure!(std::io::copy(&mut input, output)? <= limit, "it is larger than --disk allows");
        Ok(())
    }

    fn tree(&self, origin: Origin, stages: &Stages) -> Result<Tree<'_>> {
        Ok(match origin {
            Origin::Context => Tree::Context(self.context),
            Origin::Stage(index) => {
                Tree::Stage(Sandbox::for_files(self.settings, &stages[index].files, "0:0")?)
            }
        })
    }

    /// Stores a sandbox's changes as a layer over `parent`, unless there are none.
    fn commit(&self, sandbox: &Sandbox, parent: &Files, scanner: Option<SecretLeakScanner>) -> Result<Files> {
        let layers = add_layer(self.store, parent.layers(), sandbox.files().changes("/")?, scanner)?;
        let whole = configuration(Some(&crate::text::now()), &layers);
        Ok(self.store.add_image(whole.to_string().as_bytes())?.into())
    }
}

/// The layers `below`, and then `tar` as a new one unless it is empty.
pub fn add_layer(
    store: &Store,
    below: &[Digest],
    mut tar: impl Read,
    scanner: Option<SecretLeakScanner>,
) -> Result<Vec<Digest>> {
    let (mut layers, mut first) = (below.to_vec(), [0; BLOCK]);
    tar.read_exact(&mut first)?;
    if first != [0; BLOCK] {
        layers.push(store_layer(store, Cursor::new(first).chain(tar), scanner)?);
    }
    Ok(layers)
}

fn store_layer(store: &Store, mut tar: impl Read, mut scanner: Option<SecretLeakScanner>) -> Result<Digest> {
    let (reader, mut writer) = std::io::pipe()?;
    let (layer, mut buffer) = (store.start_layer(reader.into())?, vec![0; BUFFER_SIZE]);
    let mut written = Ok(());
    while written.is_ok()
        && let count @ 1.. = tar.read(&mut buffer)?
    {
        scanner.iter_mut().try_for_each(|scanner| scanner.check(&buffer[..count]))?;
        written = writer.write_all(&buffer[..count]);
    }
    drop(writer);
    // If the store has stopped reading, it says why.
    let layer = layer.finish().context("cannot store the layer")?;
    written?;
    store.publish_layer(layer)
}
