//! Carries out a recipe, with the steps and the cache of `cloison build`. Every call here blocks.

use super::accounts::{self, Accounts, USER};
use super::build_log::Log;
use super::recipe::{Instruction, Recipe};
use super::record::{Built, Reason, Start};
use super::source::{self, Source};
use super::{start, uploads};
use crate::build::step::{self, Action, Origin, Run};
use crate::build::{self, Event, Expander, Sandbox, Settings, Variables, absolute};
use crate::failure::Failure;
use crate::image::{Image, Pull, Store};
use crate::launcher::Launcher;
use crate::policy::Policy;
use crate::policy::user::{Id, UserSpec};
use crate::serve::Defaults;
use crate::text::shell_quote;
use anyhow::{Context, Result, anyhow, ensure};
use client::protocol::{ModeChange, ProcessSpec};
use serde_json::{Value, json};
use std::sync::Arc;
use std::time::Duration;

/// A large layer takes long to stream, and a slow disk long to answer.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(600);
const STEP_TIMEOUT: Duration = Duration::from_secs(3600);
/// What execve(2) takes by default.
const MAX_ENVIRONMENT: usize = 2 << 20;
/// The ready command of a start command that has none, as E2B's.
const DEFAULT_READY: &str = "sleep 20";

struct Builder<'a> {
    store: Store,
    settings: Settings<'a>,
    files: Arc<Image>,
    /// The base's `config`.
    config: Value,
    variables: Variables,
    /// Its `env` is the base's. What `ENV` sets lasts only for the build.
    defaults: Defaults,
}

pub fn settings<'a>(
    launcher: &Launcher,
    ceiling: &Policy,
    report: &'a (dyn Fn(Event) + Sync),
) -> Settings<'a> {
    let timeout = Some(ceiling.timeout.map_or(STEP_TIMEOUT, |most| most.min(STEP_TIMEOUT)));
    let policy = Policy { timeout, ..ceiling.clone() };
    Settings {
        launcher: Launcher { timeout: REQUEST_TIMEOUT, ..launcher.clone() },
        policy,
        uses_cache: true,
        report,
    }
}

/// What it stores is named after the build's `id`.
pub fn build(
    launcher: &Launcher,
    ceiling: &Policy,
    id: &str,
    recipe: &Recipe,
    base: Built,
    log: &Log,
) -> Result<Built, Reason> {
    let report = |event: Event| match event {
        Event::Output(line) | Event::Step { text: line, .. } => log.add("info", line),
        Event::Cached => log.add("info", "cached"),
    };
    let reason = |step: &str, error: anyhow::Error| Reason {
        message: Failure::from(error).message,
        step: step.into(),
    };
    let settings =
        Settings { uses_cache: recipe.force != Some(true), ..settings(launcher, ceiling, &report) };
    let mut builder =
        Builder::new(settings, &base, recipe.from_image.is_some()).map_err(|it| reason("base", it))?;
    for (number, step) in (1..).zip(&recipe.steps) {
        log.add("info", &format!("[{number}/{}] {}", recipe.steps.len(), step.text));
        builder.settings.uses_cache &= !step.force;
        let taken = builder.take(&step.instruction);
        let taken = taken.map_err(|error| anyhow!("{:.200}: {}", step.text, Failure::from(error)));
        taken.map_err(|error| reason(&number.to_string(), error))?;
    }
    let [command, ready_command] =
        [&recipe.start_cmd, &recipe.ready_cmd].map(|it| it.clone().filter(|it| !it.is_empty()));
    let own = (command.is_some() || ready_command.is_some()).then_some(Start { command, ready_command });
    builder.finish(id, own.or(base.start), log).map_err(|error| reason("finalize", error))
}

impl<'a> Builder<'a> {
    fn new(settings: Settings<'a>, base: &Built, is_from_image: bool) -> Result<Self> {
        let store = Store::open()?;
        let mut files = store.get(&base.image, Pull::Never)?;
        if let (Source::Snapshot(name), None) = (&base.source, &base.start) {
            // It ends when the client is dropped.
            let sandbox = settings.launcher.restore(&name.0, &settings.policy)?;
            files = source::image_of(&store, &sandbox, &files)?;
        }
        let (config, mut variables) = (source::config_of(&files)?, Variables::default());
        variables.set("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin");
        let entries =
            config["Env"].as_array().into_iter().flatten().filter_map(|it| it.as_str()?.split_once('='));
        entries.for_each(|(name, value)| variables.set(name, value));
        base.defaults.env.iter().for_each(|(name, value)| variables.set(name, value));
        let mut defaults = base.defaults.clone();
        if is_from_image {
            files = accounts::with_account(&store, &settings, &files, USER)?;
            (defaults.user, defaults.workdir) = (USER.into(), None);
        } else if defaults.user.is_empty() {
            defaults.user = config["User"].as_str().filter(|it| !it.is_empty()).unwrap_or("0").into();
        }
        Ok(Self { store, settings, files: files.into(), config, variables, defaults })
    }

    /// Where a user's commands start.
    fn directory(&self, accounts: &Accounts, user: &str) -> Result<String> {
        let home = accounts.look_up(user)?.home.and_then(|home| String::from_utf8(home).ok());
        Ok(self.defaults.workdir.clone().or(home).unwrap_or("/".into()))
    }

