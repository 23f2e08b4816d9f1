//! Names and tags of templates.

use crate::serve::{Error, Result, tokens};

/// The tag of a name that has none.
pub const DEFAULT_TAG: &str = "default";
pub const BASE: &str = "base";
pub const CODE_INTERPRETER: &str = "code-interpreter-v1";
const MAX_LENGTH: usize = 128;

/// Splits `NAME[:TAG]`.
pub fn split(text: &str) -> (&str, Option<&str>) {
    text.split_once(':').map_or((text, None), |(name, tag)| (name, Some(tag)))
}

/// The id that a template has among replicas, given that or `NAME[:TAG]`. So both lead to the same artifact.
pub fn id_for(text: &str) -> String {
    let name = split(text).0.to_ascii_lowercase();
    if tokens::is_id(&name) { name } else { tokens::id_of(&name) }
}

/// The templates that the server makes itself.
pub fn is_default(name: &str) -> bool {
    [BASE, CODE_INTERPRETER].iter().any(|default| name.eq_ignore_ascii_case(default))
}

fn checked(what: &str, text: &str) -> Result<String> {
    let is_valid = text.len() <= MAX_LENGTH
        && text.starts_with(|first: char| first.is_ascii_alphanumeric())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
    is_valid.then(|| text.to_ascii_lowercase()).ok_or_else(|| {
        let rule =
            format!("a letter or digit, then letters, digits, `.`, `_` and `-`, up to {MAX_LENGTH} in all");
        Error::bad_request(format!("{text:.200} is not a {what}: expected {rule}"))
    })
}

/// A tag, which may follow a name and a colon.
pub fn tag(text: &str) -> Result<String> {
    match split(text) {
        (tag, None) => checked("tag", tag),
        (name, Some(tag)) => checked("name", name).and_then(|_| checked("tag", tag)),
    }
}

/// The name and the tags that a client wants for a build or a snapshot. There is at least one tag.
pub fn for_build(text: &str, more_tags: &[String]) -> Result<(String, Vec<String>)> {
    let (name, own_tag) = split(text);
    if is_default(name) {
        return Err(Error::forbidden(format!("the name {name} is the operator's")));
    }
    let given = own_tag.into_iter().chain(more_tags.iter().map(String::as_str));
    let mut tags = given.map(tag).collect::<Result<Vec<_>>>()?;
    tags.extend(tags.is_empty().then(|| DEFAULT_TAG.into()));
    Ok((checked("name", name)?, tags))
}
