//! The user that a process runs as, by name or number, and its lookup in a guest's /etc/passwd and /etc/group.

use std::collections::HashMap;
use std::fmt;
use std::str::FromStr;

/// The most bytes of /etc/passwd or /etc/group that are read.
pub const MAX_DATABASE_SIZE: u64 = 16 << 20;
/// As Linux's `NGROUPS_MAX`.
const MAX_GROUPS: usize = 65536;

/// `USER[:GROUP]`
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UserSpec {
    pub user: Id,
    pub group: Option<Id>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Id {
    Number(u32),
    Name(String),
}

/// What a `UserSpec` stands for.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Account {
    pub uid: u32,
    /// `None` if no group was given and the user has no entry.
    pub gid: Option<u32>,
    /// The groups that list the user. Empty if a group was given.
    pub groups: Vec<u32>,
    pub home: Option<Vec<u8>>,
}

impl FromStr for Id {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_name = text.contains(|it: char| !it.is_ascii_digit())
            && !text.starts_with('-')
            && !text.contains(|it: char| it == ':' || it.is_whitespace() || it.is_control());
        let id =
            if is_name { Some(Self::Name(text.into())) } else { number(text.as_bytes()).map(Self::Number) };
        id.ok_or("expected numbers or names, such as 1000:1000 or postgres")
    }
}

impl fmt::Display for Id {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(formatter),
            Self::Name(name) => name.fmt(formatter),
        }
    }
}

impl FromStr for UserSpec {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (user, group) = text.split_once(':').map_or((text, None), |(user, group)| (user, Some(group)));
        Ok(Self { user: user.parse()?, group: group.map(str::parse).transpose()? })
    }
}

impl fmt::Display for UserSpec {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.user.fmt(formatter)?;
        self.group.iter().try_for_each(|group| write!(formatter, ":{group}"))
    }
}

impl From<(u32, u32)> for UserSpec {
    fn from((uid, gid): (u32, u32)) -> Self {
        Self { user: Id::Number(uid), group: Some(Id::Number(gid)) }
    }
}

/// Linux keeps the highest number to mean no id.
fn number(field: &[u8]) -> Option<u32> {
    str::from_utf8(field).ok()?.parse().ok().filter(|id| *id != u32::MAX)
}

/// The fields of each line, of which the first is a name and the third a number, with that number.
fn entries(database: &[u8]) -> impl Iterator<Item = (u32, Vec<&[u8]>)> {
    database.split(|byte| *byte == b'\n').filter_map(|line| {
        let fields: Vec<_> = line.trim_ascii().splitn(7, |byte| *byte == b':').collect();
        Some((number(fields.get(2)?)?, fields))
    })
}

/// The first name of each number in /etc/passwd or /etc/group.
pub fn names_by_id(database: &[u8]) -> HashMap<u32, String> {
    let mut names = HashMap::new();
    for (id, fields) in entries(database) {
        names.entry(id).or_insert_with(|| String::from_utf8_lossy(fields[0]).into());
    }
    names
}

impl Id {
    /// Its first entry in /etc/passwd or /etc/group.
    fn entry<'a>(&self, database: &'a [u8]) -> Option<(u32, Vec<&'a [u8]>)> {
        entries(database).find(|(id, fields)| match self {
            Self::Number(number) => id == number,
            Self::Name(name) => fields[0] == name.as_bytes(),
        })
    }

    pub fn has_entry(&self, database: &[u8]) -> bool {
        self.entry(database).is_some()
    }

    /// `None` for a name that has no entry.
    pub fn look_up(&self, database: &[u8]) -> Option<u32> {
        match self {
            Self::Number(number) => Some(*number),
            Self::Name(_) => self.entry(database).map(|(id, _)| id),
        }
    }
}

impl UserSpec {
    /// Takes the contents of the two files. The error is one line.
    pub fn look_up(&self, passwd: &[u8], group: &[u8]) -> Result<Account, String> {
        let missing =
            |kind, id: &Id, file| format!("there is no {kind} {:?} in the sandbox's {file}", id.to_string());
        let uid = self.user.look_up(passwd).ok_or_else(|| missing("user", &self.user, "/etc/passwd"))?;
        let fields = self.user.entry(passwd).map(|(_, fields)| fields).unwrap_or_default();
        let home =
            fields.get(5).filter(|home| home.starts_with(b"/") && !home.contains(&0)).map(|it| it.to_vec());
        if let Some(given) = &self.group {
            let gid = given.look_up(group).ok_or_else(|| missing("group", given, "/etc/group"))?;
            return Ok(Account { uid, gid: Some(gid), groups: Vec::new(), home });
        }
        let lists_user =
            |members: &&[u8]| members.split(|byte| *byte == b',').any(|it| Some(&it) == fields.first());
        let groups = entries(group).filter(|(_, fields)| fields.get(3).is_some_and(lists_user));
        let groups = groups.map(|(gid, _)| gid).take(MAX_GROUPS - 1).collect();
        Ok(Account { uid, gid: fields.get(3).and_then(|gid| number(gid)), groups, home })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_and_numbers_are_looked_up() {
        let passwd = b"root:x:0:0::/root:/bin/sh\r\nbad\napp:x:1000:50::/home/app:/bin/sh";
        let group = b"staff:x:50:\naudio:x:29:pulse,app\nvideo:x:44:apple\n";
        let find = |text: &str| {
            let Account { uid, gid, groups, home } = text.parse::<UserSpec>()?.look_up(passwd, group)?;
            Ok::<_, String>((uid, gid, groups, home.map(|it| String::from_utf8(it).unwrap())))
        };
        let home = || Some("/home/app".to_string());
        assert_eq!(find("app"), Ok((1000, Some(50), vec![29], home())));
        assert_eq!(find("1000"), find("app"));
        assert_eq!(find("app:video"), Ok((1000, Some(44), vec![], home())));
        assert_eq!(find("7"), Ok((7, None, vec![], None)));
        assert_eq!(find("7:8"), Ok((7, Some(8), vec![], None)));
        assert!(find("nobody").unwrap_err().contains("no user \"nobody\""));
        assert!(find("app:none").unwrap_err().contains("no group \"none\""));
        for wrong in ["", "-1", "4294967295", "99999999999", "a:", "a:b:c", "a b"] {
            assert!(find(wrong).unwrap_err().starts_with("expected"), "{wrong}");
        }
    }
}
