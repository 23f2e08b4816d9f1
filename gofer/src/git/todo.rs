//! The todo list of a rebase.

use gix_ref::bstr::ByteSlice;
use std::collections::BTreeSet;

/// Every todo command but `exec`.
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

/// The commits and labels that a list has git pick, merge or reset to.
pub fn revisions(list: &[u8]) -> impl Iterator<Item = &[u8]> {
    list.lines().flat_map(|line| {
        let mut words = line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
        let count = match words.next().unwrap_or_default() {
            b"pick" | b"p" | b"reword" | b"r" | b"edit" | b"e" | b"squash" | b"s" | b"fixup" | b"f"
            | b"revert" => 1,
            b"reset" | b"t" if words.clone().next() != Some(b"[new") => 1,
            b"merge" | b"m" => usize::MAX,
            _ => 0,
        };
        let words =
            words.take_while(|word| !word.starts_with(b"#")).filter(|word| !matches!(*word, b"-C" | b"-c"));
        words.take(count)
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn revisions_are_told_from_subjects() {
        let list = b"pick a one\n# pick x\nfixup -C b two\nlabel l\nreset [new root]\nt c # x\nmerge -C d e f # x\ndrop x";
        assert_eq!(Vec::from_iter(super::revisions(list)).concat(), b"abcdef");
    }

    #[test]
    fn only_your_own_programs_stay() {
        let guest = b"pick a\n  exec mine\nexec mine\nx other\n# exec\nbreak\r\n\texec\tother";
        assert_eq!(super::without_programs(guest, b"exec mine\n"), b"pick a\nexec mine\nbreak\n");
    }
}
