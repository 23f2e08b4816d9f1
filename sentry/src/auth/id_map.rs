//! Maps of user and group ids.

use std::sync::OnceLock;

/// What an id without a number in a namespace is shown as.
pub const NOBODY: u32 = 65_534;
pub(super) const MAX_EXTENTS: usize = 340;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum IdKind {
    User,
    Group,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub inside: u32,
    pub outside: u32,
    pub count: u32,
}

/// A uid or gid map, which is written once. `outside` holds the initial namespace's id, whatever the nesting depth.
#[derive(Default)]
pub struct IdMap(pub(super) OnceLock<Box<[Extent]>>);

impl IdMap {
    pub(super) fn identity() -> Self {
        Self(Box::<[_]>::from([Extent { inside: 0, outside: 0, count: u32::MAX }]).into())
    }

    pub fn extents(&self) -> &[Extent] {
        self.0.get().map_or(&[], |extents| extents)
    }

    /// Maps an id in this namespace to the kernel's, like Linux's `make_kuid`.
    pub fn to_kernel_id(&self, id: u32) -> Option<u32> {
        self.range_to_kernel_id(id, 1)
    }

    /// Maps the first id of a range to the kernel's, if the whole range lies in one extent.
    pub(super) fn range_to_kernel_id(&self, first: u32, count: u32) -> Option<u32> {
        self.extents().iter().find_map(|extent| {
            let offset = first.checked_sub(extent.inside)?;
            (offset.checked_add(count)? <= extent.count).then(|| extent.outside + offset)
        })
    }

    /// Maps a kernel id into this namespace, like Linux's `from_kuid`.
    pub fn to_namespace_id(&self, id: u32) -> Option<u32> {
        self.extents().iter().find_map(|extent| {
            id.checked_sub(extent.outside)
                .filter(|offset| *offset < extent.count)
                .map(|it| extent.inside + it)
        })
    }

    pub fn show(&self, id: u32) -> u32 {
        self.to_namespace_id(id).unwrap_or(NOBODY)
    }
}

/// The lines of a `uid_map`.
pub(super) fn parse(text: &[u8]) -> Option<Vec<Extent>> {
    let text = str::from_utf8(text.split(|byte| *byte == 0).next()?).ok()?;
    let mut extents: Vec<Extent> = Vec::new();
    for line in text.lines() {
        let number = |word: &str| word.parse::<u32>().ok().filter(|_| !word.starts_with('+'));
        let numbers: Option<Vec<_>> = line.split_ascii_whitespace().map(number).collect();
        let [inside, outside, count @ 1..=u32::MAX] = numbers?[..] else { return None };
        inside.max(outside).checked_add(count)?;
        let overlap = |ours, theirs, their_count| ours < theirs + their_count && theirs < ours + count;
        let clashes =
            |it: &Extent| overlap(inside, it.inside, it.count) || overlap(outside, it.outside, it.count);
        if extents.len() == MAX_EXTENTS || extents.iter().any(clashes) {
            return None;
        }
        extents.push(Extent { inside, outside, count });
    }
    (!extents.is_empty()).then_some(extents)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_map_translates_both_ways_and_only_within_its_extents() {
        let map = IdMap(parse(b"0 1000 1\n 1 100000 10\n").unwrap().into_boxed_slice().into());
        assert_eq!([0, 10, 11].map(|id| map.to_kernel_id(id)), [Some(1000), Some(100_009), None]);
        assert_eq!([1000, 100_000, 0].map(|id| map.show(id)), [0, 1, NOBODY]);
        assert_eq!(map.range_to_kernel_id(0, 2), None);
        assert_eq!(IdMap::identity().to_kernel_id(u32::MAX), None);
    }

    #[test]
    fn bad_maps_are_refused() {
        for text in
            ["", "0 0", "0 0 0", "0 0 1 1", "1 0 4294967295", "0 0 2\n1 5 1", "0 0 2\n5 1 1", "0 0 1\n\n"]
        {
            assert_eq!(parse(text.as_bytes()), None, "{text:?}");
        }
    }
}
