//! Starts builds, and records how they end.

use super::build_log::Log;
use super::names::{self, DEFAULT_TAG};
use super::recipe::Recipe;
use super::record::{Build, Built, Reason, Status, not_found};
use super::resolve::stored;
use super::{Templates, builder, defaults, pull, source};
use crate::image::Store;
use crate::policy::Policy;
use crate::serve::ceiling::Size;
use crate::serve::{Error, Result, blocking, logging};
use axum::http::StatusCode;
use serde_json::json;
use std::sync::Arc;

pub const MAX_RUNNING: usize = 4;
/// With those that wait for their turn.
pub const MAX_ACCEPTED: usize = 256;

/// A build that has the status `Building`.
struct Job {
    templates: Arc<Templates>,
    template: String,
    build: String,
    recipe: Recipe,
    policy: Policy,
    log: Log,
    _building: Building,
}

/// An entry of `Templates::building`. It is there before the build has its status, and until it has another.
struct Building(Arc<Templates>, [String; 2]);

impl Building {
    fn new(templates: &Arc<Templates>, template: &str, build: &str) -> Self {
        let ids = [names::id_for(template), build.into()];
        templates.building.lock().push(ids.clone());
        Self(templates.clone(), ids)
    }
}

impl Drop for Building {
    fn drop(&mut self) {
        let mut building = self.0.building.lock();
        building.iter().position(|ids| *ids == self.1).map(|index| building.swap_remove(index));
    }
}

impl Templates {
    /// Starts a build that is waiting. It goes on in the background.
    pub(super) async fn start_build(
        self: Arc<Self>,
        template: String,
        build: String,
        recipe: Recipe,
    ) -> Result<()> {
        recipe.check()?;
        recipe.from_image.iter().try_for_each(|image| self.settings.ceiling.check_image(image))?;
        let permit = self.accepted_builds.clone().try_acquire_owned();
        let permit =
            permit.map_err(|_| Error::new(StatusCode::TOO_MANY_REQUESTS, "too many builds are waiting"))?;
        // All of this happens, even if the client goes away.
        blocking(move || {
            self.catalog.refresh(&template)?;
            let Build { cpu_count, memory_mb, .. } = *self.catalog.get(&template)?.build(&build)?;
            let ceiling = &self.settings.ceiling;
            let policy = ceiling.policy_for(ceiling.grant(Size::default(), Size { cpu_count, memory_mb })?);
            let job = Job::new(self, template, build, recipe, policy)?;
            tokio::spawn(async move {
                // The build's status has the error.
                let _ = job.run().await;
                drop(permit);
            });
            Ok(())
        })
        .await
    }

    pub(super) async fn make_default(self: Arc<Self>, name: String) -> Result<()> {
        let (recipe, policy) =
            defaults::recipe(&name, &self.settings.ceiling.policy, self.base_is_a_clients());
        recipe.from_image.iter().try_for_each(|image| self.settings.ceiling.check_image(image))?;
        let failed = format!("the default template {name} cannot be made");
        let job = blocking(move || {
            let build = Build::new(vec![DEFAULT_TAG.into()], None, None);
            let template = self.catalog.add(Some(name), build.clone(), None)?;
            Job::new(self, template, build.id, recipe, policy)
        });
        job.await?.run().await.map_err(|error| Error::internal(format!("{failed}: {error}")))
    }
}

impl Job {
    fn new(
        templates: Arc<Templates>,
        template: String,
        build: String,
        recipe: Recipe,
        policy: Policy,
    ) -> Result<Self> {
        let _building = Building::new(&templates, &template, &build);
        let (template, log) = templates.catalog.change(&template, |record| {
            if std::mem::replace(&mut record.build_mut(&build)?.status, Status::Building) != Status::Waiting {
                return Err(Error::bad_request("the build has been started already"));
            }
            Ok((record.id.clone(), Log::create(&templates.catalog.log_path(&build))?))
        })?;
        let policy = Policy {
            audit: Some(templates.settings.audit_directory().join(format!("build-{build}.jsonl"))),
            ..policy
        };
        Ok(Self { templates, template, build, recipe, policy, log, _building })
    }

    async fn run(self) -> Result<()> {
        let (templates, Recipe { from_image, from_template, .. }) = (self.templates.clone(), &self.recipe);
        self.log.add(
            "info",
            &format!("FROM {:.400}", from_image.iter().chain(from_template).cloned().collect::<String>()),
        );
        // Before the turn is taken, since a default template needs one too.
        let found = match from_template {
            Some(name) => Some(templates.clone().obtain(name.clone()).await),
            None => None,
        };
        let _turn = templates.running_builds.acquire().await;
        blocking(move || {
            let base = match &found {
                Some(found) => found.as_ref().map(|it| it.built.clone()).map_err(Error::clone),
                None => self.base_image(),
            };
            let outcome = base
                .map_err(|error| Reason { message: error.message, step: "base".into() })
                .and_then(|base| {
                    builder::build(
                        &self.templates.settings.launcher,
                        &self.policy,
                        &self.build,
                        &self.recipe,
                        base,
                        &self.log,
                    )
                });
            drop(found);
            let outcome = self.finish(outcome);
            let error = outcome.as_ref().err().map(|error| &error.message);
            logging::info(
                "build ended",
                json!({"template": self.template, "build": self.build, "error": error}),
            );
            outcome
        })
        .await
    }

    /// With a login, the registry is asked even for an image that is stored.
    fn base_image(&self) -> Result<Built> {
        let (store, name) = (Store::open()?, self.recipe.from_image.as_deref().unwrap_or_default());
        let login = self.recipe.from_image_registry.as_ref();
        if login.is_some() || stored(&store, name, false)?.is_none() {
            pull::pull(&self.templates.settings, name, login)?;
        }
        self.templates.describe(&stored(&store, name, false)?.ok_or_else(|| not_found(name))?)
    }

    fn finish(&self, outcome: Result<Built, Reason>) -> Result<()> {
        let record = |outcome: Result<Built, Reason>| {
            let error = outcome.as_ref().err().map(|reason| Error::internal(&reason.message));
            error.iter().for_each(|error| self.log.add("error", &error.message));
            self.templates.catalog.finish(&self.template, &self.build, outcome).map(|()| error)
        };
        // The template may have been deleted, or have too many tags.
        let recorded = record(outcome)
            .or_else(|error| record(Err(Reason { message: error.message, step: "finalize".into() })));
        recorded
            .and_then(|error| error.map_or(Ok(()), Err))
            .inspect_err(|_| source::remove_build(&self.build))
    }
}
