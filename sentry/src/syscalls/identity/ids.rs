//! User and group ids. The two kinds follow the same rules.

use crate::auth::IdKind as Kind;
use crate::auth::{Credentials, Ids};
use crate::kernel::prelude::*;

const UNCHANGED: u32 = u32::MAX;
const MAX_GROUPS: usize = 65536;

/// The kernel's id for one that may also be `UNCHANGED`.
fn given(task: &Task, kind: Kind, id: u32) -> SysResult<u32> {
    if id == UNCHANGED { Ok(id) } else { task.id_from_user(kind, id) }
}

/// `rule` gets the old ids and whether the task may choose any. Returns the old ids.
fn change(task: &Task, kind: Kind, rule: impl FnOnce(Ids, bool) -> SysResult<Ids>) -> SysResult<Ids> {
    let mut credentials = Credentials::clone(&task.credentials());
    let (old, capability) = match kind {
        Kind::User => (credentials.uid, Caps::SETUID),
        Kind::Group => (credentials.gid, Caps::SETGID),
    };
    let new = rule(old, credentials.effective.contains(capability))?;
    match kind {
        Kind::User => credentials.set_uids(new),
        Kind::Group => credentials.gid = new,
    }
    task.set_credentials(credentials);
    Ok(old)
}

fn choose(wanted: u32, old: u32, allowed: bool) -> SysResult<u32> {
    match wanted {
        UNCHANGED => Ok(old),
        _ if allowed => Ok(wanted),
        _ => err(EPERM),
    }
}

fn set_id(task: &Task, kind: Kind, id: u32) -> SysResult<()> {
    let id = task.id_from_user(kind, id)?;
    let rule = |old: Ids, privileged| match id {
        _ if privileged => Ok(Ids::all(id)),
        _ if id == old.real || id == old.saved => Ok(Ids { effective: id, fs: id, ..old }),
        _ => err(EPERM),
    };
    change(task, kind, rule).map(drop)
}

fn set_two(task: &Task, kind: Kind, real: u32, effective: u32) -> SysResult<()> {
    let (real, effective) = (given(task, kind, real)?, given(task, kind, effective)?);
    let rule = |old: Ids, privileged| {
        let saves = real != UNCHANGED || effective != UNCHANGED && effective != old.real;
        let real = choose(real, old.real, privileged || real == old.real || real == old.effective)?;
        let effective = choose(effective, old.effective, privileged || old.includes(effective))?;
        Ok(Ids { real, effective, saved: if saves { effective } else { old.saved }, fs: effective })
    };
    change(task, kind, rule).map(drop)
}

fn set_three(task: &Task, kind: Kind, ids: [u32; 3]) -> SysResult<()> {
    let [real, effective, saved] = ids.map(|id| given(task, kind, id));
    let (real, effective, saved) = (real?, effective?, saved?);
    let rule = |old: Ids, privileged| {
        let pick = |wanted, current| choose(wanted, current, privileged || old.includes(wanted));
        let effective = pick(effective, old.effective)?;
        Ok(Ids { real: pick(real, old.real)?, effective, saved: pick(saved, old.saved)?, fs: effective })
    };
    change(task, kind, rule).map(drop)
}

/// setfsuid(2) and setfsgid(2), which cannot fail: a refusal only leaves the id as it was.
fn set_fs(task: &Task, kind: Kind, id: u32) -> SysResult<u32> {
    let id = task.id_from_user(kind, id).unwrap_or(UNCHANGED);
    let rule = |old: Ids, privileged| {
        Ok(Ids { fs: choose(id, old.fs, privileged || old.includes(id)).unwrap_or(old.fs), ..old })
    };
    change(task, kind, rule).map(|old| task.id_to_user(kind, old.fs))
}

fn get_three(task: &Task, kind: Kind, places: [UserPtr<u32>; 3]) -> SysResult<()> {
    let ids = task.credentials().ids(kind);
    places
        .into_iter()
        .zip([ids.real, ids.effective, ids.saved])
        .try_for_each(|(place, id)| task.write(place, &task.id_to_user(kind, id)))
}

pub fn getuid(task: &Task) -> SysResult<Uid> {
    Ok(task.uid_to_user(task.credentials().uid.real))
}

pub fn geteuid(task: &Task) -> SysResult<Uid> {
    Ok(task.uid_to_user(task.credentials().uid.effective))
}

pub fn getresuid(
    task: &Task,
    real: UserPtr<Uid>,
    effective: UserPtr<Uid>,
    saved: UserPtr<Uid>,
) -> SysResult<()> {
    get_three(task, Kind::User, [real, effective, saved])
}

pub fn setuid(task: &Task, id: Uid) -> SysResult<()> {
    set_id(task, Kind::User, id)
}

pub fn setreuid(task: &Task, real: Uid, effective: Uid) -> SysResult<()> {
    set_two(task, Kind::User, real, effective)
}

pub fn setresuid(task: &Task, real: Uid, effective: Uid, saved: Uid) -> SysResult<()> {
    set_three(task, Kind::User, [real, effective, saved])
}

pub fn setfsuid(task: &Task, id: Uid) -> SysResult<Uid> {
    set_fs(task, Kind::User, id)
}

pub fn getgid(task: &Task) -> SysResult<Gid> {
    Ok(task.gid_to_user(task.credentials().gid.real))
}

pub fn getegid(task: &Task) -> SysResult<Gid> {
    Ok(task.gid_to_user(task.credentials().gid.effective))
}

pub fn getresgid(
    task: &Task,
    real: UserPtr<Gid>,
    effective: UserPtr<Gid>,
    saved: UserPtr<Gid>,
) -> SysResult<()> {
    get_three(task, Kind::Group, [real, effective, saved])
}

pub fn setgid(task: &Task, id: Gid) -> SysResult<()> {
    set_id(task, Kind::Group, id)
}

pub fn setregid(task: &Task, real: Gid, effective: Gid) -> SysResult<()> {
    set_two(task, Kind::Group, real, effective)
}

pub fn setresgid(task: &Task, real: Gid, effective: Gid, saved: Gid) -> SysResult<()> {
    set_three(task, Kind::Group, [real, effective, saved])
}

pub fn setfsgid(task: &Task, id: Gid) -> SysResult<Gid> {
    set_fs(task, Kind::Group, id)
}

pub fn getgroups(task: &Task, room: i32, list: UserPtr<Gid>) -> SysResult<usize> {
    let groups: Vec<_> = task.credentials().groups.iter().map(|gid| task.gid_to_user(*gid)).collect();
    match usize::try_from(room) {
        Ok(0) => {}
        Ok(room) if room >= groups.len() => task.write_array(list, &groups)?,
        _ => return err(EINVAL),
    }
    Ok(groups.len())
}

pub fn setgroups(task: &Task, count: u32, list: UserPtr<Gid>) -> SysResult<()> {
    let credentials = task.credentials();
    credentials.require_locally(Caps::SETGID)?;
    // Dropping a group can grant access, so the namespace's maker must have been allowed to.
    if !credentials.namespace.allows_setgroups() || credentials.namespace.gids.extents().is_empty() {
        return err(EPERM);
    }
    if count as usize > MAX_GROUPS {
        return err(EINVAL);
    }
    let mut groups = task.read_array(list, count as usize)?;
    for gid in &mut groups {
        *gid = task.gid_from_user(*gid)?;
    }
    groups.sort_unstable();
    task.set_credentials(Credentials { groups, ..Credentials::clone(&credentials) });
    Ok(())
}
