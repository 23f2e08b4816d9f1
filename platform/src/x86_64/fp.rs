//! The floating-point and vector registers, in the XSAVE format of a signal frame.

use abi::errno::*;
use std::arch::x86_64::{__cpuid, __cpuid_count, _xgetbv};
use std::ops::Range;
use std::sync::LazyLock;

const CONTROL_WORD: usize = 0;
const MXCSR: usize = 24;
/// Bytes that the processor ignores, where Linux describes the rest.
const DESCRIPTION: Range<usize> = 464..512;
const HEADER: Range<usize> = 512..576;
const DESCRIPTION_MAGIC: u32 = 0x4650_5853;
const END_MAGIC: u32 = 0x4650_5845;
const X87_AND_SSE: u64 = 0b11;
/// AMX's tiles, which a process has only if it asks the host for them.
const TILE_DATA: u64 = 1 << 18;

struct Format {
    features: u64,
    /// The number, size and offset of each after the legacy area.
    components: Vec<(u32, u32, u32)>,
    size: usize,
    mxcsr_mask: u32,
}

static FORMAT: LazyLock<Format> = LazyLock::new(|| {
    // SAFETY: `Platform::start` has checked `is_supported`.
    let features = unsafe { _xgetbv(0) } & !TILE_DATA;
    let parts = (2..64).filter(|bit| features >> bit & 1 != 0).map(|bit| (bit, __cpuid_count(0xd, bit)));
    let components = Vec::from_iter(parts.map(|(bit, part)| (bit, part.eax, part.ebx)));
    let size =
        components.iter().map(|(_, size, offset)| (offset + size) as usize).max().unwrap_or(HEADER.end);
    #[repr(align(16))]
    struct Legacy([u32; 128]);
    let mut legacy = Legacy([0; 128]);
    // SAFETY: the buffer has the size and alignment that the instruction needs.
    unsafe { std::arch::x86_64::_fxsave64(legacy.0.as_mut_ptr().cast()) };
    Format { features, components, size, mxcsr_mask: legacy.0[7] }
});

pub(crate) fn is_supported() -> bool {
    const OSXSAVE: u32 = 1 << 27;
    __cpuid(1).ecx & OSXSAVE != 0
}

#[derive(Clone)]
pub struct FpState(Vec<u8>);

impl FpState {
    /// The part of a frame that is always there.
    pub const LEGACY_SIZE: usize = DESCRIPTION.end;

    /// The bytes that it takes in a signal frame.
    pub fn frame_size() -> usize {
        FORMAT.size + size_of_val(&END_MAGIC)
    }

    /// The number, size and offset of each component that follows the legacy area.
    pub fn components() -> Vec<(u32, u32, u32)> {
        FORMAT.components.clone()
    }

    /// What a new program, or a signal handler, starts with.
    pub fn initial() -> Self {
        let mut state = Self(vec![0; Self::frame_size()]);
        state.put(CONTROL_WORD, &0x37fu16.to_le_bytes());
        state.put(MXCSR, &0x1f80u32.to_le_bytes());
        state.put(HEADER.start, &X87_AND_SSE.to_le_bytes());
        state.described()
    }

    /// `fill` copies the host's XSAVE area into the slice that it is given.
    pub(crate) fn from_host(fill: impl FnOnce(&mut [u8])) -> Self {
        let mut state = Self(vec![0; Self::frame_size()]);
        fill(&mut state.0[..FORMAT.size]);
        let present = u64::from_le_bytes(state.get(HEADER.start)) & FORMAT.features | X87_AND_SSE;
        state.put(HEADER.start, &present.to_le_bytes());
        state.described()
    }

    /// Reads a guest's signal frame, through a function that copies from its start. `EFAULT` if the
    /// processor would refuse the result.
    pub fn from_frame(read: impl Fn(&mut [u8]) -> usize) -> SysResult<Self> {
        let mut state = Self(vec![0; Self::frame_size()]);
        let readable = read(&mut state.0);
        let word = |offset| u32::from_le_bytes(state.get(offset));
        let size = word(DESCRIPTION.start + 16) as usize;
        let extended = word(DESCRIPTION.start) == DESCRIPTION_MAGIC
            && (HEADER.end..=FORMAT.size).contains(&size)
            && size + 4 <= readable
            && word(size) == END_MAGIC;
        if readable < Self::LEGACY_SIZE || word(MXCSR) & !FORMAT.mxcsr_mask != 0 {
            return Err(EFAULT);
        }
        let mut present = X87_AND_SSE;
        if extended {
            present = u64::from_le_bytes(state.get(HEADER.start));
            if present & !FORMAT.features != 0 || state.get::<16>(HEADER.start + 8) != [0; 16] {
                return Err(EFAULT);
            }
            present &= u64::from_le_bytes(state.get(DESCRIPTION.start + 8));
        }
        state.0[HEADER].fill(0);
        state.put(HEADER.start, &present.to_le_bytes());
        Ok(state.described())
    }

    /// The bytes that ptrace(2) shows.
    pub fn area_size() -> usize {
        FORMAT.size
    }

    /// As ptrace(2) shows it, with the enabled features in place of the description.
    pub fn to_area(mut self) -> Vec<u8> {
        self.0[DESCRIPTION].fill(0);
        self.put(DESCRIPTION.start, &FORMAT.features.to_le_bytes());
        self.0.truncate(FORMAT.size);
        self.0
    }

    /// With the start of its area replaced by a debugger's. `EINVAL` if the processor would refuse the result.
    pub fn with_area(mut self, area: &[u8]) -> SysResult<Self> {
        self.put(0, area.get(..FORMAT.size).unwrap_or(area));
        let frame = self.described();
        let copy = |bytes: &mut [u8]| {
            bytes.copy_from_slice(&frame.0);
            bytes.len()
        };
        Self::from_frame(copy).or(Err(EINVAL))
    }

    pub fn as_frame(&self) -> &[u8] {
        &self.0
    }

    /// The registers with their offsets in an XSAVE area, without the description that the host keeps there.
    pub(crate) fn parts(&self) -> [(usize, &[u8]); 2] {
        [(0, &self.0[..DESCRIPTION.start]), (HEADER.start, &self.0[HEADER.start..FORMAT.size])]
    }

    fn described(mut self) -> Self {
        self.0[DESCRIPTION].fill(0);
        self.put(DESCRIPTION.start, &DESCRIPTION_MAGIC.to_le_bytes());
        self.put(DESCRIPTION.start + 4, &(Self::frame_size() as u32).to_le_bytes());
        self.put(DESCRIPTION.start + 8, &FORMAT.features.to_le_bytes());
        self.put(DESCRIPTION.start + 16, &(FORMAT.size as u32).to_le_bytes());
        self.put(FORMAT.size, &END_MAGIC.to_le_bytes());
        self
    }

    fn get<const N: usize>(&self, offset: usize) -> [u8; N] {
        std::array::from_fn(|index| self.0[offset + index])
    }

    fn put(&mut self, offset: usize, bytes: &[u8]) {
        self.0[offset..offset + bytes.len()].copy_from_slice(bytes);
    }
}
