//! POSIX access control lists, as their extended attributes hold them.

use crate::errno::*;

pub const ACCESS_NAME: &[u8] = b"system.posix_acl_access";
pub const DEFAULT_NAME: &[u8] = b"system.posix_acl_default";
/// The id of an entry that names nobody.
pub const UNDEFINED_ID: u32 = u32::MAX;
const VERSION: u32 = 2;

pub fn is_name(name: &[u8]) -> bool {
    name == ACCESS_NAME || name == DEFAULT_NAME
}

/// In the order that a list must have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tag {
    Owner = 1,
    User = 2,
    OwningGroup = 4,
    Group = 8,
    Mask = 0x10,
    Other = 0x20,
}

impl Tag {
    pub fn has_id(self) -> bool {
        matches!(self, Self::User | Self::Group)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    pub tag: Tag,
    /// As in one class of a mode.
    pub rights: u16,
    pub id: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Acl(pub Vec<Entry>);

impl Acl {
    /// `None` for a value without entries, which stands for no list. The result may not be valid.
    pub fn parse(value: &[u8]) -> SysResult<Option<Self>> {
        use Tag::*;
        let Some((version, rest)) = value.split_first_chunk() else {
            return if value.is_empty() { Ok(None) } else { err(EINVAL) };
        };
        if u32::from_le_bytes(*version) != VERSION {
            return err(EOPNOTSUPP);
        }
        let (entries, []) = rest.as_chunks() else { return err(EINVAL) };
        let parse = |bytes: &[u8; 8]| {
            let word = u64::from_le_bytes(*bytes);
            let mut tags = [Owner, User, OwningGroup, Group, Mask, Other].into_iter();
            let tag = tags.find(|tag| *tag as u16 == word as u16).or_errno(EINVAL)?;
            let id = if tag.has_id() { (word >> 32) as u32 } else { UNDEFINED_ID };
            Ok(Entry { tag, rights: (word >> 16) as u16, id })
        };
        let entries = entries.iter().map(parse).collect::<SysResult<Vec<_>>>()?;
        Ok((!entries.is_empty()).then_some(Self(entries)))
    }

    pub fn encode(&self) -> Vec<u8> {
        let word = |it: &Entry| it.tag as u64 | u64::from(it.rights) << 16 | u64::from(it.id) << 32;
        VERSION.to_le_bytes().into_iter().chain(self.0.iter().flat_map(|it| word(it).to_le_bytes())).collect()
    }

    pub fn is_valid(&self) -> bool {
        let count = |tag| self.0.iter().filter(|entry| entry.tag == tag).count();
        let names_any = self.0.iter().any(|entry| entry.tag.has_id());
        self.0.is_sorted_by_key(|entry| entry.tag)
            && self.0.iter().all(|entry| entry.rights <= 0o7)
            && [Tag::Owner, Tag::OwningGroup, Tag::Other].map(count) == [1; 3]
            && (usize::from(names_any)..=1).contains(&count(Tag::Mask))
    }

    /// Whether a valid list says more than a mode can.
    pub fn is_extended(&self) -> bool {
        self.0.len() > 3
    }

    /// Where in a mode the rights of an entry with this tag show.
    fn shift_in_mode(tag: Tag, is_extended: bool) -> Option<u32> {
        match tag {
            Tag::Owner => Some(6),
            Tag::Mask => Some(3),
            Tag::OwningGroup if !is_extended => Some(3),
            Tag::Other => Some(0),
            _ => None,
        }
    }

    /// The nine permission bits of a file that has this list.
    pub fn mode(&self) -> u32 {
        let bits =
            |it: &Entry| Some(u32::from(it.rights) << Self::shift_in_mode(it.tag, self.is_extended())?);
        self.0.iter().filter_map(bits).fold(0, |mode, bits| mode | bits)
    }

    /// The list after a chmod(2).
    pub fn with_mode(mut self, mode: u32) -> Self {
        let is_extended = self.is_extended();
        for entry in &mut self.0 {
            if let Some(shift) = Self::shift_in_mode(entry.tag, is_extended) {
                entry.rights = (mode >> shift & 0o7) as u16;
            }
        }
        self
    }

    /// The entries that name a user or a group.
    pub fn named_entries(&mut self) -> impl Iterator<Item = &mut Entry> {
        self.0.iter_mut().filter(|entry| entry.tag.has_id())
    }
}
