//! /proc/sysvipc.

use super::ProcSubject;
use crate::kernel::prelude::*;
use crate::pseudofs::synthetic::Item::{self, Directory, File};
use abi::ipc::IpcPermissions;

pub const OBJECTS: Item<ProcSubject> =
    Directory(&[("msg", File(0o444, queues)), ("sem", File(0o444, sets)), ("shm", File(0o444, segments))]);

fn table(heading: &str, rows: impl Iterator<Item = String>) -> SysResult<Vec<u8>> {
    Ok(rows.fold(format!("{heading}\n"), |text, row| text + &row + "\n").into_bytes())
}

/// The columns that start a row, and those of its owners.
fn common(id: i32, it: IpcPermissions) -> [String; 2] {
    [
        format!("{:10} {id:10}  {:4o}", it.key, it.mode),
        format!("{:5} {:5} {:5} {:5}", it.uid, it.gid, it.creator_uid, it.creator_gid),
    ]
}

fn queues(reader: &Task, _: &ProcSubject) -> SysResult<Vec<u8>> {
    table(
        "       key      msqid perms      cbytes       qnum lspid lrpid   uid   gid  cuid  cgid      stime      \
         rtime      ctime",
        reader.ipc().messages.lock().entries().map(|entry| {
            let it = entry.status(reader);
            let [start, owners] = common(entry.id, it.permissions);
            format!(
                "{start}  {:10} {:10} {:5} {:5} {owners} {:10} {:10} {:10}",
                it.bytes, it.messages, it.sender, it.receiver, it.sent, it.received, it.changed
            )
        }),
    )
}

fn sets(reader: &Task, _: &ProcSubject) -> SysResult<Vec<u8>> {
    table(
        "       key      semid perms      nsems   uid   gid  cuid  cgid      otime      ctime",
        reader.ipc().semaphores.lock().entries().map(|entry| {
            let it = entry.status(reader);
            let [start, owners] = common(entry.id, it.permissions);
            format!("{start} {:10} {owners} {:10} {:10}", it.count, it.operated, it.changed)
        }),
    )
}

fn segments(reader: &Task, _: &ProcSubject) -> SysResult<Vec<u8>> {
    table(
        "       key      shmid perms                  size  cpid  lpid nattch   uid   gid  cuid  cgid      atime      \
         dtime      ctime                   rss                  swap",
        reader.ipc().segments.lock().entries().map(|entry| {
            let (it, resident) = (entry.status(reader), entry.object.resident_bytes());
            let [start, owners] = common(entry.id, it.permissions);
            format!(
                "{start} {:21} {:5} {:5}  {:5} {owners} {:10} {:10} {:10} {resident:21} {:21}",
                it.size, it.creator, it.last_user, it.attachments, it.attached, it.detached, it.changed, 0
            )
        }),
    )
}
