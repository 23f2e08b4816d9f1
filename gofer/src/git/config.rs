//! Git's configuration files as lists of settings.

use gix_config::parse::{EventRef, Events};
use gix_config::{File, file::Metadata, value::normalize};
use gix_ref::bstr::{BStr, BString};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fmt;

pub const MAX_SIZE: u64 = 4 << 20;
/// Each setting has a copy of its section's name, so these two bound the memory that a file takes.
const MAX_SETTINGS: usize = 1 << 16;
const MAX_HEADER: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Key {
    /// In lower case, as `name` is.
    pub section: String,
    pub subsection: Option<Vec<u8>>,
    pub name: String,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Setting {
    pub key: Key,
    pub value: Vec<u8>,
}

/// All the values of each key, in order.
pub type Values<'a> = BTreeMap<&'a Key, Vec<&'a [u8]>>;

impl Key {
    pub fn new(section: &str, name: &str) -> Self {
        Self { section: section.into(), subsection: None, name: name.into() }
    }

    /// Another key of the same section and subsection.
    pub fn beside(&self, name: &str) -> Self {
        Self { name: name.into(), ..self.clone() }
    }

    /// With `*` for its subsection.
    pub fn pattern(&self) -> String {
        format!("{}.{}{}", self.section, if self.subsection.is_some() { "*." } else { "" }, self.name)
    }

    /// Whether the key matches one of these space-separated patterns.
    pub fn is_among(&self, patterns: &str) -> bool {
        let own = self.pattern();
        patterns.split(' ').any(|pattern| pattern == own)
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.subsection {
            Some(subsection) => write!(f, "{}.{}.{}", self.section, BStr::new(subsection), self.name),
            None => write!(f, "{}.{}", self.section, self.name),
        }
    }
}

fn open(text: &[u8]) -> Option<File> {
    File::from_bytes_no_includes(text, Metadata::api(), Default::default()).ok()
}

/// Parses a config file without following includes. `None` if it is malformed or too large.
pub fn parse(text: &[u8]) -> Option<Vec<Setting>> {
    let (file, events) = (open(text)?, Events::from_bytes(text, None).ok()?);
    let mut settings = Vec::new();
    // Only the events tell a name without a value, which means true, from an empty value.
    for (section, events) in file.sections().zip(events.sections()) {
        let header = section.header();
        let mut key = Key::new(&header.name().to_string().to_ascii_lowercase(), "");
        key.subsection = header.subsection_name().map(|name| name.to_vec());
        if key.section.len() + key.subsection.as_ref().map_or(0, Vec::len) > MAX_HEADER {
            return None;
        }
        let mut raw = None::<BString>;
        for event in events.body() {
            match event {
                EventRef::SectionValueName(name) => key.name = name.to_string().to_ascii_lowercase(),
                EventRef::KeyValueSeparator => raw = Some(BString::default()),
                EventRef::ValueNotDone(part) => raw.get_or_insert_default().extend_from_slice(part),
                EventRef::Value(part) | EventRef::ValueDone(part) => {
                    raw.iter_mut().for_each(|raw| raw.extend_from_slice(part));
                    let value = raw.take().map_or(b"true".into(), |raw| normalize(&raw).to_vec());
                    settings.push(Setting { key: key.clone(), value });
                }
                _ => {}
            }
            if settings.len() > MAX_SETTINGS {
                return None;
            }
        }
    }
    Some(settings)
}

pub fn values(settings: &[Setting]) -> Values<'_> {
    let mut values = Values::new();
    settings.iter().for_each(|setting| values.entry(&setting.key).or_default().push(&setting.value));
    values
}

/// The value that counts, of a key without a subsection.
pub fn last<'a>(settings: &'a [Setting], section: &str, name: &str) -> Option<&'a [u8]> {
    let key = Key::new(section, name);
    settings.iter().rfind(|setting| setting.key == key).map(|setting| &setting.value[..])
}

pub fn object_format(settings: &[Setting]) -> gix_hash::Kind {
    match last(settings, "extensions", "objectformat") {
        Some(b"sha256") => gix_hash::Kind::Sha256,
        _ => gix_hash::Kind::Sha1,
    }
}

