//! Finds what a name stands for: a template or a snapshot, or else an image. What is missing is pulled or made.

use super::accounts::{Accounts, USER};
use super::names::{self, BASE, DEFAULT_TAG};
use super::pins::Pin;
use super::record::{Built, not_found};
use super::source::{self, Source};
use super::{Template, Templates, builder, pull, sharing};
use crate::image::{self, Image, Reference, Store};
use crate::serve::{Defaults, Error, Result, blocking, logging};
use axum::http::StatusCode;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde_json::json;
use std::sync::Arc;
use std::time::Duration;

/// The SDKs give a request 60 seconds.
const PATIENCE: Duration = Duration::from_secs(50);
const MAX_JOBS: usize = 16;
/// What has been made or fetched may be replaced by another replica before it is used.
const ATTEMPTS: usize = 3;

pub struct Found {
    id: String,
    alias: Option<String>,
    cpu_count: Option<u32>,
    memory_mb: Option<u64>,
    pub built: Built,
    pin: Option<Arc<Pin>>,
}

enum Lookup {
    Found(Box<Found>),
    MissingImage(String),
    MissingDefault(String),
    /// Another replica has made it. With the build's id, and whether it is a client's snapshot.
    MissingBuild(String, bool, Box<Found>),
}

impl Templates {
    /// Finds what a `templateID` names, for a new sandbox. A pull or a build goes on when this gives up.
    pub async fn resolve(self: &Arc<Self>, name: &str) -> Result<Template> {
        let found = tokio::time::timeout(PATIENCE, self.clone().obtain(name.into())).await.map_err(|_| {
            let message =
                format!("template '{name}' is being pulled or built, as on its first use: try again later");
            Error::new(StatusCode::SERVICE_UNAVAILABLE, message)
        })?;
        let Found { id, alias, cpu_count, memory_mb, built: Built { source, image, defaults, .. }, pin } =
            found?;
        self.catalog.count_spawn(&id);
        Ok(Template { id, alias, source, image, defaults, cpu_count, memory_mb, pin })
    }

