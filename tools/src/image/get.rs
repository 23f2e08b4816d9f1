//! Finds the image that a user names, and imports it if need be.

use super::import::Importer;
use super::progress::Progress;
use super::reference::{Reference, is_id};
use super::registry;
use super::source::archive::{self, Archive};
use super::source::{layout::Layout, split_name};
use super::store::{Image, Store, Table};
use crate::failure::Failure;
use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use std::fs::File;

/// When a registry is asked. An image in a file is always imported if it is new.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pull {
    Missing,
    Always,
    Never,
}

impl Store {
    /// `source` is a reference, an id or the start of one, `oci:DIR[:TAG]` or `docker-archive:FILE[:NAME]`.
    ///
    /// An import runs in a child process, so this one gains no thread and no credential. A download shows its progress.
    pub fn get(&self, source: &str, pull: Pull) -> Result<Image> {
        self.get_showing(source, pull, true)
    }

    pub fn get_showing(&self, source: &str, pull: Pull, shows_progress: bool) -> Result<Image> {
        let context = || format!("cannot import {source}");
        if let Some(rest) = source.strip_prefix("oci:") {
            self.get_from_layout(rest).with_context(context)
        } else if let Some(rest) =
            ["docker-archive:", "oci-archive:"].iter().find_map(|it| source.strip_prefix(it))
        {
            self.get_from_archive(rest).with_context(context)
        } else {
            self.get_by_name(source, pull, shows_progress)
        }
    }

    fn get_by_name(&self, name: &str, pull: Pull, shows_progress: bool) -> Result<Image> {
        let reference = Reference::parse(name);
        let named = reference.as_ref().ok().filter(|_| !is_id(name)).map(|it| self.named(it));
        match named.transpose()?.flatten() {
            Some(image) if pull != Pull::Always => return Ok(image),
            Some(_) => {}
            None => {
                if let Some(image) = self.complete_id(name)?.map(|id| self.image(&id)).transpose()?.flatten()
                {
                    return Ok(image);
                }
                ensure!(!is_id(name), "there is no image {name}");
            }
        }
        let reference = reference?;
        ensure!(pull != Pull::Never, "there is no image {name}");
        self.import_in_child(shows_progress, |importer| registry::pull(importer, &reference))
            .with_context(|| format!("cannot pull {}", reference.familiar()))
    }

    fn get_from_layout(&self, text: &str) -> Result<Image> {
        let (directory, name) = split_name(text);
        let layout = Layout(directory);
        let top = layout.find(name)?;
        let key = format!("layout {:?} {}", directory.canonicalize()?, top.digest);
        if let Some(image) = self.look_up(Table::Sources, &key)? {
            return Ok(image);
        }
        self.import_in_child(false, |importer| {
            let image = importer.import(&layout, &top)?;
            importer.store.set(Table::Sources, &key, &image).map(|()| image)
        })
    }

    fn get_from_archive(&self, text: &str) -> Result<Image> {
        let (path, name) = split_name(text);
        let file = File::open(path)?;
        let key_of = |file: &File| {
            Some(format!("{} {}", archive::identity(&file.metadata().ok()?)?, name.unwrap_or("")))
        };
        let key = key_of(&file);
        if let Some(image) = key.as_ref().map(|key| self.look_up(Table::Sources, key)).transpose()?.flatten()
        {
            return Ok(image);
        }
        self.import_in_child(false, |importer| {
            let image = Archive::open(file.try_clone()?, importer.store)?.import_one(importer, name)?;
            if let Some(key) = key.filter(|key| key_of(&file).as_ref() == Some(key)) {
                importer.store.set(Table::Sources, &key, &image)?;
            }
            Ok(image)
        })
    }

    /// Imports each image of an archive, and gives it the names that it has there.
    pub fn load(
        &self,
        archive: File,
        mut loaded: impl FnMut(&Image, &[Reference]) -> Result<()>,
    ) -> Result<()> {
        let progress = Progress::new(false);
        let importer = Importer::new(self, &progress);
        Archive::open(archive, self)?.import_all(&importer, |image, names| {
            names.iter().try_for_each(|name| self.set(Table::Names, &name.to_string(), &image))?;
            loaded(&image, &names)
        })
    }

    fn import_in_child(
        &self,
        is_shown: bool,
        work: impl FnOnce(&Importer<'_>) -> Result<Image>,
    ) -> Result<Image> {
        // The child shares this lease, which holds the image until this process has locked it.
        let store = self.reopen();
        store.lease()?;
        let parent = rustix::process::getpid();
        let import = || {
            rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
            ensure!(rustix::process::getppid() == Some(parent), "the parent has gone");
            let image = work(&Importer::new(&store, &Progress::new(is_shown)))?;
            store.hold_image(&image)?;
            Ok((image.id, image.digest))
        };
        let (id, digest) = crate::jail::process::run_in_child(|| import().map_err(Failure::from))?
            .map_err(|failure| anyhow::anyhow!(failure.message))?;
        Ok(store.image(&id)?.context("the image has been removed")?.with_digest(digest))
    }
}
