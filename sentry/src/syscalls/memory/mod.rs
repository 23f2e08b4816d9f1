//! Syscalls on the address space.

mod numa;

use crate::kernel::prelude::*;
use crate::kernel::task::PidFd;
use crate::mm::{MapRequest, VmFlags, page_range};
use abi::memory::{MapFlags, Protection, RemapFlags, is_page_aligned, page_down, page_up};
use abi::raw::general as raw;
use abi::resource::Resource;

super::table::syscalls! {
    mmap(Pointer, Size, Flags(flag_names::<Protection>), Flags(flag_names::<MapFlags>), Descriptor, Hex) => mmap.await, Partial("No huge pages.");
    munmap(Pointer, Size) => munmap.await, Full;
    mprotect(Pointer, Size, Flags(flag_names::<Protection>)) => mprotect.await, Full;
    mremap(Pointer, Size, Size, Flags(flag_names::<RemapFlags>), Pointer) => mremap.await, Partial("MREMAP_DONTUNMAP is for private anonymous memory only.");
    mseal(Pointer, Size, Hex) => mseal.await, Full;
    brk(Pointer) => brk.await, Full;
    madvise(Pointer, Size, Int) => madvise.await, Partial("No merging, poisoning or guard regions.");
    process_madvise(Descriptor, Pointer, Size, Int, Hex) => process_madvise.await, Partial("No MADV_COLLAPSE.");
    msync(Pointer, Size, Hex) => msync, Full;
    mincore(Pointer, Size, Pointer) => mincore, Partial("Of a host file, only the pages that the process has touched count.");
    remap_file_pages(Pointer, Size, Hex, Size, Hex) => remap_file_pages.await, Full;
    set_mempolicy(Hex, Pointer, Size) => numa::set_mempolicy, Full;
    get_mempolicy(Pointer, Pointer, Size, Pointer, Hex) => numa::get_mempolicy, Full;
    mbind(Pointer, Size, Hex, Pointer, Size, Hex) => numa::mbind.await, Full;
    migrate_pages(Int, Size, Pointer, Pointer) => numa::migrate_pages, Full;
    move_pages(Int, Size, Pointer, Pointer, Pointer, Hex) => numa::move_pages, Full;
    mlock(Pointer, Size) => mlock.await, Partial(SWAPPABLE);
    mlock2(Pointer, Size, Hex) => mlock2.await, Partial(SWAPPABLE);
    munlock(Pointer, Size) => munlock, Full;
    mlockall(Hex) => mlockall, Partial(SWAPPABLE);
    munlockall() => munlockall, Full;
}

const SWAPPABLE: &str = "It fails with EPERM if the host has swap, since the host is not told.";

async fn mmap(
    task: &Task,
    address: UserAddr,
    length: u64,
    protection: Protection,
    flags: MapFlags,
    fd: Fd,
    offset: u64,
) -> SysResult<UserAddr> {
    if !is_page_aligned(offset) {
        return err(EINVAL);
    }
    let file = if flags.contains(MapFlags::ANONYMOUS) { None } else { Some((task.files().get(fd)?, offset)) };
    if flags.contains(MapFlags::HUGETLB) {
        return err(if file.is_some() { EINVAL } else { unsupported("MAP_HUGETLB", ENOMEM) });
    }
    if length == 0 {
        return err(EINVAL);
    }
    let size = page_up(length).filter(|size| *size <= platform::GUEST_TOP).or_errno(ENOMEM)?;
    match flags.bits() & raw::MAP_TYPE {
        raw::MAP_SHARED | raw::MAP_PRIVATE => {}
        raw::MAP_DROPPABLE if file.is_none() && !flags.intersects(MapFlags::LOCKED | MapFlags::GROWSDOWN) => {
        }
        raw::MAP_SHARED_VALIDATE if file.is_some() => {
            _ = MapFlags::from_bits(flags.bits()).or_errno(EOPNOTSUPP)?
        }
        _ => return err(EINVAL),
    }
    if file.is_some() && offset.checked_add(size).is_none_or(|end| end > i64::MAX as u64) {
        return err(EOVERFLOW);
    }
    if flags.contains(MapFlags::LOCKED) {
        check_may_lock(task)?;
    }
    let request =
        MapRequest { address: address.0, size, protection: protection & Protection::ACCESS, flags, file };
    task.memory()?.map(task, request).await.map(UserAddr)
}