    fn command(&self, text: &str, user: &str) -> Result<Run> {
        let accounts = Accounts::of(&self.settings, &self.files)?;
        // A login shell's profile may replace PATH.
        let path = shell_quote(self.variables.get("PATH").unwrap_or_default().as_bytes());
        Ok(Run {
            arguments: vec![
                accounts.shell.into(),
                "-l".into(),
                "-c".into(),
                format!("PATH={path}:$PATH; {text}"),
            ],
            environment: self.variables.entries(),
            directory: self.directory(&accounts, user)?,
            user: user.into(),
            has_network: true,
            mounts: Vec::new(),
        })
    }

    fn act(&mut self, action: Action, sources: Vec<Image>) -> Result<()> {
        self.files = build::take_action(&self.store, &self.settings, &action, &self.files, sources)?;
        Ok(())
    }

    fn set_variable(&mut self, name: &str, value: &str) -> Result<()> {
        let value =
            Expander { variables: Some(&self.variables), escape: '\\', has_quotes: false }.expand(value)?;
        self.variables.set(name, &value);
        let size: usize = self.variables.0.iter().map(|(name, value)| name.len() + value.len()).sum();
        ensure!(size <= MAX_ENVIRONMENT, "the variables take more than {} MiB", MAX_ENVIRONMENT >> 20);
        Ok(())
    }

    fn take(&mut self, instruction: &Instruction) -> Result<()> {
        let current = self.defaults.user.clone();
        match instruction {
            Instruction::Run { command, user } => {
                self.act(Action::Run(self.command(command, user.as_ref().unwrap_or(&current))?), Vec::new())
            }
            Instruction::Copy { hash, source, destination: given, owner, mode } => {
                let upload = uploads::find(&self.store, hash)?.context("its files have not been uploaded")?;
                let accounts = Accounts::of(&self.settings, &self.files)?;
                let mut destination = absolute(&self.directory(&accounts, &current)?, given);
                if matches!(given.rsplit('/').next(), Some("" | "." | "..")) && !destination.ends_with('/') {
                    destination.push('/');
                }
                let copy = step::Copy {
                    origin: Origin::Stage(0),
                    sources: vec![step::Source::Path {
                        pattern: source.clone(),
                        below: None,
                        unpacks: false,
                    }],
                    excluded: Vec::new(),
                    destination,
                    owner: Some(owner.clone().unwrap_or(current)),
                    modes: Vec::from_iter(mode.map(|set| ModeChange {
                        clear: 0o7777,
                        set,
                        set_if_executable: 0,
                    })),
                };
                self.act(Action::Copy(copy), vec![upload])
            }
            Instruction::Env(pairs) => {
                pairs.iter().try_for_each(|(name, value)| self.set_variable(name, value))
            }
            Instruction::Workdir(path) => {
                let path = absolute(self.defaults.workdir.as_deref().unwrap_or("/"), path);
                self.defaults.workdir = Some(path.clone());
                self.act(Action::MakeDirectory { path, user: current }, Vec::new())
            }
            Instruction::User(user) => {
                if let Ok(UserSpec { user: Id::Name(name), .. }) = user.parse() {
                    self.files =
                        accounts::with_account(&self.store, &self.settings, &self.files, &name)?.into();
                }
                self.defaults.user = user.clone();
                Ok(())
            }
        }
    }

    fn spec(&self, text: &str) -> Result<ProcessSpec> {
        let Run { arguments, environment, directory, .. } = self.command(text, &self.defaults.user)?;
        let env = environment.into_iter().map(Into::into).collect();
        Ok(ProcessSpec { env, cwd: Some(directory.into()), ..ProcessSpec::new(arguments) })
    }

    fn finish(self, id: &str, start: Option<Start>, log: &Log) -> Result<Built> {
        let Defaults { user, workdir, .. } = &self.defaults;
        let config = json!({"Env": self.config["Env"], "User": user, "WorkingDir": workdir});
        // A build that is all cached gives the same id, so it takes no image from a sandbox that is starting.
        let mut whole = build::configuration(self.files.config().created().as_deref(), self.files.layers());
        whole["config"] = config;
        let image = self.store.add_image(whole.to_string().as_bytes())?;
        self.store.tag(&source::image_name(id), &image)?;
        let mut source = Source::Image(image.id.to_string());
        if let Some(Start { command, ready_command }) = &start {
            let ready = ready_command.as_deref().unwrap_or(DEFAULT_READY);
            log.add(
                "info",
                &format!("start: {:.2000}; ready: {ready:.2000}", command.as_deref().unwrap_or("nothing")),
            );
            let (command, ready) =
                (command.as_deref().map(|it| self.spec(it)).transpose()?, self.spec(ready)?);
            let sandbox = Sandbox::in_image(&self.settings, self.settings.policy.clone(), &image, user)?;
            start::start_and_save(&self.settings, sandbox, command, ready, &source::snapshot_name(id))?;
            source = Source::Snapshot(source::snapshot_name(id));
        }
        Ok(Built { source, image: image.id.to_string(), defaults: self.defaults, start })
    }
}
