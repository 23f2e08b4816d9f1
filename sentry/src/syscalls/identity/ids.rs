//! User and group ids. The two kinds follow the same rules.

use crate::prelude::*;
use crate::task::{Credentials, Ids};

const UNCHANGED: u32 = u32::MAX;
const MAX_GROUPS: usize = 65536;

#[derive(Clone, Copy)]
enum Kind {
    User,
    Group,
}

/// `rule` gets the old ids and whether the task may choose any. Returns the old ids.
fn change(task: &Task, kind: Kind, rule: impl FnOnce(Ids, bool) -> SysResult<Ids>) -> SysResult<Ids> {
    let mut credentials = Credentials::clone(&task.credentials());
    let (old, capability) = match kind {
        Kind::User => (credentials.uid, Caps::SETUID),
        Kind::Group => (credentials.gid, Caps::SETGID),
    };
    let new = rule(old, credentials.has(capability))?;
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
        _ => Err(EPERM),
    }
}

fn set_id(task: &Task, kind: Kind, id: u32) -> SysResult<()> {
    let rule = |old: Ids, privileged| match id {
        UNCHANGED => Err(EINVAL),
        _ if privileged => Ok(Ids::all(id)),
        _ if id == old.real || id == old.saved => Ok(Ids { effective: id, fs: id, ..old }),
        _ => Err(EPERM),
    };
    change(task, kind, rule).map(drop)
}

fn set_two(task: &Task, kind: Kind, real: u32, effective: u32) -> SysResult<()> {
    let rule = |old: Ids, privileged| {
        let saves = real != UNCHANGED || effective != UNCHANGED && effective != old.real;
        let real = choose(real, old.real, privileged || real == old.real || real == old.effective)?;
        let effective = choose(effective, old.effective, privileged || old.includes(effective))?;
        Ok(Ids { real, effective, saved: if saves { effective } else { old.saved }, fs: effective })
    };
    change(task, kind, rule).map(drop)
}

fn set_three(task: &Task, kind: Kind, [real, effective, saved]: [u32; 3]) -> SysResult<()> {
    let rule = |old: Ids, privileged| {
        let pick = |wanted, current| choose(wanted, current, privileged || old.includes(wanted));
        let effective = pick(effective, old.effective)?;
        Ok(Ids { real: pick(real, old.real)?, effective, saved: pick(saved, old.saved)?, fs: effective })
    };
    change(task, kind, rule).map(drop)
}

/// It cannot fail: a refusal only leaves the id as it was.
fn set_fs(task: &Task, kind: Kind, id: u32) -> SysResult<u32> {
    let rule = |old: Ids, privileged| {
        Ok(Ids { fs: choose(id, old.fs, privileged || old.includes(id)).unwrap_or(old.fs), ..old })
    };
    change(task, kind, rule).map(|old| old.fs)
}

fn get_three(task: &Task, ids: Ids, places: [UserPtr<u32>; 3]) -> SysResult<()> {
    places
        .into_iter()
        .zip([ids.real, ids.effective, ids.saved])
        .try_for_each(|(place, id)| task.write(place, &id))
}

pub fn getuid(task: &Task) -> SysResult<Uid> {
    Ok(task.credentials().uid.real)
}

pub fn geteuid(task: &Task) -> SysResult<Uid> {
    Ok(task.credentials().uid.effective)
}

pub fn getresuid(
    task: &Task,
    real: UserPtr<Uid>,
    effective: UserPtr<Uid>,
    saved: UserPtr<Uid>,
) -> SysResult<()> {
    get_three(task, task.credentials().uid, [real, effective, saved])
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
    Ok(task.credentials().gid.real)
}

pub fn getegid(task: &Task) -> SysResult<Gid> {
    Ok(task.credentials().gid.effective)
}

pub fn getresgid(
    task: &Task,
    real: UserPtr<Gid>,
    effective: UserPtr<Gid>,
    saved: UserPtr<Gid>,
) -> SysResult<()> {
    get_three(task, task.credentials().gid, [real, effective, saved])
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
    let groups = &task.credentials().groups;
    match usize::try_from(room) {
        Ok(0) => {}
        Ok(room) if room >= groups.len() => task.write_array(list, groups)?,
        _ => return Err(EINVAL),
    }
    Ok(groups.len())
}

pub fn setgroups(task: &Task, count: u32, list: UserPtr<Gid>) -> SysResult<()> {
    let credentials = task.credentials();
    credentials.require(Caps::SETGID)?;
    if count as usize > MAX_GROUPS {
        return Err(EINVAL);
    }
    let mut groups = task.read_array(list, count as usize)?;
    if groups.contains(&UNCHANGED) {
        return Err(EINVAL);
    }
    groups.sort_unstable();
    task.set_credentials(Credentials { groups, ..Credentials::clone(&credentials) });
    Ok(())
}
