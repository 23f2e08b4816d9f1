//! The guest's user, with the passwd and group entries that programs need to look it up.

use super::root::Root;
use crate::host::is_reserved;
use crate::policy::user::{Account, Id, MAX_DATABASE_SIZE, UserSpec};
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

const NAME: &str = "sandbox";
const DATABASES: [&str; 2] = ["/etc/passwd", "/etc/group"];

pub struct User {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub home: PathBuf,
    /// The path and new contents of each of /etc/passwd and /etc/group that lacked an entry.
    pub databases: Vec<(&'static str, Vec<u8>)>,
}

fn read_databases(root: &dyn Root) -> [Vec<u8>; 2] {
    DATABASES.map(|path| root.read(path, MAX_DATABASE_SIZE).map(|(_, contents)| contents).unwrap_or_default())
}

pub fn look_up(wanted: &UserSpec, root: &dyn Root) -> Result<Account, String> {
    let [passwd, group] = read_databases(root);
    wanted.look_up(&passwd, &group)
}

impl User {
    /// The user of a sandbox that has the host's system directories or a `rootfs`. By default it is the caller.
    pub fn new(wanted: Option<&UserSpec>, root: &dyn Root) -> Result<Self, String> {
        let caller = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        let [passwd, group] = read_databases(root);
        let (uid, gid) = match wanted {
            None => caller,
            Some(&UserSpec { user: Id::Number(uid), group: None }) => (uid, uid),
            Some(wanted) => wanted.look_up(&passwd, &group).map(|it| (it.uid, it.gid.unwrap_or(it.uid)))?,
        };
        let own_home =
            std::env::home_dir().filter(|home| uid == caller.0 && home.is_absolute() && !is_reserved(home));
        let home =
            own_home.unwrap_or_else(|| if uid == 0 { "/root".into() } else { Path::new("/home").join(NAME) });
        let entries = [
            (passwd, uid, format!("{NAME}:x:{uid}:{gid}::{}:/bin/sh\n", home.display())),
            (group, gid, format!("{NAME}:x:{gid}:\n")),
        ];
        let databases = DATABASES.into_iter().zip(entries).filter_map(|(path, (mut database, id, entry))| {
            if Id::Number(id).has_entry(&database) {
                return None;
            }
            database.extend(database.last().is_some_and(|last| *last != b'\n').then_some(b'\n'));
            database.extend(entry.bytes());
            Some((path, database))
        });
        Ok(Self { uid, gid, groups: Vec::new(), databases: databases.collect(), home })
    }

    /// As under Docker: the image's files stay as they are, and a user without an entry has group 0 and the home /.
    pub fn of_image(Account { uid, gid, mut groups, home }: Account) -> Self {
        let gid = gid.unwrap_or(0);
        groups.push(gid);
        groups.sort_unstable();
        groups.dedup();
        let home = home.map_or("/".into(), |home| OsString::from_vec(home).into());
        Self { uid, gid, groups, home, databases: Vec::new() }
    }
}
