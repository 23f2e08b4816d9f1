//! No index of a guest's makes the gofer panic.

use cloison_gofer::git::index::{Entry, Index};
use gix_hash::Kind::Sha1;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

const ID: [u8; 20] = [7; 20];

/// It is sound in form if the flags and the extensions are.
fn index(version: u8, entries: &[(String, u32, u16)], extensions: &[(&str, Vec<u8>)]) -> Vec<u8> {
    let mut bytes = [&b"DIRC\0\0\0"[..], &[version], &(entries.len() as u32).to_be_bytes()].concat();
    let mut previous = 0;
    for (path, mode, flags) in entries {
        let start = bytes.len();
        bytes.extend(
            [&[0; 24][..], &mode.to_be_bytes(), &[0; 12], &ID, &(flags | path.len() as u16).to_be_bytes()]
                .concat(),
        );
        bytes.extend(if flags & 0x4000 == 0 { &[][..] } else { &[0x40, 0] });
        bytes.extend((version == 4).then_some(std::mem::replace(&mut previous, path.len() as u8)));
        bytes.extend(path.bytes().chain([0]));
        if version != 4 {
            bytes.resize(start + (bytes.len() - start).next_multiple_of(8), 0);
        }
    }
    for (name, contents) in extensions {
        bytes.extend([name.as_bytes(), &(contents.len() as u32).to_be_bytes(), contents].concat());
    }
    [bytes, vec![0; 20]].concat()
}

fn indexes() -> impl Strategy<Value = Vec<u8>> {
    use prop::{collection::vec, sample::select};
    let entry =
        ("[ab./]{0,6}", select(&[0o100644, 0o40000, 0o160000, 0][..]), (0..16u16).prop_map(|it| it << 12));
    let node = ("[ab]{0,2}", -1..4i32, 0..3u8).prop_map(|(name, count, children)| {
        [format!("{name}\0{count} {children}\n").as_bytes(), if count < 0 { &[] } else { &ID }].concat()
    });
    let bytes = |count| vec(prop_oneof![4 => Just(0), 2 => 0..4u8, 1 => any::<u8>()], count);
    let extension = prop_oneof![
        vec(node, 1..4).prop_map(|nodes| ("TREE", nodes.concat())),
        (select(&["link", "sdir", "REUC", "UNTR", "FSMN", "EOIE", "IEOT"][..]), bytes(0..80)),
    ];
    let damage = vec(any::<(prop::sample::Index, u8)>(), 0..3);
    (2..5u8, vec(entry, 0..6), vec(extension, 0..3), damage).prop_map(
        |(version, entries, extensions, damage)| {
            let mut bytes = index(version, &entries, &extensions);
            damage.into_iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = byte);
            bytes
        },
    )
}

#[test]
fn the_generator_makes_indexes() {
    for version in 2..5 {
        let bytes = index(version, &[("a".into(), 0o100644, 0), ("b/a".into(), 0o100644, 0x8000)], &[]);
        let index = Index::parse(&bytes, Sha1).unwrap();
        assert_eq!(Vec::from_iter(index.ignore_changes_flags().into_keys()), [b"b/a"]);
    }
}

proptest! {
    #![proptest_config(Config { cases: 20_000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_index_can_be_read_and_changed(bytes in indexes()) {
        let (Some(mut index), Some(old)) = (Index::parse(&bytes, Sha1), Index::parse(&bytes, Sha1)) else { return Ok(()) };
        let _ = (index.shared_part(), index.has_valid_paths(), index.has(b"a"));
        prop_assert!(index.stages_the_same(&old) && index.first_difference(&old, |_| true).is_none());
        index.set_ignore_changes_flags(|_, bits| bits ^ gix_index::entry::Flags::SKIP_WORKTREE);
        index.forget_trees(|path| path.len() < 3);
        let entries: Vec<Entry> = old.select(|path| path.starts_with(b"a"));
        if bytes.len() % 3 == 0 {
            index.replace(|path| path.starts_with(b"a"), entries.iter());
            index.complete(&old, |_| true);
        }
        let _ = index.into_bytes(bytes);
    }
}
