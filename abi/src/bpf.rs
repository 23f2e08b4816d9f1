//! The part of bpf(2) that filters a cgroup's use of devices.

pub const PROG_LOAD: u32 = 5;
pub const PROG_ATTACH: u32 = 8;
pub const PROG_DETACH: u32 = 9;
pub const PROG_GET_FD_BY_ID: u32 = 13;
pub const OBJ_GET_INFO_BY_FD: u32 = 15;
pub const PROG_QUERY: u32 = 16;

pub const PROG_TYPE_CGROUP_SKB: u32 = 8;
pub const PROG_TYPE_CGROUP_DEVICE: u32 = 15;
/// The attach type.
pub const CGROUP_DEVICE: u32 = 6;

pub const F_ALLOW_OVERRIDE: u32 = 1;
pub const F_ALLOW_MULTI: u32 = 1 << 1;
pub const F_REPLACE: u32 = 1 << 2;
pub const F_QUERY_EFFECTIVE: u32 = 1;

pub const DEVCG_DEV_BLOCK: u32 = 1;
pub const DEVCG_DEV_CHAR: u32 = 2;
pub const DEVCG_ACC_MKNOD: u32 = 1;
pub const DEVCG_ACC_READ: u32 = 1 << 1;
pub const DEVCG_ACC_WRITE: u32 = 1 << 2;

crate::wire_structs! {
    /// `struct bpf_insn`
    pub struct Instruction {
        pub code: u8,
        /// The destination in the low half, and the source in the high one.
        pub registers: u8,
        pub offset: i16,
        pub immediate: i32,
    }

    /// `struct bpf_cgroup_dev_ctx`
    pub struct DeviceContext {
        /// `DEVCG_ACC_*` in the high half, and `DEVCG_DEV_*` in the low one.
        pub access_type: u32,
        pub major: u32,
        pub minor: u32,
    }

    /// This and those that follow are the members of `union bpf_attr`.
    pub struct LoadRequest {
        pub program_type: u32,
        pub count: u32,
        pub instructions: u64,
        pub license: u64,
        pub log_level: u32,
        pub log_size: u32,
        pub log: u64,
        pub kernel_version: u32,
        pub flags: u32,
        pub name: [u8; 16],
        pub interface: u32,
        pub attach_type: u32,
    }

    pub struct AttachRequest {
        pub target: i32,
        pub program: i32,
        pub attach_type: u32,
        pub flags: u32,
        pub replaced: i32,
    }

    pub struct QueryRequest {
        pub target: i32,
        pub attach_type: u32,
        pub flags: u32,
        pub attach_flags: u32,
        pub ids: u64,
        pub count: u32,
        pub padding: u32,
    }

    pub struct InfoRequest {
        pub fd: i32,
        pub length: u32,
        pub info: u64,
    }

    /// The start of `struct bpf_prog_info`.
    pub struct ProgramInfo {
        pub program_type: u32,
        pub id: u32,
        /// The tag, the translated code, and the time and user of the load.
        pub unreported: [u8; 56],
        pub name: [u8; 16],
    }
}