    /// It is boxed, since a default template is built from another.
    pub(super) fn obtain(self: Arc<Self>, name: String) -> BoxFuture<'static, Result<Found>> {
        let look_up = {
            let (this, name) = (self.clone(), name.clone());
            move || this.look_up(&name)
        };
        Box::pin(async move {
            let mut failure = None;
            for _ in 0..ATTEMPTS {
                let this = self.clone();
                match blocking(look_up.clone()).await? {
                    Lookup::Found(found) => return Ok(*found),
                    Lookup::MissingDefault(name) => self.once(name.clone(), this.make_default(name)).await?,
                    Lookup::MissingImage(image) => {
                        self.once(image.clone(), blocking(move || this.import(&image))).await?
                    }
                    Lookup::MissingBuild(build, is_snapshot, found) => {
                        let (name, job) = (build.clone(), move || this.fetch(&build, &found, is_snapshot));
                        failure = self.once(name, blocking(job)).await.err();
                    }
                }
            }
            match blocking(look_up).await? {
                Lookup::Found(found) => Ok(*found),
                _ => Err(failure.unwrap_or_else(|| not_found(&name))),
            }
        })
    }

    fn fetch(&self, build: &str, found: &Found, is_snapshot: bool) -> Result<()> {
        self.catalog
            .registry
            .iter()
            .try_for_each(|it| sharing::download(it, build, &found.built, is_snapshot))
    }

    /// Starts a job unless one has the same name, and waits for that.
    async fn once(
        self: &Arc<Self>,
        name: String,
        job: impl Future<Output = Result<()>> + Send + 'static,
    ) -> Result<()> {
        let shared = {
            let (this, mut jobs) = (self.clone(), self.jobs.lock());
            if jobs.len() >= MAX_JOBS && !jobs.contains_key(&name) {
                return Err(Error::new(StatusCode::TOO_MANY_REQUESTS, "too many images are being pulled"));
            }
            let start = || {
                logging::info("making a template", json!({"name": name}));
                let shared = job
                    .inspect({
                        let name = name.clone();
                        move |_| drop(this.jobs.lock().remove(&name))
                    })
                    .boxed()
                    .shared();
                tokio::spawn(shared.clone());
                shared
            };
            jobs.entry(name.clone()).or_insert_with(start).clone()
        };
        shared.await
    }

    fn import(&self, image: &str) -> Result<()> {
        let id = pull::pull(&self.settings, image, None)?;
        // Only the operator's can be one.
        if image::is_file(image) {
            self.imported.get_or_init(|| id);
        }
        Ok(())
    }

    /// Whether `--template` names a template or a snapshot, which a client has made.
    pub(super) fn base_is_a_clients(&self) -> bool {
        let operators = self.settings.default_template.as_deref();
        operators.is_some_and(|text| self.catalog.get(names::split(text).0).is_ok())
    }

    /// As `names::for_build`. A template comes before an image, so none may take the name of the operator's image.
    pub(super) fn names_for_build(&self, text: &str, more_tags: &[String]) -> Result<(String, Vec<String>)> {
        let (name, tags) = names::for_build(text, more_tags)?;
        let operators = self.settings.default_template.as_deref().map(|text| names::split(text).0);
        match operators.is_some_and(|it| it.eq_ignore_ascii_case(&name)) && !self.base_is_a_clients() {
            true => Err(Error::forbidden(format!("the name {name} is the operator's"))),
            false => Ok((name, tags)),
        }
    }

    fn look_up(&self, given: &str) -> Result<Lookup> {
        let is_base = matches!(names::split(&given.to_ascii_lowercase()), (BASE, None | Some(DEFAULT_TAG)));
        let operators = self.settings.default_template.as_deref().filter(|_| is_base);
        let text = operators.map_or(given, |text| self.imported.get().map_or(text, String::as_str));
        let (name, tag) = names::split(text);
        // While the registry is away, a replica goes by what it has.
        let refreshed = if name.contains('/') { Ok(()) } else { self.catalog.refresh(name) };
        let error = match self.catalog.get_pinned(name, tag) {
            Ok((record, pin)) => {
                let (build, built) = record.tagged(tag)?;
                let (id, alias, cpu_count, memory_mb) =
                    (record.id.clone(), record.name.clone(), build.cpu_count, build.memory_mb);
                let found =
                    Found { id, alias, cpu_count, memory_mb, built: built.clone(), pin: Some(pin) }.into();
                return Ok(
                    match self.catalog.registry.is_none()
                        || sharing::is_here(&build.id, built, record.is_snapshot)?
                    {
                        true => Lookup::Found(found),
                        false => Lookup::MissingBuild(build.id.clone(), record.is_snapshot, found),
                    },
                );
            }
            Err(error) => refreshed.err().unwrap_or(error),
        };
        if operators.is_none() && names::is_default(name) && tag.is_none_or(|tag| tag == DEFAULT_TAG) {
            return Ok(Lookup::MissingDefault(name.to_ascii_lowercase()));
        }
        // No registry is told of a name that was most likely meant for a template.
        let may_pull = operators.is_some()
            || (text.contains('/') || tag.is_some_and(|tag| tag != DEFAULT_TAG))
                && self.catalog.get(name).is_err();
        let allowed = if operators.is_some() { Ok(()) } else { self.settings.ceiling.check_image(text) };
        let (store, id) = (Store::open()?, given.into());
        let image = match allowed {
            Err(refusal) if may_pull => return Err(refusal),
            Err(_) => None,
            Ok(()) => stored(&store, text, operators.is_some())?,
        };
        match image {
            Some(image) => {
                let (alias, cpu_count, memory_mb) = (is_base.then(|| BASE.into()), None, None);
                Ok(Lookup::Found(
                    Found { id, alias, cpu_count, memory_mb, built: self.describe(&image)?, pin: None }
                        .into(),
                ))
            }
            None if may_pull => Ok(Lookup::MissingImage(text.into())),
            None => Err(error),
        }
    }

    /// An image that names no user is run as `user` if it has that account.
    pub(super) fn describe(&self, image: &Image) -> Result<Built> {
        let (config, id) = (source::config_of(image)?, image.id.to_string());
        let setting = |name| config[name].as_str().filter(|it: &&str| !it.is_empty()).map(String::from);
        let known = self.has_user.lock().get(&id).copied();
        let has_user = match known {
            _ if setting("User").is_some() => false,
            Some(has_user) => has_user,
            None => {
                let settings =
                    builder::settings(&self.settings.launcher, &self.settings.ceiling.policy, &|_| ());
                let has_user = Accounts::of(&settings, image)?.look_up(USER).is_ok();
                *self.has_user.lock().entry(id.clone()).or_insert(has_user)
            }
        };
        let workdir = setting("WorkingDir").map(|path| crate::build::absolute("/", &path));
        let defaults =
            Defaults { user: if has_user { USER } else { "" }.into(), workdir, ..Defaults::default() };
        Ok(Built { source: Source::Image(id.clone()), image: id, defaults, start: None })
    }
}

/// Only the operator may name an image by its id, for which the ceiling has no patterns.
pub fn stored(store: &Store, name: &str, allows_id: bool) -> anyhow::Result<Option<Image>> {
    let named = Reference::parse(name).ok().map(|reference| store.named(&reference)).transpose()?.flatten();
    if named.is_some() || !allows_id {
        return Ok(named);
    }
    Ok(store.complete_id(name)?.map(|id| store.image(&id)).transpose()?.flatten())
}