async fn munmap(task: &Task, address: UserAddr, length: u64) -> SysResult<()> {
    let range = page_range(address, length)
        .ok()
        .filter(|range| !range.is_empty() && range.end < crate::arch::USER_ADDRESS_END);
    task.memory()?.unmap(task, range.or_errno(EINVAL)?).await
}

async fn mprotect(task: &Task, address: UserAddr, length: u64, protection: Protection) -> SysResult<()> {
    match page_range(address, length)? {
        range if range.is_empty() => Ok(()),
        range => {
            task.memory()?
                .protect(task, range, Protection::from_bits(protection.bits()).or_errno(EINVAL)?)
                .await
        }
    }
}

async fn mremap(
    task: &Task,
    address: UserAddr,
    old_length: u64,
    new_length: u64,
    flags: RemapFlags,
    target: UserAddr,
) -> SysResult<UserAddr> {
    let old = page_range(address, old_length).or_errno(EINVAL)?;
    let size =
        page_up(new_length).filter(|size| (1..=platform::GUEST_TOP).contains(size)).or_errno(EINVAL)?;
    let consistent = RemapFlags::all().contains(flags)
        && (flags.is_empty() || flags.contains(RemapFlags::MAYMOVE))
        && (!flags.contains(RemapFlags::DONTUNMAP) || size == old.end - old.start);
    if !consistent {
        return err(EINVAL);
    }
    task.memory()?.remap(task, old, size, flags, target.0).await.map(UserAddr)
}

async fn mseal(task: &Task, address: UserAddr, length: u64, flags: u64) -> SysResult<()> {
    match page_range(address, length).ok().filter(|_| flags == 0).or_errno(EINVAL)? {
        range if range.is_empty() => Ok(()),
        range => task.memory()?.mark(task, range, |flags| *flags |= VmFlags::SEALED).await,
    }
}

async fn brk(task: &Task, address: UserAddr) -> SysResult<UserAddr> {
    Ok(UserAddr(task.memory()?.set_break(task, address.0).await))
}

async fn madvise(task: &Task, address: UserAddr, length: u64, advice: u32) -> SysResult<()> {
    let range = page_range(address, length).or_errno(EINVAL)?;
    match advice {
        raw::MADV_POPULATE_READ => Box::pin(crate::mm::populate(task, range, Protection::READ)).await,
        raw::MADV_POPULATE_WRITE => Box::pin(crate::mm::populate(task, range, Protection::WRITE)).await,
        _ => task.memory()?.advise(task, range, advice).await,
    }
}

async fn process_madvise(
    task: &Task,
    pidfd: Fd,
    vectors: UserPtr<[u64; 2]>,
    count: usize,
    advice: u32,
    flags: u32,
) -> SysResult<u64> {
    if flags != 0 || count > raw::UIO_MAXIOV as usize {
        return err(EINVAL);
    }
    let (ranges, target) = (task.read_array(vectors, count)?, PidFd::resolve(task, pidfd)?.0.task()?);
    let memory = target.memory()?;
    if !task.may_inspect(&target, true) {
        return err(EACCES);
    }
    if !matches!(advice, raw::MADV_COLD | raw::MADV_PAGEOUT | raw::MADV_WILLNEED) {
        return err(EINVAL);
    }
    if memory.id != task.memory()?.id {
        task.credentials().require(Caps::SYS_NICE)?;
    }
    let mut done = 0u64;
    for [start, length] in ranges {
        let advise = async {
            memory.advise(task, page_range(UserAddr(start), length).or_errno(EINVAL)?, advice).await
        };
        match advise.await {
            Ok(()) => done += length,
            Err(error) if done == 0 => return Err(error),
            Err(_) => break,
        }
    }
    Ok(done)
}

fn msync(task: &Task, address: UserAddr, length: u64, flags: u32) -> SysResult<()> {
    let modes = raw::MS_SYNC | raw::MS_ASYNC;
    if flags & !(modes | raw::MS_INVALIDATE) != 0 || flags & modes == modes {
        return err(EINVAL);
    }
    task.memory()?.sync(
        page_range(address, length)?,
        flags & raw::MS_SYNC != 0,
        flags & raw::MS_INVALIDATE != 0,
    )
}

