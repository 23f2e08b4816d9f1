//! Syscalls that describe the system, such as uname(2) and sysinfo(2).

use crate::base::{Sink, with_scratch};
use crate::caller::UserBuffer;
use crate::kernel;
use crate::kernel::namespace::UtsName;
use crate::kernel::prelude::*;
use abi::raw::general::{GRND_INSECURE, GRND_NONBLOCK, GRND_RANDOM};
use abi::resource::Sysinfo;

const MAX_NAME: usize = 64;

pub fn uname(task: &Task, out: UserPtr<[[u8; MAX_NAME + 1]; 6]>) -> SysResult<()> {
    let names = task.uts().lock().clone();
    let fields = [
        b"Linux",
        &names.host[..],
        kernel::RELEASE.as_bytes(),
        kernel::VERSION.as_bytes(),
        crate::arch::MACHINE.as_bytes(),
        &names.domain,
    ];
    task.write(
        out,
        &fields.map(|text| {
            std::array::from_fn(|index| text.get(index).filter(|_| index < MAX_NAME).copied().unwrap_or(0))
        }),
    )
}

fn set_name(
    task: &Task,
    address: UserPtr<u8>,
    length: u32,
    field: fn(&mut UtsName) -> &mut Vec<u8>,
) -> SysResult<()> {
    let uts = task.uts();
    task.require_over(&uts.ns, Caps::SYS_ADMIN)?;
    if length as usize > MAX_NAME {
        return err(EINVAL);
    }
    *field(&mut uts.lock()) = task.read_array(address, length as usize)?;
    Ok(())
}

pub fn sethostname(task: &Task, address: UserPtr<u8>, length: u32) -> SysResult<()> {
    set_name(task, address, length, |names| &mut names.host)
}

pub fn setdomainname(task: &Task, address: UserPtr<u8>, length: u32) -> SysResult<()> {
    set_name(task, address, length, |names| &mut names.domain)
}

pub fn sysinfo(task: &Task, out: UserPtr<Sysinfo>) -> SysResult<()> {
    let [total_ram, _, shared_ram, free_ram] = task.kernel.recent_memory_use();
    let info = Sysinfo {
        uptime: task.kernel.uptime().as_secs_f64().ceil() as i64,
        // In fixed point, with 16 bits of fraction.
        loads: task.kernel.load_averages().map(|load| (load * 65_536.0) as u64),
        total_ram,
        free_ram,
        shared_ram,
        processes: task.kernel.tasks.lock().tasks().len() as u16,
        unit: 1,
        ..Sysinfo::default()
    };
    task.write(out, &info)
}

pub fn vhangup(task: &Task) -> SysResult<()> {
    task.credentials().require(Caps::SYS_TTY_CONFIG)?;
    crate::tty::controlling_terminal(&task.process).inspect(|terminal| terminal.hang_up());
    Ok(())
}

pub fn getrandom(task: &Task, address: UserAddr, length: usize, flags: u32) -> SysResult<usize> {
    let exclusive = GRND_RANDOM | GRND_INSECURE;
    if flags & !(exclusive | GRND_NONBLOCK) != 0 || flags & exclusive == exclusive {
        return err(EINVAL);
    }
    let (mut buffer, mut done) = (UserBuffer::new(task, address, length.min(i32::MAX as usize))?, 0);
    while buffer.free_space() > 0 && (done == 0 || !task.is_interrupted()) {
        let step = with_scratch(buffer.free_space(), |bytes| {
            let count = rustix::rand::getrandom(&mut *bytes, rustix::rand::GetRandomFlags::empty())?;
            buffer.put(&bytes[..count])
        });
        match step {
            Err(_) if done > 0 => break,
            step => done += step?,
        }
    }
    Ok(done)
}

pub fn getcpu(task: &Task, cpu: UserPtr<u32>, node: UserPtr<u32>) -> SysResult<()> {
    // A thread that asked to be kept to some cores must not find itself on another.
    let actual = task.kernel.platform.cpu_number();
    let allowed = task.info.lock().scheduling.affinity.as_ref().and_then(|mask| {
        let has = |core: &u32| mask.get(*core as usize / 8).is_some_and(|byte| byte >> (core % 8) & 1 != 0);
        [actual].into_iter().chain(0..mask.len() as u32 * 8).find(has)
    });
    task.write_optional(cpu, &allowed.unwrap_or(actual))?;
    task.write_optional(node, &0)
}
