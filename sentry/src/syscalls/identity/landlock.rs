//! Landlock's syscalls, and those that ask about security modules.

use crate::kernel::prelude::*;
use crate::vfs::File;
use crate::vfs::landlock::{self, Handled, Ruleset, RulesetFile};
use abi::file::OpenFlags;
use abi::landlock::*;

/// `LSM_ID_CAPABILITY` and `LSM_ID_LANDLOCK`
const MODULES: [u64; 2] = [100, 110];

pub fn create_ruleset(task: &Task, attributes: UserPtr<[u64; 3]>, size: usize, flags: u32) -> SysResult<u64> {
    match flags {
        0 if attributes.is_null() => return err(EFAULT),
        0 => {}
        CREATE_RULESET_VERSION if attributes.is_null() && size == 0 => return Ok(ABI_VERSION),
        _ => return err(EINVAL),
    }
    let [fs, net, scoped] = task.read_extensible(attributes, size, size_of::<u64>())?;
    let handled = Handled {
        fs: AccessFs::from_bits(fs).or_errno(EINVAL)?,
        net: AccessNet::from_bits(net).or_errno(EINVAL)?,
        scoped: Scope::from_bits(scoped).or_errno(EINVAL)?,
    };
    if fs | net | scoped == 0 {
        return err(ENOMSG);
    }
    let ruleset = RulesetFile(Arc::new(Ruleset::new(task, handled)?));
    let file = File::anonymous(task, "anon_inode:[landlock-ruleset]", OpenFlags::RDWR, ruleset);
    task.files().insert(task, file, true).map(|fd| fd.0 as u64)
}

fn ruleset_of(task: &Task, fd: Fd) -> SysResult<Arc<Ruleset>> {
    Ok(task.files().get(fd)?.downcast::<RulesetFile>().or_errno(EBADFD)?.0.clone())
}

/// The rights of a rule, which must be among those that its ruleset handles.
fn allowed<F: bitflags::Flags<Bits = u64>>(bits: u64, handled: F) -> SysResult<F> {
    match bits {
        0 => err(ENOMSG),
        _ if bits & !handled.bits() != 0 => err(EINVAL),
        _ => Ok(F::from_bits_retain(bits)),
    }
}

pub fn add_rule(task: &Task, fd: Fd, kind: u32, rule: UserAddr, flags: u32) -> SysResult<()> {
    if flags != 0 {
        return err(EINVAL);
    }
    let ruleset = ruleset_of(task, fd)?;
    match kind {
        RULE_PATH_BENEATH => {
            let [low, high, parent] = task.read::<[u32; 3]>(rule.cast())?;
            let access = allowed(u64::from(high) << 32 | u64::from(low), ruleset.handled().fs)?;
            ruleset.allow_beneath(&task.files().get_any(Fd(parent as i32))?.location, access)
        }
        RULE_NET_PORT => {
            let [access, port] = task.read::<[u64; 2]>(rule.cast())?;
            let access = allowed(access, ruleset.handled().net)?;
            ruleset.allow_port(port.try_into().or_errno(EINVAL)?, access)
        }
        _ => err(EINVAL),
    }
}

pub fn restrict_self(task: &Task, fd: Fd, flags: u32) -> SysResult<()> {
    let who = task.credentials();
    if !who.no_new_privileges {
        who.require_locally(Caps::SYS_ADMIN)?;
    }
    if flags != 0 {
        return err(EINVAL);
    }
    task.set_credentials(landlock::restrict(task, &*ruleset_of(task, fd)?)?);
    Ok(())
}

pub fn list_modules(task: &Task, ids: UserPtr<u64>, size: UserPtr<u32>, flags: u32) -> SysResult<usize> {
    if flags != 0 {
        return err(EINVAL);
    }
    let (room, needed) = (task.read(size)?, size_of_val(&MODULES) as u32);
    task.write(size, &needed)?;
    if room < needed { err(E2BIG) } else { task.write_array(ids, &MODULES).map(|()| MODULES.len()) }
}

/// Neither module gives a task a label.
pub fn self_attribute(_task: &Task, attribute: u32) -> SysResult<()> {
    err(if attribute == 0 { EINVAL } else { EOPNOTSUPP })
}
