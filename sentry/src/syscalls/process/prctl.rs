//! prctl(2).

use crate::auth::{Credentials, secure};
use crate::kernel::prelude::*;
use crate::mm::Mdwe;
use abi::raw::prctl::*;
use abi::signal::Signal;
use std::sync::atomic::Ordering::Relaxed;

const NAME_SIZE: usize = 16;

pub async fn prctl(
    task: &Task,
    option: u32,
    second: u64,
    third: u64,
    fourth: u64,
    fifth: u64,
) -> SysResult<u64> {
    let (process, address) = (&task.process, UserAddr(second));
    match option {
        PR_SET_PDEATHSIG => {
            process.relations.lock().parent_death_signal =
                Signal::or_none(second.try_into().or_errno(EINVAL)?)?
        }
        PR_GET_PDEATHSIG => {
            let signal = process.relations.lock().parent_death_signal;
            task.write(address.cast(), &signal.map_or(0, Signal::number))?;
        }
        PR_SET_CHILD_SUBREAPER => process.relations.lock().is_child_subreaper = second != 0,
        PR_GET_CHILD_SUBREAPER => {
            let adopts = process.relations.lock().is_child_subreaper;
            task.write(address.cast(), &i32::from(adopts))?;
        }
        PR_SET_DUMPABLE => task.memory()?.dumpable.store(boolean(second)?, Relaxed),
        PR_GET_DUMPABLE => return Ok(task.memory()?.dumpable.load(Relaxed).into()),
        PR_SET_NAME => {
            let mut name = [0; NAME_SIZE - 1];
            task.info.lock().name = match task.read_c_string(address, name.len()) {
                Err(ENAMETOOLONG) => task.read_bytes(address, &mut name).map(|()| name.to_vec()),
                result => result,
            }?;
        }
        PR_GET_NAME => {
            let mut name = task.info.lock().name.clone();
            name.resize(NAME_SIZE, 0);
            task.write_bytes(address, &name)?;
        }
        PR_GET_TID_ADDRESS => task.write(address.cast(), &task.clear_tid())?,
        PR_SET_TIMERSLACK => {
            task.info.lock().scheduling.timer_slack = second;
            task.thread()?.disable_fast_paths();
        }
        PR_GET_TIMERSLACK => return Ok(task.info.lock().scheduling.timer_slack()),
        PR_GET_SECCOMP => return Ok(task.seccomp_mode().number().into()),
        PR_SET_SECCOMP => super::seccomp::set_mode(task, second, UserAddr(third))?,
        PR_GET_TIMING => return Ok(PR_TIMING_STATISTICAL.into()),
        PR_SET_TIMING if second == PR_TIMING_STATISTICAL.into() => {}
        PR_GET_TSC => task.write(address.cast(), &PR_TSC_ENABLE)?,
        PR_SET_TSC if second == PR_TSC_ENABLE.into() => {}
        PR_SET_MDWE if third | fourth | fifth == 0 => {
            task.memory()?.set_mdwe(second.try_into().ok().and_then(Mdwe::from_bits).or_errno(EINVAL)?)?
        }
        PR_GET_MDWE if second | third | fourth | fifth == 0 => {
            return Ok(task.memory()?.mdwe().bits().into());
        }
        PR_GET_AUXV if fourth | fifth == 0 => {
            return super::layout::get_auxiliary_vector(task, address, third);
        }
        PR_SET_MM if fifth == 0 => Box::pin(super::layout::set(task, second as u32, third, fourth)).await?,
        _ => {
            let mut credentials = Credentials::clone(&task.credentials());
            let result = on_credentials(&mut credentials, option, [second, third, fourth, fifth])?;
            task.set_credentials(credentials);
            return Ok(result);
        }
    }
    Ok(0)
}

fn boolean(value: u64) -> SysResult<bool> {
    if value <= 1 { Ok(value == 1) } else { err(EINVAL) }
}

fn capability(number: u64) -> SysResult<Caps> {
    number
        .try_into()
        .ok()
        .and_then(|number| 1u64.checked_shl(number))
        .and_then(Caps::from_bits)
        .or_errno(EINVAL)
}

fn on_credentials(credentials: &mut Credentials, option: u32, arguments: [u64; 4]) -> SysResult<u64> {
    let bits = credentials.secure_bits;
    match (option, arguments) {
        (PR_SET_NO_NEW_PRIVS, [1, 0, 0, 0]) => credentials.no_new_privileges = true,
        (PR_GET_NO_NEW_PRIVS, [0, 0, 0, 0]) => return Ok(credentials.no_new_privileges.into()),
        (PR_GET_KEEPCAPS, _) => return Ok((bits & secure::KEEP_CAPS != 0).into()),
        (PR_SET_KEEPCAPS, [keep, ..]) => {
            let keep = if boolean(keep)? { secure::KEEP_CAPS } else { 0 };
            credentials.secure_bits = if bits & secure::KEEP_CAPS << 1 == 0 {
                bits & !secure::KEEP_CAPS | keep
            } else {
                return err(EPERM);
            };
        }
        (PR_GET_SECUREBITS, _) => return Ok(bits.into()),
        (PR_SET_SECUREBITS, [new, ..]) => {
            let locks = bits & secure::ALL << 1;
            let changeable = (secure::ALL | secure::ALL << 1) & !(locks | locks >> 1);
            if (new ^ u64::from(bits)) & !u64::from(changeable) != 0 {
                return err(EPERM);
            }
            credentials.require_locally(Caps::SETPCAP)?;
            credentials.secure_bits = new as u32;
        }
        (PR_CAPBSET_READ, [number, ..]) => {
            return Ok(credentials.bounding.contains(capability(number)?).into());
        }
        (PR_CAPBSET_DROP, [number, ..]) => {
            credentials.require_locally(Caps::SETPCAP)?;
            credentials.bounding -= capability(number)?;
        }
        (PR_CAP_AMBIENT, [action, number, 0, 0]) => match action.try_into().or_errno(EINVAL)? {
            PR_CAP_AMBIENT_CLEAR_ALL if number == 0 => credentials.ambient = Caps::empty(),
            PR_CAP_AMBIENT_IS_SET => return Ok(credentials.ambient.contains(capability(number)?).into()),
            PR_CAP_AMBIENT_LOWER => credentials.ambient -= capability(number)?,
            PR_CAP_AMBIENT_RAISE => {
                if !(credentials.permitted & credentials.inheritable).contains(capability(number)?)
                    || bits & secure::NO_AMBIENT_RAISE != 0
                {
                    return err(EPERM);
                }
                credentials.ambient |= capability(number)?;
            }
            _ => return err(EINVAL),
        },
        _ => return Err(unsupported("this prctl option", EINVAL)),
    }
    Ok(0)
}
