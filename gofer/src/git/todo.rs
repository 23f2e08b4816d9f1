//! The todo list of a rebase.

use gix_ref::bstr::ByteSlice;
use std::collections::BTreeSet;

/// All but `exec`.
const COMMANDS: &str =
    "pick p reword r edit e squash s fixup f break b drop d label l reset t merge m update-ref u revert noop";

/// The guest's list without the commands that run a program, but for those that the host's list has.
pub fn without_programs(guest: &[u8], host: &[u8]) -> Vec<u8> {
    let own: BTreeSet<_> = host.lines().collect();
    let is_harmless = |line: &&[u8]| {
        let command = line.trim_start().split(u8::is_ascii_whitespace).next().unwrap_or_default();
        own.contains(line) || COMMANDS.split(' ').any(|known| known.as_bytes() == command)
    };
    guest.lines().filter(is_harmless).flat_map(|line| [line, b"\n"]).flatten().copied().collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_your_own_programs_stay() {
        let guest = b"pick a\n  exec mine\nexec mine\nx other\n# exec\nbreak\r\n\texec\tother";
        assert_eq!(super::without_programs(guest, b"exec mine\n"), b"pick a\nexec mine\nbreak\n");
    }
}
