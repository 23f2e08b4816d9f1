//! A replica's paused sandbox, in the registry.
//!
//! The artifact exists only while the sandbox is paused. A replica may run or end the sandbox only once it has deleted the
//! artifact, which just one can do. So a record that names an artifact is a mere copy, and is void when the registry has another.

use super::{Lifecycle, Run, State, Turn};
use crate::image::{Artifact, Descriptor, Digest};
use crate::serve::peers::calls::Has;
use crate::serve::record::Record;
use crate::serve::registry::{Kind, Registry};
use crate::serve::{Error, Result, templates};
use crate::snapshot::Store;
use std::sync::Arc;

impl Lifecycle {
    /// Whether it is paused, and the registry should have it but may not.
    pub fn awaits_publishing(&self) -> bool {
        let is_saved = matches!(*self.run.lock(), Run::Paused);
        is_saved && self.supervisors.settings.registry.is_some() && !self.is_published()
    }

    pub fn is_published(&self) -> bool {
        self.state() == State::Paused && self.record().artifact.is_some() && self.unsent.lock().is_none()
    }

    /// Asks the registry, and gives up this copy if it is void. It blocks.
    pub fn end_if_void(self: &Arc<Self>) {
        // During a change, the registry's answer would say nothing.
        if self.is_published() && !self.turn.is_locked() {
            let (registry, known) = (&self.supervisors.settings.registry, self.record().artifact.clone());
            let found = registry.as_ref().and_then(|it| it.get(Kind::Sandbox, &self.id).ok());
            if found.is_some_and(|found| found.map(|it| it.digest()) != known) {
                let _ = self.turn().and_then(|turn| turn.artifact());
            }
        }
    }

    /// What other replicas are told.
    pub fn presence(&self) -> Has {
        let is_usable = self.current().is_some_and(|(sandbox, _)| !sandbox.has_ended());
        match self.state() {
            State::Ended => Has::No,
            _ if self.is_published() && !self.turn.is_locked() => Has::Published,
            _ if self.supervisors.is_stopping() && (!is_usable || self.turn.is_locked()) => Has::Leaving,
            _ => Has::Yes,
        }
    }
}

