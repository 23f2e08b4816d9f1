//! The structures of mount_setattr(2), statmount(2) and listmount(2).

/// Unique mount ids lie above this, so that none is taken for an old one.
pub const UNIQUE_ID_OFFSET: u64 = 1 << 31;

crate::wire_structs! {
    /// `struct mount_attr`
    pub struct MountAttr {
        pub set: u64,
        pub clear: u64,
        pub propagation: u64,
        pub user_namespace: u64,
    }

    /// `struct mnt_id_req`
    pub struct MountRequest {
        pub size: u32,
        pub spare: u32,
        pub id: u64,
        pub parameter: u64,
        pub namespace: u64,
    }

    /// `struct statmount`. Its strings follow it, and their fields are offsets among them.
    pub struct StatMount {
        pub size: u32,
        pub options: u32,
        pub mask: u64,
        pub device: [u32; 2],
        pub magic: u64,
        pub super_flags: u32,
        pub fs_type: u32,
        pub id: u64,
        pub parent_id: u64,
        pub old_id: u32,
        pub old_parent_id: u32,
        pub attributes: u64,
        pub propagation: u64,
        pub peer_group: u64,
        pub master: u64,
        pub propagate_from: u64,
        pub root: u32,
        pub point: u32,
        pub namespace: u64,
        pub spare: [u64; 49],
    }
}

const _: () = assert!(size_of::<StatMount>() == 512);
