//! The accounts in an image. A sandbox reads and changes them, so the image needs no program for it.

use super::source;
use crate::build::{Sandbox, Settings};
use crate::image::{Image, Store};
use crate::policy::user::{Account, Id, MAX_DATABASE_SIZE, UserSpec};
use anyhow::{Context, Error, Result, ensure};
use client::Files;
use serde_json::json;

/// The account that E2B's templates have. It may use sudo.
pub const USER: &str = "user";
const FIRST_ID: u32 = 1000;
const MAX_ACCOUNTS: u32 = 1000;

pub struct Accounts {
    passwd: Vec<u8>,
    group: Vec<u8>,
    /// bash, if the image has it.
    pub shell: &'static str,
}

fn if_present<T>(result: client::Result<T>) -> client::Result<Option<T>> {
    match result {
        Err(error) if error.errno == Some(libc::ENOENT) => Ok(None),
        result => result.map(Some),
    }
}

fn read(files: Files, path: &str) -> Result<Option<Vec<u8>>> {
    let mut bytes = Vec::new();
    Ok(if_present(files.read(path, 0..MAX_DATABASE_SIZE, &mut bytes))
        .context(path.to_owned())?
        .map(|_| bytes))
}

fn make_directory(files: Files, path: &str) -> Result<()> {
    if if_present(files.stat(path))?.is_none() {
        files.mkdir(path, 0o755).context(path.to_owned())?;
    }
    Ok(())
}

fn append(files: Files, path: &str, old: &[u8], line: &str) -> Result<()> {
    let separator = if old.last().is_none_or(|last| *last == b'\n') { "" } else { "\n" };
    files.append(path, 0o644, format!("{separator}{line}\n").as_bytes()).map(drop).context(path.to_owned())
}

impl Accounts {
    pub fn of(settings: &Settings, image: &Image) -> Result<Self> {
        Self::read(Sandbox::for_files(settings, image, "0:0")?.files())
    }

    fn read(files: Files) -> Result<Self> {
        Ok(Self {
            passwd: read(files, "/etc/passwd")?.unwrap_or_default(),
            group: read(files, "/etc/group")?.unwrap_or_default(),
            shell: if files.stat("/bin/bash").is_ok() { "/bin/bash" } else { "/bin/sh" },
        })
    }

    pub fn look_up(&self, user: &str) -> Result<Account> {
        user.parse::<UserSpec>().map_err(Error::msg)?.look_up(&self.passwd, &self.group).map_err(Error::msg)
    }

    fn add(&self, sandbox: &Sandbox, name: &str) -> Result<()> {
        let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
        ensure!(
            is_plain && name.len() <= 32 && !name.starts_with('.'),
            "{name:.100} is not a name for a user"
        );
        let is_free = |id: &u32| [&self.passwd, &self.group].iter().all(|it| !Id::Number(*id).has_entry(it));
        let uid =
            (FIRST_ID..FIRST_ID + MAX_ACCOUNTS).find(is_free).context("the image has too many accounts")?;
        let (files, home, gid) =
            (sandbox.files(), format!("/home/{name}"), Id::Name(name.into()).look_up(&self.group));
        ["/etc", "/home"].iter().try_for_each(|path| make_directory(files, path))?;
        if gid.is_none() {
            append(files, "/etc/group", &self.group, &format!("{name}:x:{uid}:"))?;
        }
        let gid = gid.unwrap_or(uid);
        append(files, "/etc/passwd", &self.passwd, &format!("{name}:x:{uid}:{gid}::{home}:{}", self.shell))?;
        if let Some(shadow) = read(files, "/etc/shadow")? {
            append(files, "/etc/shadow", &shadow, &format!("{name}:!:::::::"))?;
        }
        make_directory(sandbox.client.files_as(uid, gid).privileged(), &home)
    }
}

/// The image with this account, which is added if it is missing.
pub fn with_account(store: &Store, settings: &Settings, image: &Image, name: &str) -> Result<Image> {
    // A new layer would differ by its times, and no later step would be found in the cache.
    let key = json!(["account", image.layers(), name]).to_string();
    if let Some(cached) = store.cached_step(&key)? {
        return Ok(cached);
    }
    let sandbox = Sandbox::for_files(settings, image, "0:0")?;
    let (files, accounts) = (sandbox.files(), Accounts::read(sandbox.files())?);
    if accounts.look_up(name).is_err() {
        accounts.add(&sandbox, name)?;
    }
    if name == USER && if_present(files.stat("/etc/sudoers.d/user"))?.is_none() {
        make_directory(files, "/etc/sudoers.d")?;
        files.write("/etc/sudoers.d/user", 0o440, &b"user ALL=(ALL:ALL) NOPASSWD: ALL\n"[..])?;
    }
    let image = source::image_of(store, &sandbox.client, image)?;
    store.cache_step(&key, &image).map(|()| image)
}