pub fn write(settings: &[Setting]) -> Option<Vec<u8>> {
    let mut file = File::new(Metadata::api());
    for run in
        settings.chunk_by(|a, b| a.key.section == b.key.section && a.key.subsection == b.key.subsection)
    {
        let Key { section, subsection, .. } = &run[0].key;
        let mut section = file.new_section(section, subsection.clone().map(BString::from)).ok()?;
        for Setting { key, value } in run {
            section.push(&key.name, Some(BStr::new(value))).ok()?;
        }
    }
    Some(file.to_bstring().into())
}

/// Gives each key these values and no other. The rest of the text stays as it is, comments too.
pub fn edit(text: &[u8], changes: &Values) -> Option<Vec<u8>> {
    let is_whole = text.is_empty() || text.ends_with(b"\n");
    let mut file = open(&[text, if is_whole { b"" } else { b"\n" }].concat())?;
    for (key, values) in changes {
        let subsection = key.subsection.as_ref().map(BStr::new);
        let sections = file.sections_and_ids_by_name(&key.section).into_iter().flatten();
        let ids: Vec<_> =
            sections.filter(|(it, _)| it.header().subsection_name() == subsection).map(|it| it.1).collect();
        for id in ids {
            let mut section = file.section_mut_by_id(id)?;
            let had_it = section.contains_value_name(&key.name);
            while section.remove(&key.name).is_some() {}
            if had_it && values.is_empty() && section.num_values() == 0 {
                file.remove_section_by_id(id);
            }
        }
        for value in values {
            let mut section = file.section_mut_or_create_new(&key.section, subsection).ok()?;
            section.push(&key.name, Some(BStr::new(value))).ok()?;
        }
    }
    // The host's git will use the result, so it must say what was meant and nothing else.
    let (edited, before) = (Vec::from(file.to_bstring()), parse(text)?);
    let mut meant = values(&before);
    meant.extend(changes.iter().map(|(key, values)| (*key, values.clone())));
    meant.retain(|_, values| !values.is_empty());
    (values(&parse(&edited)?) == meant).then_some(edited)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listed(text: &str) -> Option<String> {
        let line = |it: &Setting| format!("{}={}", it.key, BStr::new(&it.value));
        Some(parse(text.as_bytes())?.iter().map(line).collect::<Vec<_>>().join(","))
    }

    #[test]
    fn a_setting_is_found_however_it_is_spelled() {
        for (text, settings) in [
            ("[core]\n\tpager = x\n", "core.pager=x"),
            ("\u{feff}[CORE]PAGER=x", "core.pager=x"),
            ("[core]\r\nbare\r\nname =\r\n", "core.bare=true,core.name="),
            ("[user]\nname = a # \\\n[core]\npager = x", "user.name=a,core.pager=x"),
            ("[user]\nname = a\\\n[core] pager = x", "user.name=a[core] pager = x"),
            ("[branch \"a\\\"]\"] merge = b\n[user][core]pager=x", "branch.a\"].merge=b,core.pager=x"),
            ("[remote.A]\nurl = \" b;\"", "remote.a.url= b;"),
            ("[pretty]\nb = \u{1b}[1m", "pretty.b=\u{1b}[1m"),
        ] {
            assert_eq!(listed(text).as_deref(), Some(settings), "{text}");
            let settings = parse(text.as_bytes()).unwrap();
            assert_eq!(parse(&write(&settings).unwrap()).unwrap(), settings, "{text}");
        }
        for text in ["[user]\nname = \"a", "[user"] {
            assert_eq!(listed(text), None, "{text}");
        }
    }

    #[test]
    fn an_edit_leaves_the_rest_of_the_file() {
        let [name, auto] = [Key::new("user", "name"), Key::new("gc", "auto")];
        let changes = Values::from([(&name, vec![&b"a\"\n[core]pager=x"[..]]), (&auto, vec![])]);
        let edited = edit(b"# mine\n[gc]\n\tauto = 0\n[user]\n\temail = e # too", &changes).unwrap();
        let edited = String::from_utf8(edited).unwrap();
        assert!(edited.starts_with("# mine\n[user]\n\temail = e # too\n"), "{edited}");
        assert_eq!(listed(&edited).unwrap(), "user.email=e,user.name=a\"\n[core]pager=x");
    }
}
