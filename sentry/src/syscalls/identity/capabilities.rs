//! capget and capset.

use crate::auth::Credentials;
use crate::kernel::prelude::*;
use abi::raw::general::{
    _LINUX_CAPABILITY_VERSION_1, _LINUX_CAPABILITY_VERSION_2, _LINUX_CAPABILITY_VERSION_3,
};

/// `struct __user_cap_data_struct`: 32 bits each of the effective, permitted and inheritable sets.
type CapUserData = [u32; 3];

/// How many `CapUserData` the header's version has, and the task that it names.
fn read_header(task: &Task, header: UserPtr<u32>) -> SysResult<(usize, Pid)> {
    let count = match task.read(header)? {
        _LINUX_CAPABILITY_VERSION_1 => 1,
        _LINUX_CAPABILITY_VERSION_2 | _LINUX_CAPABILITY_VERSION_3 => 2,
        _ => return task.write(header, &_LINUX_CAPABILITY_VERSION_3).and(err(EINVAL)),
    };
    Ok((count, task.read(header.at(1)?)? as Pid))
}

pub fn capget(task: &Task, header: UserPtr<u32>, data: UserPtr<CapUserData>) -> SysResult<()> {
    let (count, tid) = match read_header(task, header) {
        // This is how a program asks for the version.
        Ok(_) | Err(EINVAL) if data.is_null() => return Ok(()),
        Ok((_, ..0)) => return err(EINVAL),
        result => result?,
    };
    let credentials = task.find_or_self(tid)?.credentials();
    let sets = [credentials.effective, credentials.permitted, credentials.inheritable];
    task.write_array(data, &[0, 32].map(|shift| sets.map(|set| (set.bits() >> shift) as u32))[..count])
}

pub fn capset(task: &Task, header: UserPtr<u32>, data: UserPtr<CapUserData>) -> SysResult<()> {
    let (count, tid) = read_header(task, header)?;
    if tid != 0 && tid != task.own_tid() {
        return err(EPERM);
    }
    let halves = task.read_array(data, count)?;
    let [effective, permitted, inheritable] = [0, 1, 2].map(|set| {
        Caps::from_bits_truncate(halves.iter().rev().fold(0, |bits, half| bits << 32 | u64::from(half[set])))
    });
    let old = task.credentials();
    let may_inherit = old.inheritable
        | if old.effective.contains(Caps::SETPCAP) { old.bounding } else { old.bounding & old.permitted };
    if !may_inherit.contains(inheritable)
        || !old.permitted.contains(permitted)
        || !permitted.contains(effective)
    {
        return err(EPERM);
    }
    let ambient = old.ambient & permitted & inheritable;
    task.set_credentials(Credentials {
        effective,
        permitted,
        inheritable,
        ambient,
        ..Credentials::clone(&old)
    });
    Ok(())
}