fn mincore(task: &Task, address: UserAddr, length: u64, out: UserAddr) -> SysResult<()> {
    let (range, step) =
        (page_range(address, length)?, crate::config::MAX_PAGES_ASKED * abi::memory::PAGE_SIZE);
    let mut done = 0;
    for start in range.clone().step_by(step as usize) {
        let pages = task.residence(start..range.end.min(start.saturating_add(step)))?;
        task.write_bytes(out.offset(done)?, &pages)?;
        done += pages.len();
    }
    Ok(())
}

async fn remap_file_pages(
    task: &Task,
    address: u64,
    size: u64,
    unused: u64,
    page: u64,
    _flags: u64,
) -> SysResult<()> {
    let (address, size, memory) = (page_down(address), page_down(size), task.memory()?);
    let end = address.checked_add(size).filter(|_| size > 0 && unused == 0).or_errno(EINVAL)?;
    let offset =
        page.checked_mul(abi::memory::PAGE_SIZE).filter(|it| it.saturating_add(size) <= i64::MAX as u64);
    let look = |address| {
        let found = memory.with_vma(address, |vma| {
            Some((vma.file.as_ref().filter(|_| vma.is_shared())?.file.clone(), vma.protection))
        });
        found.flatten().or_errno(EINVAL)
    };
    let ((file, protection), (last_file, _)) = (look(address)?, look(end - 1)?);
    if !Arc::ptr_eq(&file, &last_file) || !memory.is_mapped(address..end) {
        return err(EINVAL);
    }
    let (flags, file) = (MapFlags::SHARED | MapFlags::FIXED, Some((file, offset.or_errno(EINVAL)?)));
    memory.map(task, MapRequest { address, size, protection, flags, file }).await.map(drop)
}

/// The host is not told of a lock, so a lock holds only where the host cannot swap.
pub(super) fn check_host_keeps_pages(task: &Task) -> SysResult<()> {
    if task.kernel.config.host_has_swap {
        Err(unsupported("locking memory on a host with swap", EPERM))
    } else {
        Ok(())
    }
}

fn check_may_lock(task: &Task) -> SysResult<()> {
    check_host_keeps_pages(task)?;
    if task.limit(Resource::LockedMemory).soft > 0 {
        Ok(())
    } else {
        task.credentials().require(Caps::IPC_LOCK)
    }
}

fn set_locked(task: &Task, address: UserAddr, length: u64, locked: bool) -> SysResult<std::ops::Range<u64>> {
    let range = page_down(address.0)..address.0.checked_add(length).and_then(page_up).or_errno(EINVAL)?;
    task.memory()?.set_locked(task, range.clone(), locked).map(|()| range)
}

async fn mlock(task: &Task, address: UserAddr, length: u64) -> SysResult<()> {
    mlock2(task, address, length, 0).await
}

async fn mlock2(task: &Task, address: UserAddr, length: u64, flags: u32) -> SysResult<()> {
    if flags & !raw::MLOCK_ONFAULT != 0 {
        return err(EINVAL);
    }
    check_may_lock(task)?;
    let range = set_locked(task, address, length, true)?;
    if flags == 0 { crate::mm::populate_locked(task, range).await } else { Ok(()) }
}

fn munlock(task: &Task, address: UserAddr, length: u64) -> SysResult<()> {
    set_locked(task, address, length, false).map(drop)
}

fn mlockall(task: &Task, flags: u32) -> SysResult<()> {
    let scopes = raw::MCL_CURRENT | raw::MCL_FUTURE;
    if flags & scopes == 0 || flags & !(scopes | raw::MCL_ONFAULT) != 0 {
        return err(EINVAL);
    }
    check_may_lock(task)?;
    task.memory()?.set_all_locked(
        task,
        (flags & raw::MCL_CURRENT != 0).then_some(true),
        flags & raw::MCL_FUTURE != 0,
    )
}

fn munlockall(task: &Task) -> SysResult<()> {
    task.memory()?.set_all_locked(task, Some(false), false)
}
