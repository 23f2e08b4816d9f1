//! /proc/PID/fd and /proc/PID/fdinfo.

use super::ProcSubject;
use crate::kernel::prelude::*;
use crate::pseudofs::synthetic::{Item, Series};
use crate::vfs::{File, LinkTarget};
use abi::file::OpenFlags;

pub const LINKS: Item<ProcSubject> = Item::Numbered(
    &[],
    &each_descriptor(Item::Link(|reader, subject| {
        Ok(LinkTarget::Jump(file(reader, subject)?.0.location.clone()))
    })),
);

pub const DESCRIPTIONS: Item<ProcSubject> =
    Item::Numbered(&[], &each_descriptor(Item::File(0o444, describe)));

/// Access is decided here and not by the mode, as a process may see its own descriptors whoever owns these.
const fn each_descriptor(item: Item<ProcSubject>) -> Series<ProcSubject> {
    Series {
        mode: 0o555,
        prefix: "",
        numbers: |reader, subject| {
            Ok(subject
                .inspect(reader)?
                .files_after_deferred_closes()
                .list()
                .iter()
                .map(|(fd, ..)| fd.0 as u32)
                .collect())
        },
        subject: |reader, subject, fd| {
            let subject = ProcSubject { fd: Some(Fd(fd as i32)), ..subject.clone() };
            file(reader, &subject).and(Ok(subject))
        },
        item,
    }
}

/// With whether it is closed on exec.
fn file(reader: &Task, subject: &ProcSubject) -> SysResult<(Arc<File>, bool)> {
    let files = subject.inspect(reader)?.files_after_deferred_closes();
    subject.fd.and_then(|fd| files.get_any(fd).ok().zip(files.closes_on_exec(fd).ok())).or_errno(ENOENT)
}

fn describe(reader: &Task, subject: &ProcSubject) -> SysResult<Vec<u8>> {
    let (file, closes_on_exec) = file(reader, subject)?;
    let flags = file.flags() | if closes_on_exec { OpenFlags::CLOEXEC } else { OpenFlags::empty() };
    let (position, mount, inode) =
        (file.position(), file.location.mount().id, file.location.inode().id().number);
    let mut text =
        format!("pos:\t{position}\nflags:\t0{:o}\nmnt_id:\t{mount}\nino:\t{inode}\n", flags.bits());
    text += &reader.kernel.vfs.locks.describe_held(&file, &subject.task()?.files(), &subject.pids);
    file.ops().describe(&mut text);
    text.extend(file.downcast::<crate::kernel::task::PidFd>().map(|pidfd| pidfd.describe_for(&subject.pids)));
    Ok(text.into())
}
