//! The ELF tables of the vDSO that guests see. Its code is in code/vdso.s.

use super::address;
use crate::layout::*;
use abi::elf::{self, FileHeader, ProgramHeader, Symbol};
use object::{Object, ObjectSymbol, read::elf::ElfFile64};
use zerocopy::{FromBytes, IntoBytes};

const SONAME: &str = "linux-vdso.so.1";
const VERSION: &str = "LINUX_2.6";
const CLOCKS: [&str; 3] = ["__vdso_clock_gettime", "__vdso_gettimeofday", "__vdso_time"];

/// The vDSO's first page.
pub fn tables() -> Vec<u8> {
    let functions = [address::clock_gettime(), address::gettimeofday(), address::time(), address::getcpu()];
    let mut names = format!("\0{SONAME}\0{VERSION}\0").into_bytes();
    let mut symbols = vec![Symbol::default()];
    for (name, address) in CLOCKS.into_iter().chain(["__vdso_getcpu"]).zip(functions) {
        let value = address - BASE - VDSO_OFFSET as u64;
        symbols.push(Symbol {
            name: names.len() as u32,
            info: elf::GLOBAL_FUNCTION,
            section: 1,
            value,
            ..Default::default()
        });
        names.extend(name.bytes().chain([0]));
    }
    // One bucket, whose chain runs from the last symbol down.
    let count = symbols.len() as u32;
    let hash: Vec<u32> = [1, count, count - 1, 0].into_iter().chain(0..count - 1).collect();
    // Two `Verdef`s, each with its one `Verdaux`: the file itself, and the version that every symbol has.
    let definition = |flags: u16, index: u32, name: &str, offset: usize, next| {
        [
            1 | u32::from(flags) << 16,
            index | 1 << 16,
            object::elf::hash(name.as_bytes()),
            20,
            next,
            offset as u32,
            0,
        ]
    };
    let versions = [
        definition(object::elf::VER_FLG_BASE, 1, SONAME, 1, 28),
        definition(0, 2, VERSION, SONAME.len() + 2, 0),
    ];
    let symbol_versions: Vec<u16> = (0..count).map(|index| if index == 0 { 0 } else { 2 }).collect();

    let mut page = vec![0; size_of::<FileHeader>() + 2 * size_of::<ProgramHeader>()];
    let mut append = |bytes: &[u8]| {
        let offset = page.len().next_multiple_of(8);
        page.resize(offset, 0);
        page.extend(bytes);
        offset as u64
    };
    let dynamic = [
        [object::elf::DT_SONAME.into(), 1],
        [object::elf::DT_HASH.into(), append(hash.as_bytes())],
        [object::elf::DT_SYMTAB.into(), append(symbols.as_bytes())],
        [object::elf::DT_SYMENT.into(), size_of::<Symbol>() as u64],
        [object::elf::DT_STRTAB.into(), append(&names)],
        [object::elf::DT_STRSZ.into(), names.len() as u64],
        [object::elf::DT_VERSYM.into(), append(symbol_versions.as_bytes())],
        [object::elf::DT_VERDEF.into(), append(versions.as_bytes())],
        [object::elf::DT_VERDEFNUM.into(), versions.len() as u64],
        [0, 0],
    ];
    let (offset, size) = (append(dynamic.as_bytes()), size_of_val(&dynamic) as u64);
    let segments = [
        ProgramHeader::code(0, crate::VDSO.end - crate::VDSO.start),
        ProgramHeader {
            kind: elf::DYNAMIC,
            flags: elf::READ,
            offset,
            alignment: 8,
            ..ProgramHeader::code(offset, size)
        },
    ];
    let headers = [FileHeader::new(elf::SHARED_OBJECT, 0, 2).as_bytes(), segments.as_bytes()].concat();
    page[..headers.len()].copy_from_slice(&headers);
    page
}

/// Where the clock functions lie in the host's vDSO, which is the same in every process.
pub fn host_clock_offsets() -> [Option<u64>; 3] {
    let file = host_vdso().and_then(|bytes| ElfFile64::<object::LittleEndian>::parse(bytes).ok());
    CLOCKS.map(|name| {
        Some(file.as_ref()?.dynamic_symbols().find(|symbol| symbol.name() == Ok(name))?.address())
    })
}

/// FNV-1a of the host's vDSO.
pub fn host_vdso_hash() -> u64 {
    let mix = |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
    host_vdso().unwrap_or_default().iter().fold(0xcbf2_9ce4_8422_2325, mix)
}

fn host_vdso() -> Option<&'static [u8]> {
    // SAFETY: getauxval has no preconditions.
    let base = unsafe { libc::getauxval(libc::AT_SYSINFO_EHDR) } as *const u8;
    if base.is_null() {
        return None;
    }
    // SAFETY: the kernel maps the vDSO's whole file, read-only, for the life of the process.
    let prefix = |length| unsafe { std::slice::from_raw_parts(base, length) };
    let header = FileHeader::read_from_bytes(prefix(size_of::<FileHeader>())).ok()?;
    let sections = usize::from(header.section_count) * usize::from(header.section_header_size);
    Some(prefix(header.section_headers as usize + sections))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A restored program has pointers to these functions, and may be in the middle of one. So neither their code nor the
    /// fields of `Globals` that it reads may ever move. Put new code after them.
    #[test]
    fn the_vdso_is_the_one_that_snapshots_rely_on() {
        let code = &crate::stub::code()[..(address::private() - BASE) as usize - CODE_OFFSET];
        let mix = |hash: u64, byte: &u8| hash.wrapping_mul(31).wrapping_add((*byte).into());
        assert_eq!(
            (crate::VDSO.start, tables().iter().chain(code).fold(0, mix)),
            (0x7fff_d010_1000, 10_138_671_392_866_213_329)
        );
    }
}
