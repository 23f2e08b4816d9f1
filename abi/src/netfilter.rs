//! The numbers of `NETLINK_NETFILTER`: nf_tables, its x_tables compatibility layer, and connection tracking.

/// `NFPROTO_*`
pub const FAMILY_INET: u8 = 1;
pub const FAMILY_IPV4: u8 = 2;
pub const FAMILY_IPV6: u8 = 10;

pub const BATCH_BEGIN: u16 = 16;
pub const BATCH_END: u16 = 17;
pub const BATCH_GENERATION: u16 = 1;

/// The high byte of a message's kind.
pub const SUBSYSTEM_CONNTRACK: u8 = 1;
pub const SUBSYSTEM_TABLES: u8 = 10;
pub const SUBSYSTEM_COMPAT: u8 = 11;

crate::wire_structs! {
    /// `struct nfgenmsg`
    pub struct NetfilterMessage {
        pub family: u8,
        pub version: u8,
        pub resource: [u8; 2],
    }
}

/// `NFT_MSG_*`
pub mod message {
    pub const NEW_TABLE: u8 = 0;
    pub const GET_TABLE: u8 = 1;
    pub const DELETE_TABLE: u8 = 2;
    pub const NEW_CHAIN: u8 = 3;
    pub const GET_CHAIN: u8 = 4;
    pub const DELETE_CHAIN: u8 = 5;
    pub const NEW_RULE: u8 = 6;
    pub const GET_RULE: u8 = 7;
    pub const DELETE_RULE: u8 = 8;
    pub const NEW_SET: u8 = 9;
    pub const GET_SET: u8 = 10;
    pub const DELETE_SET: u8 = 11;
    pub const NEW_ELEMENTS: u8 = 12;
    pub const GET_ELEMENTS: u8 = 13;
    pub const DELETE_ELEMENTS: u8 = 14;
    pub const NEW_GENERATION: u8 = 15;
    pub const GET_GENERATION: u8 = 16;
    pub const GET_OBJECT: u8 = 19;
    pub const GET_FLOWTABLE: u8 = 23;
    pub const GET_RULE_RESET: u8 = 25;
    pub const DESTROY_TABLE: u8 = 26;
    pub const DESTROY_CHAIN: u8 = 27;
    pub const DESTROY_RULE: u8 = 28;
    pub const DESTROY_SET: u8 = 29;
}

/// `NFTA_TABLE_*`
pub mod table {
    pub const NAME: u16 = 1;
    pub const FLAGS: u16 = 2;
    pub const USE: u16 = 3;
    pub const HANDLE: u16 = 4;
    pub const USER_DATA: u16 = 6;
    pub const FLAG_DORMANT: u32 = 1;
}

/// `NFTA_CHAIN_*` and `NFTA_HOOK_*`
pub mod chain {
    pub const TABLE: u16 = 1;
    pub const HANDLE: u16 = 2;
    pub const NAME: u16 = 3;
    pub const HOOK: u16 = 4;
    pub const POLICY: u16 = 5;
    pub const USE: u16 = 6;
    pub const TYPE: u16 = 7;
    pub const COUNTERS: u16 = 8;
    pub const FLAGS: u16 = 10;
    pub const USER_DATA: u16 = 12;
    pub const HOOK_NUMBER: u16 = 1;
    pub const HOOK_PRIORITY: u16 = 2;
    pub const FLAG_BASE: u32 = 1;
}

/// `NFTA_RULE_*`
pub mod rule {
    pub const TABLE: u16 = 1;
    pub const CHAIN: u16 = 2;
    pub const HANDLE: u16 = 3;
    pub const EXPRESSIONS: u16 = 4;
    pub const POSITION: u16 = 6;
    pub const USER_DATA: u16 = 7;
    pub const ID: u16 = 9;
    pub const POSITION_ID: u16 = 10;
}

/// `NFTA_SET_*`, `NFTA_SET_ELEM_LIST_*` and `NFTA_SET_ELEM_*`
pub mod set {
    pub const TABLE: u16 = 1;
    pub const NAME: u16 = 2;
    pub const FLAGS: u16 = 3;
    pub const KEY_TYPE: u16 = 4;
    pub const KEY_LENGTH: u16 = 5;
    pub const DATA_TYPE: u16 = 6;
    pub const DATA_LENGTH: u16 = 7;
    pub const POLICY: u16 = 8;
    pub const DESCRIPTION: u16 = 9;
    pub const ID: u16 = 10;
    pub const USER_DATA: u16 = 13;
    pub const HANDLE: u16 = 16;
    pub const EXPRESSION: u16 = 17;
    pub const EXPRESSIONS: u16 = 18;
    pub const DESCRIPTION_SIZE: u16 = 1;
    pub const LIST_TABLE: u16 = 1;
    pub const LIST_SET: u16 = 2;
    pub const LIST_ELEMENTS: u16 = 3;
    pub const LIST_SET_ID: u16 = 4;
    pub const ELEMENT_KEY: u16 = 1;
    pub const ELEMENT_DATA: u16 = 2;
    pub const ELEMENT_FLAGS: u16 = 3;
    pub const ELEMENT_USER_DATA: u16 = 6;
    pub const FLAG_ANONYMOUS: u32 = 1;
    pub const FLAG_CONSTANT: u32 = 2;
    pub const FLAG_INTERVAL: u32 = 4;
    pub const FLAG_MAP: u32 = 8;
    pub const ELEMENT_INTERVAL_END: u32 = 1;
    pub const TYPE_VERDICT: u32 = 0xffff_ff00;
}

