//! System V IPC, POSIX message queues and asynchronous I/O.

use crate::{Gid, Pid, Uid, UserAddr};

pub const PRIVATE: i32 = 0;

pub const CREAT: u32 = 0o1000;
pub const EXCL: u32 = 0o2000;
pub const NOWAIT: u32 = 0o4000;

pub const MSG_NOERROR: u32 = 0o10000;
pub const MSG_EXCEPT: u32 = 0o20000;
pub const MSG_COPY: u32 = 0o40000;

pub const SEM_UNDO: u32 = 0x1000;

pub const SHM_HUGETLB: u32 = 0o4000;
pub const SHM_RDONLY: u32 = 0o10000;
pub const SHM_RND: u32 = 0o20000;
pub const SHM_REMAP: u32 = 0o40000;
pub const SHM_EXEC: u32 = 0o100000;
/// Bits of a segment's mode.
pub const SHM_DEST: u32 = 0o1000;
pub const SHM_LOCKED: u32 = 0o2000;

/// The commands of msgctl(2), semctl(2) and shmctl(2).
pub mod command {
    pub const RMID: i32 = 0;
    pub const SET: i32 = 1;
    pub const STAT: i32 = 2;
    pub const INFO: i32 = 3;

    pub const MSG_STAT: i32 = 11;
    pub const MSG_INFO: i32 = 12;
    pub const MSG_STAT_ANY: i32 = 13;

    pub const GETPID: i32 = 11;
    pub const GETVAL: i32 = 12;
    pub const GETALL: i32 = 13;
    pub const GETNCNT: i32 = 14;
    pub const GETZCNT: i32 = 15;
    pub const SETVAL: i32 = 16;
    pub const SETALL: i32 = 17;
    pub const SEM_STAT: i32 = 18;
    pub const SEM_INFO: i32 = 19;
    pub const SEM_STAT_ANY: i32 = 20;

    pub const SHM_LOCK: i32 = 11;
    pub const SHM_UNLOCK: i32 = 12;
    pub const SHM_STAT: i32 = 13;
    pub const SHM_INFO: i32 = 14;
    pub const SHM_STAT_ANY: i32 = 15;
}

crate::wire_structs! {
    /// `struct ipc64_perm`
    #[derive(Default)]
    pub struct IpcPermissions {
        pub key: i32,
        pub uid: Uid,
        pub gid: Gid,
        pub creator_uid: Uid,
        pub creator_gid: Gid,
        pub mode: u32,
        pub sequence: u32,
        pub padding: [u32; 5],
    }

    /// `struct msqid64_ds`
    #[derive(Default)]
    pub struct QueueStatus {
        pub permissions: IpcPermissions,
        pub sent: i64,
        pub received: i64,
        pub changed: i64,
        pub bytes: u64,
        pub messages: u64,
        pub capacity: u64,
        pub sender: Pid,
        pub receiver: Pid,
        pub padding: [u64; 2],
    }

    /// `struct semid64_ds`
    #[derive(Default)]
    pub struct SetStatus {
        pub permissions: IpcPermissions,
        pub operated: i64,
        pub padding_1: u64,
        pub changed: i64,
        pub padding_2: u64,
        pub count: u64,
        pub padding: [u64; 2],
    }

    /// `struct shmid64_ds`
    #[derive(Default)]
    pub struct SegmentStatus {
        pub permissions: IpcPermissions,
        pub size: u64,
        pub attached: i64,
        pub detached: i64,
        pub changed: i64,
        pub creator: Pid,
        pub last_user: Pid,
        pub attachments: u64,
        pub padding: [u64; 2],
    }

    /// `struct sembuf`
    pub struct Operation {
        pub index: u16,
        pub change: i16,
        pub flags: u16,
    }

    /// `struct mq_attr`
    #[derive(Default)]
    pub struct QueueAttributes {
        pub flags: i64,
        pub max_messages: i64,
        pub max_size: i64,
        pub messages: i64,
        pub padding: [i64; 4],
    }

    /// `struct iocb`
    pub struct IoRequest {
        pub data: u64,
        pub key: u32,
        pub io_flags: u32,
        pub operation: u16,
        pub priority: u16,
        pub fd: crate::Fd,
        pub buffer: UserAddr,
        pub length: u64,
        pub offset: i64,
        pub reserved: u64,
        pub flags: u32,
        pub event_fd: crate::Fd,
    }

    /// `struct io_event`
    pub struct IoEvent {
        pub data: u64,
        pub request: UserAddr,
        pub result: i64,
        pub second_result: i64,
    }
}

const _: () = assert!(size_of::<QueueStatus>() == 120 && size_of::<SetStatus>() == 104);
const _: () = assert!(size_of::<SegmentStatus>() == 112 && size_of::<IoRequest>() == 64);
