//! The user that a call names. It is looked up anew each time, since a guest may add users. All of this blocks.

use super::errors::at;
use crate::policy::user::{Account, Id, UserSpec, names_by_id};
use crate::serve::{Error, Result, Sandbox};
use client::protocol::FileKind;
use client::{Bytes, Client, Files};
use std::collections::HashMap;
use std::path::{Component, Path, PathBuf};

/// The most bytes of /etc/passwd or /etc/group that are read.
const MAX_DATABASE_SIZE: u64 = 1 << 20;

pub struct User {
    client: Client,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub home: PathBuf,
    user_names: HashMap<u32, String>,
    group_names: HashMap<u32, String>,
}

/// One that is missing or is no regular file has no entries.
fn read_database(client: &Client, path: &str) -> Result<Vec<u8>> {
    let mut contents = Vec::new();
    match client.files().privileged().read(path, 0..MAX_DATABASE_SIZE, &mut contents) {
        Err(error) if error.errno.is_none() => Err(error.into()),
        _ => Ok(contents),
    }
}

impl User {
    /// Without a name it is the sandbox's default user.
    pub fn look_up(sandbox: &Sandbox, name: Option<&str>) -> Result<Self> {
        let client = sandbox.client.clone();
        let (passwd, group) = (read_database(&client, "/etc/passwd")?, read_database(&client, "/etc/group")?);
        let account = match name.filter(|name| !name.is_empty()).unwrap_or(&sandbox.defaults.user) {
            "" => {
                let defaults = client.process_defaults()?;
                let account = UserSpec::from((defaults.uid, defaults.gid)).look_up(&passwd, &group);
                account.map(|account| Account { groups: defaults.groups, ..account })
            }
            // An image need not have /etc/passwd.
            "root" if !Id::Name("root".into()).has_entry(&passwd) => {
                UserSpec::from((0, 0)).look_up(&passwd, &group)
            }
            name => name.parse::<UserSpec>().map_err(Into::into).and_then(|it| it.look_up(&passwd, &group)),
        };
        let Account { uid, gid, mut groups, home } =
            account.map_err(|cause| Error::unauthorized(format!("invalid username: {cause}")))?;
        let gid = gid.unwrap_or(0);
        groups.extend((!groups.contains(&gid)).then_some(gid));
        let home = home.map_or("/".into(), |home| Bytes(home).as_os_str().into());
        Ok(Self {
            client,
            uid,
            gid,
            groups,
            home,
            user_names: names_by_id(&passwd),
            group_names: names_by_id(&group),
        })
    }

    /// As in E2B, permissions do not bind a call on files. What it makes belongs to the user.
    pub fn files(&self) -> Files<'_> {
        self.client.files_as(self.uid, self.gid).privileged()
    }

    pub fn user_name(&self, uid: u32) -> String {
        self.user_names.get(&uid).cloned().unwrap_or_else(|| uid.to_string())
    }

    pub fn group_name(&self, gid: u32) -> String {
        self.group_names.get(&gid).cloned().unwrap_or_else(|| gid.to_string())
    }

    /// An absolute path with no `.` or `..`. `~` and a relative path start at home.
    pub fn resolve(&self, path: &str) -> Result<Bytes> {
        let path = match path.strip_prefix('~') {
            Some(rest) if rest.is_empty() || rest.starts_with('/') => rest.trim_start_matches('/'),
            Some(_) => return Err(Error::bad_request("a path cannot start at another user's home")),
            None => path,
        };
        if path.len() >= libc::PATH_MAX as usize {
            return Err(Error::bad_request("the path is too long"));
        }
        let mut resolved = PathBuf::new();
        for component in self.home.join(path).components() {
            match component {
                Component::ParentDir => drop(resolved.pop()),
                other => resolved.push(other),
            }
        }
        Ok(resolved.into())
    }

    /// Makes the directories above `path` that are missing.
    pub fn make_parents(&self, path: &Bytes) -> Result<()> {
        let mut missing = Vec::new();
        for parent in Path::new(path.as_os_str()).ancestors().skip(1).map(Bytes::from) {
            match self.files().stat(parent.clone()) {
                Ok(info) if info.kind == FileKind::Directory => break,
                Ok(_) => return Err(Error::bad_request(format!("{parent:?}: not a directory"))),
                Err(error) if error.errno == Some(libc::ENOENT) => missing.push(parent),
                Err(error) => return Err(at(&parent)(error)),
            }
        }
        missing.iter().rev().try_for_each(|parent| match self.files().mkdir(parent.clone(), 0o755) {
            // Another call may have made it since.
            Err(error) if error.errno != Some(libc::EEXIST) => Err(at(parent)(error)),
            _ => Ok(()),
        })
    }
}
