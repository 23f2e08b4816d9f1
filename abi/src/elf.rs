//! The parts of a 64-bit ELF file that a kernel reads or writes.

pub const MAGIC: [u8; 4] = *b"\x7fELF";
pub const CLASS_64: u8 = 2;
pub const MACHINE_X86_64: u16 = 62;

pub const EXECUTABLE: u16 = 2;
pub const SHARED_OBJECT: u16 = 3;
pub const CORE: u16 = 4;

pub const LOAD: u32 = 1;
pub const DYNAMIC: u32 = 2;
pub const INTERPRETER: u32 = 3;
pub const NOTE: u32 = 4;
pub const GNU_EH_FRAME: u32 = 0x6474_e550;
pub const GNU_STACK: u32 = 0x6474_e551;

pub const EXECUTE: u32 = 1;
pub const WRITE: u32 = 2;
pub const READ: u32 = 4;

pub const SECTION_EXECUTE: u64 = 4;
pub const GLOBAL_FUNCTION: u8 = 0x12;

/// The kinds of note in a core file, which also name a tracee's sets of registers.
pub mod note {
    pub const STATUS: u32 = 1;
    pub const FP_REGISTERS: u32 = 2;
    pub const PROCESS: u32 = 3;
    pub const AUXILIARY_VECTOR: u32 = 6;
    pub const X86_XSTATE: u32 = 0x202;
    pub const FILES: u32 = 0x4649_4c45;
    pub const SIGNAL: u32 = 0x5349_4749;
}

crate::wire_structs! {
    #[derive(Default)]
    pub struct FileHeader {
        pub magic: [u8; 4],
        pub class: u8,
        pub identity: [u8; 11],
        pub kind: u16,
        pub machine: u16,
        pub version: u32,
        pub entry: u64,
        pub program_headers: u64,
        pub section_headers: u64,
        pub flags: u32,
        pub size: u16,
        pub program_header_size: u16,
        pub program_header_count: u16,
        pub section_header_size: u16,
        pub section_count: u16,
        pub section_names: u16,
    }

    #[derive(Default)]
    pub struct ProgramHeader {
        pub kind: u32,
        pub flags: u32,
        pub offset: u64,
        pub address: u64,
        pub physical_address: u64,
        pub file_size: u64,
        pub memory_size: u64,
        pub alignment: u64,
    }

    pub struct SectionHeader {
        pub name: u32,
        pub kind: u32,
        pub flags: u64,
        pub address: u64,
        pub offset: u64,
        pub size: u64,
        pub link: u32,
        pub info: u32,
        pub alignment: u64,
        pub entry_size: u64,
    }

    #[derive(Default)]
    pub struct Symbol {
        pub name: u32,
        pub info: u8,
        pub other: u8,
        pub section: u16,
        pub value: u64,
        pub size: u64,
    }
}

impl FileHeader {
    /// For a file whose program headers follow at once, and that has no sections.
    pub fn new(kind: u16, entry: u64, program_header_count: u16) -> Self {
        Self {
            magic: MAGIC,
            class: CLASS_64,
            identity: [1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0],
            kind,
            machine: MACHINE_X86_64,
            version: 1,
            entry,
            program_headers: size_of::<Self>() as u64,
            size: size_of::<Self>() as u16,
            program_header_size: size_of::<ProgramHeader>() as u16,
            program_header_count,
            ..Default::default()
        }
    }
}

impl ProgramHeader {
    /// Loads the start of the file as code.
    pub fn code(address: u64, size: u64) -> Self {
        Self {
            kind: LOAD,
            flags: READ | EXECUTE,
            offset: 0,
            address,
            physical_address: address,
            file_size: size,
            memory_size: size,
            alignment: crate::memory::PAGE_SIZE,
        }
    }
}
