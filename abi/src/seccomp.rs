//! The requests and structures of seccomp_unotify(2).

pub const NOTIF_RECV: u32 = 0xc050_2100;
pub const NOTIF_SEND: u32 = 0xc018_2101;
pub const NOTIF_ID_VALID: u32 = 0x4008_2102;
/// The number that it had before Linux 5.9.
pub const NOTIF_ID_VALID_WRONG_DIR: u32 = 0x8008_2102;
pub const NOTIF_SET_FLAGS: u32 = 0x4008_2104;
/// `SECCOMP_IOCTL_NOTIF_ADDFD`, without its direction and the size of the structure, which may grow.
pub const NOTIF_ADDFD: u32 = 0x2103;

/// `struct seccomp_data`: the number and the architecture, the instruction pointer, and the arguments.
pub type SeccompData = [u64; 8];

crate::wire_structs! {
    pub struct SeccompNotif {
        pub id: u64,
        pub pid: i32,
        pub flags: u32,
        pub data: SeccompData,
    }

    pub struct SeccompNotifResp {
        pub id: u64,
        pub value: i64,
        pub error: i32,
        pub flags: u32,
    }

    pub struct SeccompNotifAddfd {
        pub id: u64,
        pub flags: u32,
        pub source: i32,
        pub new_fd: i32,
        pub new_fd_flags: u32,
    }
}