/// The attributes of expressions, and the values of some.
pub mod expression {
    pub const LIST_ELEMENT: u16 = 1;
    pub const NAME: u16 = 1;
    pub const DATA: u16 = 2;
    pub const DATA_VALUE: u16 = 1;
    pub const DATA_VERDICT: u16 = 2;
    pub const VERDICT_CODE: u16 = 1;
    pub const VERDICT_CHAIN: u16 = 2;
    pub const IMMEDIATE_DREG: u16 = 1;
    pub const IMMEDIATE_DATA: u16 = 2;
    pub const LOOKUP_SET: u16 = 1;
    pub const LOOKUP_SREG: u16 = 2;
    pub const LOOKUP_DREG: u16 = 3;
    pub const LOOKUP_SET_ID: u16 = 4;
    pub const LOOKUP_FLAGS: u16 = 5;
    pub const CMP_SREG: u16 = 1;
    pub const CMP_OP: u16 = 2;
    pub const CMP_DATA: u16 = 3;
    pub const RANGE_SREG: u16 = 1;
    pub const RANGE_OP: u16 = 2;
    pub const RANGE_FROM: u16 = 3;
    pub const RANGE_TO: u16 = 4;
    pub const BITWISE_SREG: u16 = 1;
    pub const BITWISE_DREG: u16 = 2;
    pub const BITWISE_LEN: u16 = 3;
    pub const BITWISE_MASK: u16 = 4;
    pub const BITWISE_XOR: u16 = 5;
    pub const BITWISE_OP: u16 = 6;
    pub const PAYLOAD_DREG: u16 = 1;
    pub const PAYLOAD_BASE: u16 = 2;
    pub const PAYLOAD_OFFSET: u16 = 3;
    pub const PAYLOAD_LEN: u16 = 4;
    pub const META_DREG: u16 = 1;
    pub const META_KEY: u16 = 2;
    pub const META_SREG: u16 = 3;
    pub const CT_DREG: u16 = 1;
    pub const CT_KEY: u16 = 2;
    pub const COUNTER_BYTES: u16 = 1;
    pub const COUNTER_PACKETS: u16 = 2;
    pub const NAT_TYPE: u16 = 1;
    pub const NAT_FAMILY: u16 = 2;
    pub const NAT_ADDRESS: u16 = 3;
    pub const NAT_PORT_MIN: u16 = 5;
    pub const NAT_PORT_MAX: u16 = 6;
    pub const MASQ_PORT_MIN: u16 = 2;
    pub const MASQ_PORT_MAX: u16 = 3;
    pub const REDIR_PORT_MIN: u16 = 1;
    pub const REDIR_PORT_MAX: u16 = 2;
    pub const REJECT_TYPE: u16 = 1;
    pub const REJECT_CODE: u16 = 2;
    pub const FIB_DREG: u16 = 1;
    pub const FIB_RESULT: u16 = 2;
    pub const FIB_FLAGS: u16 = 3;
    /// For `match` and `target`, and for asking about one.
    pub const XT_NAME: u16 = 1;
    pub const XT_REVISION: u16 = 2;
    pub const XT_INFO: u16 = 3;
    pub const XT_IS_TARGET: u16 = 3;

    pub const DROP: i32 = 0;
    pub const ACCEPT: i32 = 1;
    pub const CONTINUE: i32 = -1;
    pub const BREAK: i32 = -2;
    pub const JUMP: i32 = -3;
    pub const GOTO: i32 = -4;
    pub const RETURN: i32 = -5;
}

/// `IPCTNL_MSG_CT_*` and `CTA_*`
pub mod conntrack {
    pub const NEW: u8 = 0;
    pub const GET: u8 = 1;
    pub const DELETE: u8 = 2;
    pub const ORIGINAL: u16 = 1;
    pub const REPLY: u16 = 2;
    pub const STATUS: u16 = 3;
    pub const TIMEOUT: u16 = 7;
    pub const TUPLE_IP: u16 = 1;
    pub const TUPLE_PROTOCOL: u16 = 2;
    /// The attribute of the destination follows that of the source.
    pub const IPV4_SOURCE: u16 = 1;
    pub const IPV6_SOURCE: u16 = 3;
    pub const PROTOCOL_NUMBER: u16 = 1;
    pub const SOURCE_PORT: u16 = 2;
}