impl Turn<'_> {
    fn registry(&self) -> Result<&Registry> {
        let refusal =
            || Error::conflict("a replica has paused the sandbox, so this server needs its --registry");
        self.supervisors.settings.registry.as_deref().ok_or_else(refusal)
    }

    /// Sends the saved sandbox's image and snapshot, if this is a replica.
    pub(super) fn upload(&self) -> Result<Option<Vec<Descriptor>>> {
        let (registry, record) = (&self.supervisors.settings.registry, self.record());
        registry.as_ref().map(|it| it.upload(&record.options.image, Some(&record.snapshot()))).transpose()
    }

    fn compose(&self, record: &Record, layers: Vec<Descriptor>) -> Result<Artifact> {
        self.registry()?.compose(Kind::Sandbox, &Record { artifact: None, ..record.clone() }, layers)
    }

    pub(super) fn publish_with(&self, layers: Vec<Descriptor>) -> Result<()> {
        let artifact = self.compose(&self.record(), layers)?;
        let record = self.changed(|record| record.artifact = Some(artifact.digest()));
        *self.lifecycle.unsent.lock() = Some(artifact.into());
        // The record comes first. After a crash, one that named no artifact could bring back what another replica has killed.
        self.store(record).inspect_err(|_| *self.lifecycle.unsent.lock() = None)?;
        self.send()
    }

    fn send(&self) -> Result<()> {
        let Some(artifact) = self.lifecycle.unsent.lock().clone() else { return Ok(()) };
        let (registry, id) = (self.registry()?, &self.lifecycle.id);
        // An earlier try may have arrived unseen, and another replica may have run and paused the sandbox since.
        match registry.get(Kind::Sandbox, id)? {
            None => registry.put(Kind::Sandbox, id, &artifact)?,
            Some(found) if found.digest() == artifact.digest() => {}
            Some(_) => return Err(self.taken()),
        }
        *self.lifecycle.unsent.lock() = None;
        Ok(())
    }

    /// Does what `Lifecycle::awaits_publishing` says is due.
    pub fn publish(&self) -> Result<()> {
        if self.lifecycle.awaits_publishing() && self.record().artifact.is_none() {
            self.upload()?.map(|layers| self.publish_with(layers)).transpose()?;
        }
        self.send()
    }

    fn taken(&self) -> Error {
        let moved = || Error::unavailable("another replica has just changed the sandbox: try again");
        self.forget("moved").err().unwrap_or_else(moved)
    }

    /// The artifact that the record names. If that has gone, so does this copy.
    fn artifact(&self) -> Result<Option<Artifact>> {
        let Some(digest) = &self.record().artifact else { return Ok(None) };
        self.send()?;
        let found = self.registry()?.get(Kind::Sandbox, &self.lifecycle.id)?;
        found.filter(|it| it.digest() == *digest).map(Some).ok_or_else(|| self.taken())
    }

    /// Makes the sandbox this replica's alone. With `needs_files` it fetches them first, if they are not here.
    pub(super) fn claim(&self, needs_files: bool) -> Result<()> {
        let Some(artifact) = self.artifact()? else { return Ok(()) };
        let (registry, id, name) = (self.registry()?, &self.lifecycle.id, self.record().snapshot());
        if needs_files && !Store::open()?.has(&name) {
            let has_own_image = registry.read::<Record>(Kind::Sandbox, &artifact)?.own_image.is_some();
            let image = registry.download(&artifact, Some(&name))?;
            if has_own_image {
                let source = templates::keep(&image)?;
                self.store(self.changed(|record| record.own_image = Some(source)))?;
            }
        }
        if !registry.swap(Kind::Sandbox, id, Some(&artifact), None)? {
            return Err(self.taken());
        }
        if let Err(error) = self.store(self.changed(|record| record.artifact = None)) {
            // The next tick puts it back.
            *self.lifecycle.unsent.lock() = Some(artifact.into());
            return Err(error);
        }
        registry.discard(&artifact, None);
        Ok(())
    }

    /// Like `store`, for a sandbox that may be published.
    pub(super) fn amend(&self, mut record: Record) -> Result<()> {
        let Some(old) = self.artifact()? else { return self.store(record) };
        let registry = self.registry()?;
        // Only the replica that has the files has a name for the image.
        let own_image = registry.read::<Record>(Kind::Sandbox, &old)?.own_image;
        let new = self.compose(&Record { own_image, ..record.clone() }, old.layers.clone())?;
        if !registry.swap(Kind::Sandbox, &record.id, Some(&old), Some(&new))? {
            return Err(self.taken());
        }
        registry.discard(&old, Some(&new));
        record.artifact = Some(new.digest());
        self.store(record)
    }

    /// For a new lifecycle whose record is from the registry.
    pub fn adopt(&self) -> Result<()> {
        self.set_run(Run::Paused);
        self.store(self.changed(|_| ())).inspect_err(|_| self.set_run(Run::Ended))?;
        self.note("adopted");
        Ok(())
    }

    /// Gives up this replica's copy, if the registry has the sandbox.
    pub fn release(&self) -> Result<()> {
        if self.lifecycle.is_published() { self.forget("moved") } else { Ok(()) }
    }

    /// Leaves the sandbox to the other replicas. If it runs, it is paused until its next request.
    pub fn evict(&self) -> Result<()> {
        if self.lifecycle.state() == State::Running {
            self.save(true, Some(self.record().end_at))?;
        }
        self.publish()?;
        let is_unsaved = || Error::internal("it could not be saved at its deadline");
        self.lifecycle.is_published().then(|| self.release()).ok_or_else(is_unsaved)?
    }
}

/// The record of a paused sandbox that the registry has.
pub fn read_published(registry: &Registry, id: &str) -> Result<Option<Record>> {
    let Some(artifact) = registry.get(Kind::Sandbox, id)? else { return Ok(None) };
    let record: Record = registry.read(Kind::Sandbox, &artifact)?;
    // Both name files of this host.
    if record.id != id || Digest::try_from(record.options.image.clone()).is_err() {
        return Err(Error::internal(format!("the registry has a damaged record of the sandbox {id}")));
    }
    Ok(Some(Record { artifact: Some(artifact.digest()), own_image: None, ..record }))
}
