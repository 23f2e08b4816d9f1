//! What a sandbox takes from its image: the files, and the defaults of its processes.

use super::trust::{self, Store as TrustStore};
use super::user::{self, User};
use crate::image::{Image, Pull, Store};
use crate::jail::{self, allowed};
use crate::plan::ImagePlan;
use crate::policy::Policy;
use crate::policy::user::UserSpec;
use anyhow::{Context, Error, Result, anyhow, ensure};
use gofer::net::SecretConfig;
use oci_spec::image::Config;
use rustix::fs::StatVfsMountFlags;
use sentry::ImageReader;
use sentry::config::ImageFiles;
use std::ffi::OsString;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

pub struct OpenImage {
    image: Image,
    files: ImageFiles,
    disk_directory: PathBuf,
    pub disk_bytes: u64,
}

impl OpenImage {
    /// Pulls the image if the store lacks it.
    pub fn get(source: &str, policy: &Policy) -> Result<Self> {
        Self::new(Store::open()?.get(source, Pull::Missing)?, policy)
    }

    pub fn new(image: Image, policy: &Policy) -> Result<Self> {
        let (index, blobs) = image.open_files()?;
        let (disk_directory, disk) = (Store::directory()?, rustix::fs::fstatvfs(&index)?);
        ensure!(
            !disk.f_flag.contains(StatVfsMountFlags::NOEXEC),
            "no program can run from {}, which is mounted noexec: set XDG_DATA_HOME to another place",
            disk_directory.display()
        );
        let half_free = disk.f_bavail.saturating_mul(disk.f_frsize) / 2;
        let disk_bytes = policy.disk.unwrap_or(half_free.min(crate::policy::DEFAULT_DISK));
        Ok(Self { image, files: ImageFiles { index, blobs }, disk_directory, disk_bytes })
    }

    fn setting<'a, T: ?Sized>(&'a self, get: impl FnOnce(&'a Config) -> Option<&'a T>) -> Option<&'a T> {
        self.image.config().config().as_ref().and_then(get)
    }

    pub fn environment(&self) -> &[String] {
        self.setting(|config| config.env().as_deref()).unwrap_or_default()
    }

    /// Its `WORKDIR`.
    pub fn directory(&self) -> Option<PathBuf> {
        let directory = self.setting(|config| config.working_dir().as_deref()).filter(|it| !it.is_empty());
        directory.map(|directory| Path::new("/").join(directory))
    }

    /// As under Docker: the entrypoint, and then the command or else `CMD`. `--entrypoint`, even an empty one, drops `CMD`.
    pub fn arguments(&self, policy: &Policy, command: &[OsString]) -> Result<Vec<OsString>> {
        let words =
            |list: Option<&[String]>| Vec::from_iter(list.unwrap_or_default().iter().map(OsString::from));
        let mut arguments = match &policy.entrypoint {
            Some(program) => vec![program.into()],
            None => words(self.setting(|config| config.entrypoint().as_deref())),
        };
        if arguments == [""] {
            arguments.clear();
        }
        // The image's entrypoint is found from the image's directory, though the command may start in the workspace.
        let starts_elsewhere = !policy.no_workspace && policy.workdir.is_none() && !command.is_empty();
        if let Some(program) =
            arguments.first_mut().filter(|_| starts_elsewhere && policy.entrypoint.is_none())
            && program.as_encoded_bytes().contains(&b'/')
        {
            *program = self.directory().unwrap_or("/".into()).join(&*program).into();
        }
        arguments.extend_from_slice(command);
        if command.is_empty() && policy.entrypoint.is_none() {
            arguments.extend(words(self.setting(|config| config.cmd().as_deref())));
        }
        let strings = arguments.iter().map(|it| it.as_encoded_bytes());
        let mut strings = strings.chain(self.environment().iter().map(String::as_bytes));
        ensure!(strings.all(|it| !it.contains(&0)), "the image's command or environment has a NUL");
        Ok(arguments)
    }

    /// Looks the user up, and adds the authority of any secrets to the image's trust stores. A jailed process does the reading.
    pub fn inspect(
        &self,
        policy: &Policy,
        secrets: Option<&SecretConfig>,
    ) -> Result<(User, Vec<TrustStore>)> {
        let own = self.setting(|config| config.user().as_deref()).filter(|it| !it.is_empty()).unwrap_or("0");
        let wanted = match &policy.user {
            Some(wanted) => wanted.clone(),
            None => own.parse::<UserSpec>().map_err(|error| anyhow!("the image's USER {own:?}: {error}"))?,
        };
        let kept = Vec::from_iter(self.files.blobs.iter().chain([&self.files.index]).map(AsFd::as_fd));
        let outcome = jail::process::run_with_filter(allowed::IMAGE_JOB, &kept, || {
            let root =
                ImageReader::new(&self.files).map_err(|error| format!("the image's index: {error}"))?;
            let stores = secrets.map(|secrets| trust::system_stores(secrets, &root)).unwrap_or_default();
            Ok::<_, String>((user::look_up(&wanted, &root)?, stores))
        });
        let (account, stores) = outcome.context("cannot read the image")?.map_err(Error::msg)?;
        Ok((User::of_image(account), stores))
    }

    pub fn into_plan(self) -> ImagePlan {
        let Self { image, files, disk_directory, .. } = self;
        let (id, digest) = (image.id.as_str().into(), image.digest.as_str().into());
        ImagePlan { files, id, digest, disk_directory, lease: Box::new(image) }
    }
}
