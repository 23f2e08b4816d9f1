//! Terminal settings.

use crate::raw::general::*;

crate::wire_structs! {
    /// `struct termios2`. `struct termios` is the same without the speeds.
    pub struct Termios {
        pub input: u32,
        pub output: u32,
        pub control: u32,
        pub local: u32,
        pub discipline: u8,
        pub characters: [u8; 19],
        pub input_speed: u32,
        pub output_speed: u32,
    }

    /// The older `struct termio`, with the low halves of the four sets of flags.
    pub struct Termio {
        pub flags: [u16; 4],
        pub discipline: u8,
        pub characters: [u8; 8],
        pub padding: u8,
    }

    #[derive(Default)]
    pub struct Winsize {
        pub rows: u16,
        pub columns: u16,
        pub pixels: [u16; 2],
    }
}

impl Termios {
    pub const SIZE_WITHOUT_SPEEDS: usize = std::mem::offset_of!(Self, input_speed);

    /// What a new pty has.
    pub const STANDARD: Self = Self {
        input: ICRNL | IXON,
        output: OPOST | ONLCR,
        control: B38400 | CS8 | CREAD,
        local: ISIG | ICANON | ECHO | ECHOE | ECHOK | ECHOCTL | ECHOKE | IEXTEN,
        discipline: 0,
        characters: *b"\x03\x1c\x7f\x15\x04\0\x01\0\x11\x13\x1a\0\x12\x0f\x17\x16\0\0\0",
        input_speed: 38_400,
        output_speed: 38_400,
    };

    /// The character at a `V*` index. Zero there means that it is turned off.
    pub fn character(&self, index: u32) -> u8 {
        self.characters[index as usize]
    }

    /// Makes the speeds agree with their codes in `control`.
    pub fn sync_speeds_with_cflag(&mut self) {
        const LOW: [u32; 16] =
            [0, 50, 75, 110, 134, 150, 200, 300, 600, 1200, 1800, 2400, 4800, 9600, 19_200, 38_400];
        const HIGH_IN_HUNDREDS: [u32; 16] = [
            0, 576, 1152, 2304, 4608, 5000, 5760, 9216, 10_000, 11_520, 15_000, 20_000, 25_000, 30_000,
            35_000, 40_000,
        ];
        let decode = |code: u32, other: u32| match code & CBAUD {
            BOTHER => other,
            code if code & CBAUDEX == 0 => LOW[code as usize & 0xf],
            code => HIGH_IN_HUNDREDS[code as usize & 0xf] * 100,
        };
        self.output_speed = decode(self.control, self.output_speed);
        self.input_speed = match self.control >> IBSHIFT & CBAUD {
            B0 => self.output_speed,
            code => decode(code, self.input_speed),
        };
    }

    pub fn to_termio(self) -> Termio {
        Termio {
            flags: [self.input, self.output, self.control, self.local].map(|flags| flags as u16),
            discipline: self.discipline,
            characters: std::array::from_fn(|index| self.characters[index]),
            padding: 0,
        }
    }

    pub fn apply_termio(&mut self, termio: Termio) {
        for (flags, low) in [&mut self.input, &mut self.output, &mut self.control, &mut self.local]
            .into_iter()
            .zip(termio.flags)
        {
            *flags = *flags & !0xffff | u32::from(low);
        }
        self.discipline = termio.discipline;
        self.characters[..termio.characters.len()].copy_from_slice(&termio.characters);
    }
}

bitflags::bitflags! {
    /// What a pty's master reads in packet mode instead of data.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct PacketStatus: u8 {
        const FLUSHED_INPUT = 0x1;
        const FLUSHED_OUTPUT = 0x2;
        const STOPPED = 0x4;
        const STARTED = 0x8;
        const NO_FLOW_CONTROL = 0x10;
        const FLOW_CONTROL = 0x20;
        const NEW_SETTINGS = 0x40;
    }
}
